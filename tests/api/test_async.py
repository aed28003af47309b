import asyncio
import os
import signal
import threading

import anyio
import numpy as np
import pytest
import sniffio

from coordinator import (
    CancellationManager,
    ClosureCancelled,
    Coordinator,
    current,
    open_coordinator,
)
from tests.support import block, fail, is_alive

pytestmark = pytest.mark.anyio


async def seen(flag):
    return await anyio.to_thread.run_sync(flag.wait)


async def test_the_whole_api_runs_on_the_callers_loop(anyio_backend, flag, tmp_path):
    async def library():
        await anyio.sleep(0)
        return sniffio.current_async_library()

    async def step(total, data):
        await total.assign_add(await anext(data))
        return await total.read()

    async with open_coordinator(2) as c:
        assert await (await c.schedule(library)).fetch() == anyio_backend
        assert "coordinator" not in [thread.name for thread in threading.enumerate()]
        values = [await c.schedule(abs, -i) for i in range(1000)]
        assert await c.fetch({"all": values}) == {"all": list(range(1000))}
        assert {each async for each in c.as_completed(values)} == set(values)
        assert [each async for each in c.map(pow, range(5), 2)] == [0, 1, 4, 9, 16]

        shared = await c.share(1)
        await shared.set(2)
        own = c.per_worker(lambda worker: 3)
        assert await c.fetch(await c.schedule(pow, shared, own)) == 8

        total, data = await c.variable(np.zeros(())), c.dataset(lambda _: [1, 2], shards=2)
        items, saves = await c.host(list), c.checkpoints(tmp_path / "run")
        assert len(await c.epoch(step, total, data)) == 4
        await saves.save({"epoch": 1})
        await items.append("after the save")
        assert await saves.restore() == {"epoch": 1}
        assert (await total.read(), await items.copy(), len(await saves.list())) == (6, [], 1)

        endless = await c.schedule(block, started := flag())
        await seen(started)
        assert not await c.join(timeout=0.01)
        await c.cancel_all()
        assert endless.done() and c.done()


async def test_a_killed_worker_and_an_error_are_survived(flag):
    async with open_coordinator(2) as c:
        value = await c.schedule(lambda: current().attempt or os.kill(os.getpid(), signal.SIGKILL))
        assert await value.fetch() == 1
        other = await c.schedule(block, flag())
        await c.schedule(fail)
        with pytest.raises(ValueError, match="on purpose"):
            await c.join()
        with pytest.raises(ClosureCancelled):
            await other.fetch()


@pytest.mark.parametrize("where", ["closure", "body"])
async def test_an_error_leaves_the_block_as_itself(where):
    with pytest.raises(ValueError, match="on purpose"):
        async with open_coordinator(0) as c:
            await c.schedule(fail) if where == "closure" else fail()


async def test_cancelling_the_block_stops_every_process(flag):
    with anyio.CancelScope() as scope:
        async with open_coordinator(1) as c:
            value = await c.schedule(block, started := flag())
            pid = await seen(started)
            scope.cancel()
            await value.fetch()
    assert scope.cancelled_caught and value.done() and not is_alive(pid)


async def test_a_cancelled_schedule_queues_nothing(flag):
    async with open_coordinator(1, max_queued=1) as c:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await c.schedule(int)
        await c.schedule(block, started := flag(), release := flag())
        await seen(started)
        await c.schedule(int)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(c.schedule, int)
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        release.set()
    assert c.statistics().scheduled == 2


async def test_another_thread_may_cancel(flag):
    async with open_coordinator(1) as c:
        manager = CancellationManager()
        for cancel in (manager.start_cancel, c.cancellation_manager.start_cancel):
            fn = block if manager.is_cancelled else manager.get_cancelable_function(block)
            value = await c.schedule(fn, started := flag())
            await seen(started)
            thread = threading.Thread(target=cancel)
            thread.start()
            thread.join()  # with the loop held up, so the cancel must not wait for it
            with pytest.raises(ClosureCancelled):
                await value.fetch()


async def test_the_blocking_api_works_under_a_running_loop_as_in_a_notebook():
    with Coordinator(1) as c:
        assert list(c.map(abs, [-1, -2])) == [1, 2]


def test_an_asyncio_task_that_is_cancelled_natively_cleans_up(flag):
    async def run(started):
        async with open_coordinator(1) as c:
            await (await c.schedule(block, started)).fetch()

    async def main():
        task = asyncio.create_task(run(started := flag()))
        pid = await seen(started)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return pid

    assert not is_alive(asyncio.run(main()))
