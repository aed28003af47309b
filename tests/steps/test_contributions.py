"""What a micro-batch may pass to an accumulated method, and what the method then gets."""

import collections

import numpy as np
import pytest

from coordinator import accumulated, current, read_only
from tests.support import die_once

Pair = collections.namedtuple("Pair", "left right")


class Recorder:
    def __init__(self):
        self.calls = []

    @accumulated
    def mean(self, value):
        self.calls.append(("mean", value))

    @accumulated(op="sum")
    def a_sum(self, value):
        self.calls.append(("sum", value))

    def write(self):
        self.calls.append("write")

    @read_only
    def seen(self):
        return self.calls


def one_step(c, fn, accumulate=3):
    recorder = c.host(Recorder)
    list(c.steps(fn, recorder, accumulate=accumulate, stop=c.global_step + 1))
    return recorder.seen()


def test_each_method_runs_once_a_step_in_the_order_of_their_names(c):
    def contribute(recorder):
        rank = current().rank
        assert (
            recorder.mean({"x": [rank, None], "y": Pair(rank * 2.0, None if rank else 6)}) is None
        )
        recorder.a_sum(rank)
        recorder.a_sum(10)

    assert one_step(c, contribute) == [("sum", 33), ("mean", {"x": [1, None], "y": Pair(2, 2)})]


def test_half_precision_is_summed_in_single(c):
    def contribute(recorder):
        for _ in range(2200):
            recorder.a_sum(np.ones(1, np.float16))

    ((_, total),) = one_step(c, contribute, accumulate=1)
    assert total.dtype == np.float16 and total[0] == 2200  # In halves, 2048 + 1 is 2048.


def test_outside_a_step_it_is_an_ordinary_write(c):
    recorder = c.host(Recorder)
    recorder.mean(1)
    c.schedule(lambda recorder: recorder.mean(2), recorder).fetch()
    assert recorder.seen() == [("mean", 1), ("mean", 2)]
    assert c.schedule(lambda: current().step).fetch() is None


def test_variables_sum_what_is_added_to_them(start):
    def contribute(variable):
        variable.assign_add(np.ones((4, 2)))
        variable.scatter_add([current().rank, 3], np.full((2, 2), 10.0))
        die_once()

    c = start(2, servers=2)
    variable = c.variable(np.zeros((4, 2)), shards=2)
    list(c.steps(contribute, variable, accumulate=2, stop=1))
    assert variable.read()[:, 0].tolist() == [12, 12, 2, 22]


@pytest.mark.parametrize(
    ("contribute", "error", "message"),
    [
        (lambda r: r.mean(np.ones(current().rank + 1)), ValueError, r"shape \(\d,\).*one shape"),
        (lambda r: r.mean({current().rank: 1}), ValueError, "the keys"),
        (lambda r: r.mean("text"), TypeError, "numbers and arrays"),
        (lambda r: r.mean(1, 2), TypeError, "one argument"),
        (lambda r: r.write(), RuntimeError, "accumulated"),
    ],
)
def test_a_bad_contribution_is_named_and_its_step_is_absent(c, contribute, error, message):
    recorder = c.host(Recorder)
    with pytest.raises(error, match=message):
        next(c.steps(contribute, recorder, accumulate=3))
    assert (recorder.seen(), c.global_step) == ([], 0)


def test_a_step_with_no_contribution_gives_a_warning(c):
    with pytest.warns(RuntimeWarning, match="made no contribution"):
        assert [step.values for step in c.steps(lambda: 7, stop=2)] == [[7], [7]]


def test_a_closure_that_ends_with_its_shard_keeps_its_contributions_and_gives_no_value(c):
    def two_at_once(recorder, data):
        recorder.a_sum(first := next(data))
        return first + next(data)

    recorder, data = c.host(Recorder), c.dataset(lambda shard: [1, 2, 4], shards=1)
    assert [step.values for step in c.steps(two_at_once, recorder, data, epochs=1)] == [[3], []]
    assert recorder.seen() == [("sum", 1), ("sum", 4)]


def test_bad_datasets_are_named(c):
    recorder = c.host(Recorder)
    with pytest.raises(ValueError, match="took no record"):
        next(c.steps(lambda r, data: r.mean(1), recorder, c.dataset(lambda _: [1], shards=1)))
    with pytest.raises(ValueError, match="too few records"):
        next(
            c.steps(lambda r, data: r.mean(next(data)), recorder, c.dataset(lambda _: [], shards=2))
        )
    with pytest.warns(RuntimeWarning, match="1 shard"):
        loop = c.steps(next, c.dataset(lambda _: [1], shards=1), accumulate=2)
    loop.close()
    assert (recorder.seen(), c.global_step) == ([], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "`accumulate` must"),
        ({"max_staleness": -1}, "`max_staleness` must"),
        ({"epochs": 1}, "`epochs` needs a dataset"),
        ({"save_on": 15}, "`save_on` needs `checkpoints`"),
        ({"checkpoints": "run"}, r"c.checkpoints\(path\)"),
        ({"isolate": True}, "fails whole"),
    ],
)
def test_bad_options_are_refused_at_the_call(start, options, message):
    c = start(0)
    with pytest.raises((ValueError, TypeError), match=message):
        c.steps(int, **options)


@pytest.mark.slow
def test_a_jax_and_optax_loop_has_the_same_bits_under_kills(start, jax):
    optax = pytest.importorskip("optax")

    class Model:
        def __init__(self):
            self.params = {"w": jax.numpy.ones((8, 8)), "b": jax.numpy.zeros(8)}
            self.state = optax.adamw(0.01).init(self.params)

        @read_only
        def read(self):
            return self.params

        @accumulated
        def update(self, gradients):
            updates, self.state = optax.adamw(0.01).update(gradients, self.state, self.params)
            self.params = optax.apply_updates(self.params, updates)

    def micro_batch(model, deadly):
        x = current().rng.normal(size=(4, 8))
        loss = lambda params: ((jax.numpy.tanh(x @ params["w"]) + params["b"] - x) ** 2).mean()  # noqa: E731
        model.update(jax.grad(loss)(model.read()))
        if (current().step, current().rank) in deadly:
            die_once()

    def train(workers, deadly):
        c = start(workers)
        model = c.host(Model)
        list(c.steps(micro_batch, model, deadly, accumulate=3, stop=8))
        assert c.statistics().workers_lost == len(deadly)
        return np.asarray(model.read()["w"])

    calm = train(1, [])
    assert calm.tobytes() == train(2, [(2, 0), (5, 2)]).tobytes() and (calm != 1).all()


def test_a_step_that_adds_to_a_bool_variable_reaches_every_object(start):
    def micro_batch(count, flags):
        count.assign_add(1)
        flags.assign_add([True, current().rank == 1, False])

    count, flags = (c := start(0)).variable(np.zeros(1)), c.variable(np.zeros(3, bool))
    next(c.steps(micro_batch, count, flags, accumulate=2))
    assert (count.read().tolist(), flags.read().tolist()) == ([2], [True, True, False])
