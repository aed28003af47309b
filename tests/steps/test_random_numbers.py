"""The global generators follow the seed wherever the user's code runs."""

import random
import sys

import numpy as np
import pytest

import coordinator
from coordinator.testing import SimulatedCluster
from tests.support import die_once

pytestmark = pytest.mark.filterwarnings("ignore:a step of .* made no contribution")


def draw():
    torch = sys.modules.get("torch")
    return random.random(), np.random.rand(), *([torch.rand(()).item()] if torch else [])


def draw_without_torch():
    return random.random(), np.random.rand()


class Noisy:
    def __init__(self):
        self.drawn = [draw_without_torch()]

    @coordinator.read_only
    def sample(self):
        return draw_without_torch()

    @coordinator.accumulated
    def apply(self, _):
        self.drawn.append(draw_without_torch())

    def note(self):
        self.drawn.append(draw_without_torch())
        return self.drawn


class Indexed:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return draw()


def generated(shard):
    for _ in range(3):
        yield draw()


def micro_batch(noisy, data, deadly, draw=draw):
    drawn = [draw(), next(data), noisy.sample(), draw()]
    noisy.apply(0)
    if coordinator.current().step in deadly:
        die_once()
    return drawn


@pytest.mark.slow
@pytest.mark.parametrize("preload", [[], ["torch"]])
@pytest.mark.parametrize("make", [generated, lambda _: Indexed()], ids=["iterated", "indexed"])
def test_every_draw_is_new_and_the_same_after_kills_and_a_resume(start, tmp_path, make, preload):
    def run(workers, stop, deadly=(), folder=None):
        with start(workers, preload=preload) as c:
            noisy, data, drawn = c.host(Noisy), c.dataset(make, shards=2), []
            options = {
                "accumulate": 2,
                "stop": stop,
                "checkpoints": folder and c.checkpoints(folder),
            }
            for step in c.steps(micro_batch, noisy, data, deadly, **options):
                drawn += [each for value in step.values for each in value]
                on_server = noisy.note()
            return drawn, on_server

    if preload:
        pytest.importorskip("torch")
    drawn, on_server = run(1, 6)
    numbers = [number for each in drawn + on_server for number in each]
    assert len(set(numbers)) == len(numbers)
    first, _ = run(2, 2, (2,), tmp_path)
    assert run(3, 6, (3, 5), tmp_path) == (drawn[len(first) :], on_server)
    assert first == drawn[: len(first)]


def test_ordinary_closures_and_per_worker_values_follow_the_seed(start):
    def run(seed):
        built = (c := start(1, seed=seed, preload=[])).per_worker(lambda _: draw())
        return c.fetch([c.schedule(lambda built: (built, draw()), built) for _ in range(2)])

    (built, first), (_, second) = run(1)
    assert run(1) == [(built, first), (built, second)] != run(2) and first != second != built


def test_a_shard_that_seeds_for_itself_keeps_its_own_numbers(c):
    def split(shard):
        random.seed(7)
        yield from (row for row in range(40) if random.randrange(2) == shard.index)

    def take(data):
        random.random()
        return next(data)

    assert sorted(c.epoch(take, c.dataset(split, shards=2))) == [*range(40)]


def test_a_library_that_is_first_imported_in_a_closure_is_seeded(start):
    def late():
        assert "numpy.random" not in sys.modules
        import numpy.random

        return numpy.random.rand()

    first, second = (start(1, preload=[]).schedule(late).fetch() for _ in range(2))
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("processes", [0, 2])
def test_random_transforms_in_a_data_loader_repeat_after_a_kill(start, torch, processes):
    def make(shard):
        return torch.utils.data.DataLoader(Indexed(), None, shuffle=True, num_workers=processes)

    def run(deadly):
        c = start(1, preload=["torch"])
        arguments = c.host(Noisy), c.dataset(make, shards=1), deadly
        return [step.values for step in c.steps(micro_batch, *arguments, epochs=2)]

    assert run((2, 6)) == run(())


@pytest.mark.trio
async def test_a_simulated_cluster_draws_alike_and_leaves_our_generators_alone(
    start, autojump_clock
):
    def arguments(c, noisy):
        data = c.dataset(lambda _: iter(draw_without_torch, None), shards=2)
        return micro_batch, noisy, data, (), draw_without_torch

    real = start(1)
    loop = real.steps(*arguments(real, real.host(Noisy)), accumulate=2, stop=3)
    expected, ours = [step.values for step in loop], random.getstate()
    async with coordinator.open_coordinator(2, cluster=SimulatedCluster(), seed=0) as c:
        loop = c.steps(*arguments(c, await c.host(Noisy)), accumulate=2, stop=3)
        assert [step.values async for step in loop] == expected
    assert random.getstate() == ours
