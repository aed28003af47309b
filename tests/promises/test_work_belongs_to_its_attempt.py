"""Whatever an attempt began is that attempt's, on any thread or task, and ends with it."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import coordinator
from tests.hosts import Journal
from tests.support import Tally, die_once, fail, wait_until


async def all_at_once(calls):
    """Awaits every call concurrently, in the way that users of the running library would."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return await asyncio.gather(*(call() for call in calls))
    results = [None] * len(calls)

    async def finish(at, awaitable):
        results[at] = await awaitable

    async with anyio.create_task_group() as tasks:
        for at, call in enumerate(calls):
            tasks.start_soon(finish, at, call())
    return results


def threads_have_ended():
    return wait_until(lambda: not any("AnyIO" in each.name for each in threading.enumerate()))


# On asyncio, anyio's idle threads take 10 s to end.
@pytest.mark.parametrize("anyio_backend", ["trio", pytest.param("asyncio", marks=pytest.mark.slow)])
def test_a_cancelled_closures_concurrent_writes_never_land_after_a_restore(
    start, flag, tmp_path, anyio_backend
):
    async def write(tally, began):
        await all_at_once([lambda: tally.add(0.1, began)] * 20)

    c, began = start(2, async_backend=anyio_backend), flag()
    tally, saves = c.host(Tally), c.checkpoints(tmp_path / "run")
    saves.save()
    c.schedule(write, tally, began)
    c.schedule(lambda: began.wait() and fail())
    with pytest.raises(ValueError, match="on purpose"):
        c.join()
    saves.restore()
    c.fetch(c.gang(2, threads_have_ended))
    assert tally.read() == 0


def test_a_retry_gets_the_same_reply_for_each_of_its_concurrent_writes(start, anyio_backend):
    async def write(journal):
        replies = await all_at_once([lambda n=n: journal.add(n) for n in range(20)])
        die_once()
        return [reply[-1] for reply in replies]

    c = start(1, async_backend=anyio_backend)
    journal = c.host(Journal)
    assert c.schedule(write, journal).fetch() == list(range(20))
    assert sorted(journal.add()) == list(range(20))


def test_concurrent_reads_of_a_dataset_take_each_record_once(start, anyio_backend):
    async def read(data):
        return await all_at_once([lambda: anext(data)] * 4)

    c = start(1, async_backend=anyio_backend)
    batches = c.epoch(read, c.dataset(lambda shard: range(20), shards=1))
    assert sorted(record for batch in batches for record in batch) == list(range(20))


@pytest.mark.parametrize("act", ["write", "report"])
@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_a_thread_that_outlives_its_closure_is_refused(start, flag, ending, act):
    def leave_a_thread(tally):
        context = coordinator.current()

        def linger():
            go.wait()
            try:
                tally.add() if act == "write" else context.report("late")
            except coordinator.Interrupted:
                refused.set()
            finally:
                ended.set()

        threading.Thread(target=linger).start()
        if ending == "raises":
            fail()

    c, go, refused, ended = start(1), flag(), flag(), flag()
    tally = c.host(Tally)
    c.schedule(leave_a_thread, tally, isolate=True)
    c.join()
    c.schedule(lambda: (go.set(), ended.wait())).fetch()
    assert (refused.is_set(), tally.read()) == (True, 0)


def test_a_pool_that_a_worker_keeps_works_for_each_closure_in_turn(start):
    def write(pool, tally):
        reply = pool.submit(tally.add).result()
        die_once()
        return reply

    c = start(1)
    pool, tally = c.per_worker(lambda worker: ThreadPoolExecutor(1)), c.host(Tally)
    assert c.fetch([c.schedule(write, pool, tally) for _ in range(3)]) == [1, 2, 3]


def resume_from_snapshots(snapshots):
    me = coordinator.current()
    for step in range(me.broadcast(snapshots.read()) + 1, 101):
        if step == 65 and me.rank == 0:
            die_once()
        me.barrier()
        if step % 10 == 0 and me.rank == 0:
            snapshots.store(step)


class Snapshots:
    step = 0

    def store(self, step):
        self.step = step

    @coordinator.read_only
    def read(self):
        return self.step


def test_an_idempotent_write_is_applied_by_a_retry_that_skipped_ahead(c):
    class Marked(Snapshots):
        @coordinator.idempotent
        def store(self, step):
            self.step = step

    c.fetch(c.gang(2, resume_from_snapshots, snapshots := c.host(Marked)))
    assert snapshots.read() == 100


def test_a_repeat_with_other_arguments_gives_a_warning(c):
    with pytest.warns(RuntimeWarning, match=r"Snapshots\.store with other arguments.*idempotent"):
        c.fetch(c.gang(2, resume_from_snapshots, c.host(Snapshots)))


@pytest.mark.alone
def test_skipping_forward_after_a_kill_is_not_charged_to_the_timeout(start):
    def records(shard):
        for record in range(42):
            time.sleep(0.05)
            yield record

    def read(data):
        if (record := next(data)) == 40 and coordinator.current().attempt == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return record

    c = start(1)
    assert c.epoch(read, c.dataset(records, shards=1), timeout=1.5) == list(range(42))
