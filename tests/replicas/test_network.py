"""Networks that only half work, on a simulated cluster with the default time limits."""

import math
import time

import pytest
import pytest_trio
import trio

import coordinator
from coordinator.testing import SimulatedCluster
from tests.replicas.test_simulated import Total, here, micro_batch, train, until_replicas

pytestmark = [pytest.mark.trio, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def cluster():
    return SimulatedCluster(hosts=4, server_host=False)


@pytest_trio.trio_fixture
async def c(cluster):
    async with coordinator.open_coordinator(4, cluster=cluster) as c:
        yield c


async def trained(c):
    total = await c.host(Total, replicated=True)
    await until_replicas(c, 4)
    await train(c, total, steps=2)
    return total


def warnings_of(cluster):
    return [line for line in cluster.history if " warning " in line]


def replica_hosts(cluster):
    return {each.host for each in cluster.replicas}


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.parametrize("seconds", [2, 8, 30, 120])
async def test_an_outage_loses_no_step_and_no_replica(
    c, cluster, seconds, everywhere, autojump_clock
):
    total = await trained(c)
    replicas = set(cluster.replicas)
    cluster.at("reduce", lambda _: cluster.outage(seconds, everywhere=everywhere))
    with trio.fail_after(seconds + 5):
        assert await train(c, total, steps=3) == [3, 4, 5]
    await until_replicas(c, 4)
    assert await total.read() == 30 and set(cluster.replicas) == replicas
    has_warned = any("no current replica is within reach" in it for it in warnings_of(cluster))
    assert has_warned or seconds < 10


async def test_the_wait_for_the_last_replica_has_an_end(cluster, autojump_clock):
    async with coordinator.open_coordinator(4, cluster=cluster, start_timeout=40) as c:
        total = await trained(c)
        cluster.outage(math.inf)
        began = trio.current_time()
        with pytest.raises(coordinator.ServerLost, match="last current replica"):
            await total.read()
        assert 40 <= trio.current_time() - began < 45


async def test_nobody_waits_for_replicas_that_are_known_to_be_dead(c, cluster, autojump_clock):
    total = await trained(c)
    for host in cluster.hosts:
        host.kill(math.inf)
    with trio.fail_after(15), pytest.raises(coordinator.ServerLost):
        await total.read()


@pytest.mark.parametrize(("seconds", "numbers"), [(25, [1, 2, 3]), (50, [1, 2, 1, 2, 3])])
async def test_with_a_checkpoint_and_a_new_host_the_wait_is_as_long_as_redoing_the_steps(
    c, cluster, tmp_path, seconds, numbers, autojump_clock
):
    total, seen = await c.host(Total, replicated=True), []
    saves = c.checkpoints(tmp_path)
    async for step in c.steps(micro_batch, total, accumulate=3, stop=3, checkpoints=saves):
        seen.append(step.number)
        if seen == [1, 2]:
            await trio.sleep(35)
            cluster.outage(seconds)
            cluster.add_host()
    assert seen == numbers and await total.read() == 18


@pytest.mark.parametrize("both_ways", [True, False])
async def test_steps_go_on_after_a_cut_and_the_host_comes_back_once_that_has_healed(
    c, cluster, both_ways, autojump_clock
):
    total = await trained(c)
    cluster.cut(*cluster.hosts[:2], 60, both_ways=both_ways)
    with trio.fail_after(15):
        await train(c, total, steps=3)
    (warning,) = warnings_of(cluster)
    assert "host-0" in warning and "host-1" in warning and " at server-" in warning
    assert len(cluster.replicas) == 3 and len(c.statistics().workers) == 4
    await trio.sleep(100)
    await train(c, total)
    assert len(cluster.replicas) == 4 and await total.read() == 36


async def test_the_oldest_host_goes_if_it_reaches_no_other(c, cluster, autojump_clock):
    total = await trained(c)
    cluster.wall(oldest := cluster.replicas[0].host)
    with trio.fail_after(15):
        await train(c, total, steps=3)
    assert replica_hosts(cluster) == set(cluster.hosts) - {oldest}
    oldest.kill(math.inf)
    assert await total.read() == 30


async def test_the_larger_of_two_groups_stays(c, cluster, autojump_clock):
    total = await trained(c)
    cluster.add_host()
    await until_replicas(c, 5)
    hosts = [each.host for each in cluster.replicas]
    for old in hosts[:2]:
        for young in hosts[2:]:
            cluster.cut(old, young)
    with trio.fail_after(15):
        await train(c, total)
    assert replica_hosts(cluster) == set(hosts[2:])


@pytest.mark.parametrize("replicated", [True, False])
async def test_a_closure_on_a_walled_host_runs_elsewhere(c, cluster, replicated, autojump_clock):
    def evaluate(total):
        time.sleep(0.1)
        return total.read(), here()

    total = await c.host(Total, replicated=replicated)
    cluster.wall(cluster.add_host())
    await trio.sleep(0.1)
    c.resize(5)
    await trio.sleep(0.5)
    read = [await c.schedule(evaluate, total, retries=0) for _ in range(5)]
    with trio.fail_after(30):
        assert all(value == 0 and host != "host-4" for value, host in await c.fetch(read))
    assert any("host host-4 cannot reach" in each for each in warnings_of(cluster))


async def test_a_stall_that_no_dial_explains_is_pointed_out(
    c, cluster, monkeypatch, autojump_clock
):
    monkeypatch.setattr("coordinator.core.servers.cuts.Cuts.report", lambda *_: None)
    total = await trained(c)
    cluster.cut(*cluster.hosts[:2], 90)
    await train(c, total)
    (warning,) = warnings_of(cluster)
    assert "adding up one step for over" in warning and "host-0 at server-" in warning
