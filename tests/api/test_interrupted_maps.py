"""A `map` that is broken into either goes on whole, or refuses to go on."""

import time

import pytest
import trio

import coordinator
from coordinator import CancellationManager, ClosureCancelled
from coordinator.testing import SimulatedCluster


class CtrlC:
    def __reduce__(self):
        raise KeyboardInterrupt


def sleep(seconds):
    time.sleep(seconds)


def test_after_ctrl_c_a_map_refuses_rather_than_skips_an_item(start):
    results = start(0).map(id, [CtrlC(), 1, 2])
    with pytest.raises(KeyboardInterrupt):
        next(results)
    with pytest.raises(ClosureCancelled, match="Ctrl-C"):
        next(results)


@pytest.mark.trio
async def test_an_item_whose_wait_for_room_was_cancelled_still_hears_its_manager(autojump_clock):
    async with coordinator.open_coordinator(1, cluster=SimulatedCluster(), max_queued=1) as c:
        for _ in range(2):
            await c.schedule(sleep, 1)
        results = c.map((manager := CancellationManager()).get_cancelable_function(sleep), [5])
        with trio.move_on_after(0.1):
            await anext(results)
        manager.start_cancel()
        with pytest.raises(ClosureCancelled):
            await anext(results)
