"""Slow, late and silent hosts, on a simulated cluster whose clock is virtual."""

import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import trio

import coordinator
from coordinator import current
from coordinator.testing import SimulatedCluster
from tests.replicas.test_simulated import Total, here, until_replicas

pytestmark = pytest.mark.trio


def micro_batch(total, slow_host=None, stuck_at=None):
    me = current()
    time.sleep(3 if here() == slow_host else 1)
    if (me.step, me.rank, me.attempt) == stuck_at:
        time.sleep(100)
    total.add(me.rank + 1)
    return here()


@asynccontextmanager
async def four_hosts(replicated=True):
    cluster = SimulatedCluster(hosts=4, server_host=False)
    async with coordinator.open_coordinator(4, cluster=cluster) as c:
        total = await c.host(Total, replicated=replicated)
        await c.fetch(await c.gang(4, int))
        await until_replicas(c, 4 * replicated)
        yield cluster, c, total


async def last_of(loop):
    """The last step, and how long it took."""
    ended = trio.current_time()
    async for step in loop:
        last, ended = (step, trio.current_time() - ended), trio.current_time()
    return last


async def test_faster_hosts_take_more_of_a_step(autojump_clock):
    async with four_hosts() as (_, c, total):
        step, seconds = await last_of(c.steps(micro_batch, total, "host-0", accumulate=16, stop=5))
        assert Counter(step.values) == {"host-0": 1, "host-1": 5, "host-2": 5, "host-3": 5}
        assert seconds < 5.5 and await total.read() == 5 * sum(range(17))


async def test_a_step_is_planned_even_if_the_body_has_just_sent_the_workers_a_value(autojump_clock):
    async with four_hosts() as (_, c, total):
        kept = []
        async for step in c.steps(micro_batch, total, "host-0", accumulate=16, stop=5):
            kept += [step, c.per_worker(list)]
        assert Counter(kept[-2].values)["host-0"] == 1


async def test_equal_hosts_get_aligned_spans_of_ranks(autojump_clock):
    async with four_hosts() as (_, c, total):
        step, _ = await last_of(c.steps(micro_batch, total, accumulate=16, stop=3))
        assert [len(set(step.values[at : at + 4])) for at in range(0, 16, 4)] == [1] * 4


@pytest.mark.parametrize(
    ("replicated", "backups", "is_backed_up"),
    [(True, None, False), (True, True, True), (False, None, False), (False, True, True)],
)
async def test_a_late_micro_batch_gets_a_backup_and_counts_once(
    replicated, backups, is_backed_up, autojump_clock
):
    async with four_hosts(replicated) as (_, c, total):
        loop = c.steps(micro_batch, total, None, (3, 2, 0), accumulate=4, stop=3, backups=backups)
        step, seconds = await last_of(loop)
        assert (seconds < 4 if is_backed_up else seconds > 100) and len(step.values) == 4
        await trio.sleep(200)
        await last_of(c.steps(micro_batch, total, accumulate=4, stop=4))
        assert await total.read() == 4 * 10


async def test_backups_must_be_a_truth_value(autojump_clock):
    async with four_hosts() as (_, c, total):
        with pytest.raises(TypeError, match="`backups`"):
            c.steps(micro_batch, total, backups=2)


@pytest.mark.parametrize("point", ["start", "finish", "reduce", "apply"])
async def test_a_silent_host_is_worked_around_long_before_it_is_given_up(point, autojump_clock):
    async with four_hosts() as (cluster, c, total):
        await last_of(c.steps(micro_batch, total, accumulate=4, stop=2))
        cluster.at(point, lambda process: process.host.freeze(6))
        _, seconds = await last_of(c.steps(micro_batch, total, accumulate=4, stop=3))
        assert seconds < 4 and c.statistics().replicas == 3
        step, _ = await last_of(c.steps(micro_batch, total, accumulate=4, stop=12))
        assert len(set(step.values)) == 4 and await total.read() == 12 * 10
        assert not any(" replica_lost " in line for line in cluster.history)
