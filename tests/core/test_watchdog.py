import pytest
import trio

import coordinator
from coordinator.testing import SimulatedCluster
from tests.core.world import World


def test_the_warning_comes_halfway_through_a_short_start_timeout():
    world = World(0, start_timeout=4)
    world.put()
    world.wait(1.5)
    assert "no_workers" not in [event.name for event in world.events]
    world.wait(1)
    assert "no_workers" in [event.name for event in world.events]


def echo():
    me = coordinator.current()
    me.give("y", me.take("x"))


@pytest.mark.trio
@pytest.mark.parametrize("workers", [1, 2])
async def test_work_that_waits_behind_an_unfed_partial_run_warns_once(workers, autojump_clock):
    async with coordinator.open_coordinator(workers, cluster=(cluster := SimulatedCluster())) as c:
        run = await c.partial_run(echo, feeds="x", fetches="y")
        await trio.sleep(15)
        assert "workers_held" not in "".join(cluster.history)
        members = await c.gang(workers, int)
        with pytest.warns(RuntimeWarning, match="1 partial run.*Feed or close") as warned:
            await trio.sleep(25)
        assert len(warned) == 1
        await run.close()
        assert await c.fetch(members) == [0] * workers
