"""`skip` leaves a failed micro-batch out of its step, and nothing else."""

import time

import numpy as np
import pytest

import coordinator
from coordinator import ClosureTimeout, current
from coordinator.core.steps.skips import MAX_IN_A_ROW
from tests.support import die_once


class Seen:
    def __init__(self):
        self.means = []

    @coordinator.accumulated
    def add(self, mean):
        self.means.append(mean)

    @coordinator.read_only
    def read(self):
        return self.means


def numbers(shard):
    return range(shard.index, 12, shard.count)


def micro_batch(seen, data, bad, error=ValueError):
    seen.add(number := next(data))
    if number in bad:
        if error is None:
            time.sleep(999)
        raise error(number)
    return number


@pytest.mark.parametrize("replicated", [False, True])
def test_its_record_is_used_up_and_the_mean_is_of_the_rest(start, replicated):
    c = start()
    seen, data = c.host(Seen, replicated=replicated), c.dataset(numbers, shards=3)
    loop = c.steps(micro_batch, seen, data, {1, 3, 4, 5}, accumulate=3, epochs=1, skip=ValueError)
    first, second, *rest = loop
    assert (first.values, repr(first.skipped)) == ([0, 2], "{1: ValueError(1)}")
    assert (second.number, second.values, [*second.skipped]) == (2, [], [0, 1, 2])
    assert [step.skipped for step in rest] == [{}, {}]
    assert seen.read() == [1, 7, 10] and c.generation == 0


@pytest.mark.anyio
@pytest.mark.alone
async def test_a_sample_that_hangs_is_passed_in_the_async_api():
    async with coordinator.open_coordinator(2) as c:
        seen, data = await c.host(Seen), c.dataset(numbers, shards=2)
        options = {"accumulate": 2, "stop": 3, "timeout": 1, "skip": (ClosureTimeout,)}
        steps = [each async for each in c.steps(micro_batch, seen, data, {2}, None, **options)]
        assert [step.values for step in steps] == [[0, 1], [3], [4, 5]]
        assert isinstance(steps[1].skipped[0], ClosureTimeout)


@pytest.mark.alone
def test_a_hang_that_takes_its_worker_with_it_still_uses_up_every_record_it_took(start):
    def take_two(seen, data):
        pair = next(data), next(data)
        if pair == (2, 3):
            with current().shield():
                time.sleep(999)
        seen.add(1)
        return pair

    c = start(1, grace=0.1)
    data = c.dataset(numbers, shards=1)
    loop = c.steps(take_two, c.host(Seen), data, stop=3, timeout=1, skip=ClosureTimeout)
    assert [step.values for step in loop] == [[(0, 1)], [], [(4, 5)]]


def test_a_subclass_is_skipped_and_another_error_is_not(start):
    c = start()
    seen, data = c.host(Seen), c.dataset(numbers, shards=1)
    assert next(c.steps(micro_batch, seen, data, {0}, KeyError, skip=LookupError)).skipped
    with pytest.raises(TypeError):
        next(c.steps(micro_batch, seen, data, {1}, TypeError, skip=LookupError))


def test_a_lost_worker_is_never_skipped(start):
    def deadly(seen):
        die_once()
        seen.add(1)

    c = start()
    with pytest.raises(coordinator.WorkerCrashed):
        next(c.steps(deadly, c.host(Seen), retries=0, skip=Exception))


def test_too_many_in_a_row_is_an_error(start):
    c = start()
    data = c.dataset(lambda shard: range(1000), shards=1)
    with pytest.raises(ValueError, match="most in a row"):
        list(c.steps(micro_batch, c.host(Seen), data, range(1, 1000), skip=ValueError))
    assert c.global_step == 1 + MAX_IN_A_ROW


def test_the_datasets_own_error_is_not_skipped_since_the_rest_would_be_lost(start):
    c = start()
    data = c.dataset(lambda shard: (int(each) for each in "1x2"), shards=1)
    with pytest.raises(ValueError, match="Catch the error in the dataset"):
        list(c.steps(micro_batch, c.host(Seen), data, (), epochs=1, skip=ValueError))


def test_a_resumed_run_goes_on_after_a_skipped_record(start, tmp_path):
    for stop in (2, 4):
        with start() as c:
            seen, data = c.host(Seen), c.dataset(numbers, shards=2)
            options = {"stop": stop, "skip": ValueError, "checkpoints": c.checkpoints(tmp_path)}
            list(c.steps(micro_batch, seen, data, {3}, accumulate=2, **options))
            means = seen.read()
    assert np.array_equal(means, [0.5, 2, 4.5, 6.5])


@pytest.mark.parametrize(
    "wrong", [ValueError(), "ValueError", KeyboardInterrupt, coordinator.ServerLost]
)
def test_only_the_classes_of_a_micro_batchs_own_errors_are_taken(start, wrong):
    with pytest.raises((TypeError, ValueError), match="`skip`"):
        start(0).steps(int, skip=wrong)
