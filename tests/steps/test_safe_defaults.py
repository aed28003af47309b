"""With the default settings, a run that is resumed ends as an unbroken one does."""

import math
import shutil
import time

import numpy as np
import pytest
import threadpoolctl

import coordinator
from tests.support import wait_until
from workers.common.machine.cores import usable_cores

pytestmark = pytest.mark.slow

needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="every share would be one thread")


class Model:
    def __init__(self, rate=1.0):
        self.w, self.rate, self.threads = 0.0, rate, None

    @coordinator.read_only
    def read(self):
        return self.w

    @coordinator.read_only
    def last_threads(self):
        return self.threads

    @coordinator.accumulated
    def apply(self, gradient):
        self.w, self.threads = self.w + self.rate * gradient, threads()


def threads():
    return max(each["num_threads"] for each in threadpoolctl.threadpool_info())


def one(model):
    model.apply(1.0)
    return threads()


@pytest.mark.parametrize("has_failed", [False, True])
def test_closing_writes_the_state_at_a_break_unless_an_error_is_on_its_way(
    start, tmp_path, has_failed
):
    c = start(1)
    for step in c.steps(one, c.host(Model), checkpoints=(saves := c.checkpoints(tmp_path))):
        if step.number == 1:
            wait_until(saves.list)
        if step.number == 5:
            break
    c.resize(1)  # This waits for the coordinator's thread, which captures the state first.
    c.schedule(time.sleep, 600)
    try:
        1 / (not has_failed)
    except ZeroDivisionError:
        c.close()
    c.close()
    assert start(0).checkpoints(tmp_path).list()[-1].step == (0 if has_failed else 5)


@needs_two_cores
def test_a_run_keeps_its_threads_when_it_resumes_with_more_workers(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen = set()
    for workers, stop in ((1, 1), (2, 2)):
        with coordinator.Coordinator(workers, preload=["numpy"]) as c:
            model, saves = c.host(Model), c.checkpoints(tmp_path)
            (step,) = c.steps(one, model, accumulate=2, stop=stop, checkpoints=saves)
            seen |= {*step.values, model.last_threads()}
    assert len(seen) == 1 and seen != {1}


@needs_two_cores
def test_replicas_have_the_same_threads_whatever_their_hosts(
    start, cluster, host, monkeypatch, caplog
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    c = start(None, cluster=cluster, threads_per_worker=None)
    host(workers=2)
    wait_until(lambda: len(c.statistics().workers) == 2)
    c.resize(1)
    model = c.host(Model, replicated=True)
    host(workers=0)
    wait_until(lambda: c.statistics().replicas == 2)
    list(c.steps(one, model, stop=30))
    assert not [each for each in caplog.records if getattr(each, "event", "") == "replica_differed"]


def test_every_host_orders_a_set_alike(start, cluster, host, monkeypatch):
    def order():
        return [*{f"file-{each}" for each in range(20)}]

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    elsewhere = start(cluster=cluster)
    host()
    assert elsewhere.schedule(order).fetch() == start(1).schedule(order).fetch()


def test_a_seed_that_was_drawn_and_a_shared_value_are_resumed(tmp_path):
    def micro_batch(model, scale):
        model.apply(scale["by"][0] * np.random.rand())

    def train(folder, stop):
        with coordinator.Coordinator(1) as c:
            model, scale, saves = c.host(Model), c.share({"by": np.ones(1)}), c.checkpoints(folder)
            for step in c.steps(micro_batch, model, scale, stop=stop, checkpoints=saves):
                if step.number == 2:
                    scale.set({"by": np.full(1, 5.0)})
            return model.read()

    train(broken := tmp_path / "broken", 1)
    shutil.copytree(broken, unbroken := tmp_path / "unbroken")
    train(broken, 3)
    assert train(broken, 5) == train(unbroken, 5)


def test_a_second_phase_that_began_at_an_earlier_step_is_resumed_where_it_was(tmp_path):
    def script(dies_at=None):
        with coordinator.Coordinator(1) as c:
            w, best, saves = (
                c.variable(np.zeros(1)),
                c.state(loss=math.inf),
                c.checkpoints(tmp_path),
            )
            for step in c.steps(lambda w: w.assign_add(10), w, stop=8, checkpoints=saves):
                numbers.append(step.number)
                if (loss := abs(w.read()[0] - 20)) < best.loss:
                    best.loss = loss
                    saves.save(label="best")
            saves.restore("best")
            for step in c.steps(lambda w: w.assign_add(-1), w, stop=6, checkpoints=saves):
                numbers.append(step.number)
                if step.number == dies_at:
                    saves.save()
                    raise ZeroDivisionError
            return w.read()[0]

    numbers = []
    with pytest.raises(ZeroDivisionError):
        script(dies_at=4)
    numbers.clear()
    assert (script(), numbers) == (16, [5, 6])


def test_a_changed_argument_of_a_constructor_is_pointed_out_at_every_resume(start, tmp_path):
    def train(rate, stop):
        with coordinator.Coordinator(0) as c:
            list(c.steps(one, c.host(Model, rate), stop=stop, checkpoints=c.checkpoints(tmp_path)))

    train(0.1, 1)
    for stop in (2, 3):
        with pytest.warns(RuntimeWarning, match=r"'Model-0' .* rate=0.1, .* passes rate=0.5"):
            train(0.5, stop)
