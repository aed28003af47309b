"""The timing rules, with the real runtime and supervisors on trio's virtual clock."""

import time
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest
import trio

from coordinator import (
    ClosureCancelled,
    ClosureTimeout,
    Interrupted,
    WorkerStartError,
    current,
    open_coordinator,
)
from coordinator.testing import SimulatedCluster, point
from tests.support import fail

pytestmark = [pytest.mark.trio, pytest.mark.usefixtures("autojump_clock")]


@asynccontextmanager
async def simulated(workers=1, **options):
    cluster = SimulatedCluster(seed=0)
    async with open_coordinator(workers, cluster=cluster, **options) as c:
        await c.fetch(await c.gang(workers, int))
        yield c, cluster


@contextmanager
def takes(least, most):
    began = trio.current_time()
    yield
    assert least <= trio.current_time() - began <= most


def sleep(seconds):
    point("asleep")
    time.sleep(seconds)
    return current().attempt


def stubborn():
    while True:
        with suppress(Interrupted):
            sleep(999)


async def test_a_time_out_counts_running_time_only(autojump_clock):
    async with simulated() as (c, _):
        values = [await c.schedule(sleep, 0.2, isolate=True, timeout=1) for _ in range(20)]
        endless = await c.schedule(sleep, 999, isolate=True, timeout=1)
        assert await c.fetch(values) == [0] * 20
        with takes(1, 1.2), pytest.raises(ClosureTimeout):
            await endless.fetch()


async def test_a_cancel_is_prompt_and_a_kill_comes_after_grace(autojump_clock):
    async with simulated(grace=7) as (c, cluster):
        for fn, args, least in [(sleep, [999], 0), (stubborn, [], 7)]:
            value = await c.schedule(fn, *args)
            await cluster.reached("asleep")
            value.cancel()
            with takes(least, least + 0.2), pytest.raises(ClosureCancelled):
                await value.fetch()


async def test_an_error_waits_for_grace_and_no_longer(autojump_clock):
    async with simulated(2, grace=7) as (c, cluster):
        await c.schedule(stubborn)
        await cluster.reached("asleep")
        await c.schedule(fail)
        with takes(7, 7.2), pytest.raises(ValueError, match="on purpose"):
            await c.join()


@pytest.mark.parametrize("whole_host", [False, True])
async def test_what_is_frozen_is_given_up_after_the_heartbeat_time_out(autojump_clock, whole_host):
    async with simulated(heartbeat_timeout=30) as (c, cluster):
        await c.schedule(sleep, 1)
        worker = await cluster.reached("asleep")
        (worker.host if whole_host else worker).freeze(40)
        with takes(29, 30.5):
            while not c.statistics().workers_lost:
                await trio.sleep(0.1)


async def test_waits_end_at_their_time_outs(autojump_clock):
    async with simulated() as (c, _):
        value = await c.schedule(sleep, 10)
        with takes(2.99, 3.01):
            assert not await c.join(timeout=3)
        with takes(2.99, 3.01), pytest.raises(TimeoutError):
            await value.fetch(timeout=3)


async def test_failed_starts_back_off_before_the_error(autojump_clock):
    with takes(1.5, 3), pytest.raises(WorkerStartError, match="on purpose"):
        async with simulated(setup=lambda worker: fail()):
            pass


async def test_a_result_that_came_while_the_loop_was_held_up_is_read_first(autojump_clock):
    async with simulated() as (c, cluster):
        value = await c.schedule(sleep, 0.5, timeout=1)
        await trio.sleep(0.3)
        cluster.stall(5)
        c.resize(1)  # enters the core before the loop has had its turn
        assert await value.fetch() == 0
