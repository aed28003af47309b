"""What `coordinator run` relies on in the core: timing a step, and waiting for machines."""

import logging
import math
import time
from functools import partial

import numpy as np
import pytest
import trio

import coordinator
from coordinator.api.base import session_of
from coordinator.clusters.base import provider_of
from coordinator.clusters.lobby import HOST_TIMEOUT
from coordinator.launch import news
from coordinator.testing import SimulatedCluster

pytestmark = [pytest.mark.trio, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class Model:
    @coordinator.accumulated
    def apply(self, gradient):
        time.sleep(2)


def micro_batch(model):
    time.sleep(10)
    model.apply(1.0)


def lines_of(c):
    session_of(c).runtime.observers.append(partial(news.tell, (said := []).append, True))
    return said


async def test_the_parts_of_a_step_are_told_once_and_again_for_a_larger_fleet(
    autojump_clock, caplog
):
    caplog.set_level(logging.INFO, "coordinator")
    async with coordinator.open_coordinator(2, cluster=SimulatedCluster(hosts=2)) as c:
        said, model = lines_of(c), await c.host(Model)
        async for step in c.steps(micro_batch, model, accumulate=3, stop=40):
            await trio.sleep(3)
            if step.number in (10, 20, 30):
                c.resize({10: 1, 20: 2, 30: 3}[step.number])
    parts = "computing", "network", "optimizer", "idle", "script"
    timed = [each.msg for each in caplog.records if each.msg["event"] == "step_timed"]
    found = [[round(each[part]) for part in parts] for each in timed]
    assert found == [[15, 0, 2, 5, 3], [10, 0, 2, 0, 3]]
    assert "each: computing 60%, the network 0%, the optimizer 8%, idle" in said[0]
    assert not any("wire_dtype" in each for each in said)


@pytest.mark.parametrize("replicated", [False, True])
async def test_a_network_that_takes_the_most_has_its_remedies_named(autojump_clock, replicated):
    class Wide:
        @coordinator.accumulated
        def apply(self, gradient):
            pass

    cluster = SimulatedCluster(hosts=2, server_host=not replicated)
    async with coordinator.open_coordinator(2, cluster=cluster) as c:
        said, model = lines_of(c), await c.host(Wide, replicated=replicated)
        for each in cluster.replicas if replicated else [cluster.server(0)]:
            each.delay(0.3)
        async for _ in c.steps(lambda it: it.apply(np.ones(4)), model, accumulate=4, stop=12):
            pass
    assert "The network takes the most" in said[0] and "wire_dtype" in said[0], said


@pytest.mark.parametrize("replicated", [False, True])
async def test_with_a_host_timeout_work_outwaits_start_timeout_for_a_host(
    autojump_clock, replicated
):
    cluster = SimulatedCluster(server_host=False)
    provider_of(cluster).host_timeout = HOST_TIMEOUT
    async with coordinator.open_coordinator(1, cluster=cluster, start_timeout=20) as c:
        await (await c.schedule(int)).fetch()
        cluster.hosts[0].kill(60)
        said = lines_of(c)
        waiting = await c.schedule(pow, 2, 3)
        assert await c.host(Model, replicated=replicated) and await waiting.fetch() == 8
    assert {*said} == {"waiting for a host to join"}


async def test_a_caller_with_its_own_checkpoint_does_not_wait_long_for_vanished_replicas(
    autojump_clock,
):
    cluster = SimulatedCluster(server_host=False)
    async with coordinator.open_coordinator(1, cluster=cluster) as c:
        model, runtime = await c.host(Model, replicated=True), session_of(c).runtime
        runtime.call_soon(runtime.core.note_callers_checkpoint, True)
        with pytest.raises(coordinator.ServerLost):
            async for _ in c.steps(micro_batch, model):
                cluster.hosts[0].cut_off(math.inf)
                cluster.add_host()
        assert trio.current_time() < 100 < session_of(c).core.settings.start_timeout
