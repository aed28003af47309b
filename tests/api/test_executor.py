import asyncio
import concurrent.futures as futures
import os
import signal
import threading
from functools import partial

import anyio
import pytest

import coordinator
from tests.samples import Unreadable
from tests.support import PATIENCE, block, fail, ready_workers, wait_until, waiting_calls


def echo(*args, **kwargs):
    return args, kwargs


def couriers():
    return {thread for thread in threading.enumerate() if thread.name == "coordinator-executor"}


@pytest.mark.shared
def test_calls_run_on_workers_and_take_any_keyword(c):
    keywords = {"fn": 1, "timeout": 2, "kwargs": 3, "self": 4}
    with c.executor() as executor:
        assert isinstance(executor, futures.Executor)
        assert executor.submit(os.getpid).result() != os.getpid()
        assert executor.submit(echo, 0, **keywords).result() == ((0,), keywords)
        assert list(executor.map(pow, range(500), [2] * 500)) == [n * n for n in range(500)]
        assert executor.submit(lambda value: value + 1, c.share(1)).result() == 2


def test_every_kind_of_error_stays_on_its_future(c, flag):
    executor = c.executor(retries=0)
    bystander = executor.submit(block, started := flag(), release := flag(), "unharmed")
    started.wait()
    expected = {
        executor.submit(fail, KeyError("mine")): KeyError,
        executor.submit(echo, threading.Lock()): coordinator.SerializationError,
        executor.submit(threading.Lock): coordinator.SerializationError,
        executor.submit(Unreadable): coordinator.SerializationError,
        executor.submit("not callable"): TypeError,
        executor.submit(os._exit, 7): coordinator.WorkerCrashed,
        c.executor(timeout=0.01).submit(block, flag()): coordinator.ClosureTimeout,
    }
    assert {future: type(future.exception()) for future in expected} == expected
    release.set()
    assert bystander.result() == "unharmed"
    assert c.join() and c.generation == 0


@pytest.mark.shared
def test_wait_and_as_completed_see_results_as_they_come(c, flag):
    executor = c.executor()
    slow, failing = executor.submit(block, flag(), release := flag()), executor.submit(fail)
    assert futures.wait([slow, failing], return_when=futures.FIRST_EXCEPTION) == ({failing}, {slow})
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    completed = futures.as_completed([slow, failing])
    assert next(completed) is failing
    release.set()
    assert list(completed) == [slow]


def test_only_a_call_that_has_not_started_can_be_cancelled(start, flag):
    executor = start(1).executor()
    running = executor.submit(block, started := flag(), release := flag(), "whole")
    waiting, called = executor.submit((ran := flag()).set), []
    waiting.add_done_callback(called.append)
    started.wait()
    assert (running.running(), waiting.running()) == (True, False)
    assert (running.cancel(), waiting.cancel(), waiting.cancel()) == (False, True, True)
    assert futures.wait([waiting], PATIENCE).done == {waiting}
    with pytest.raises(futures.CancelledError):
        waiting.result()
    release.set()
    executor.shutdown()
    assert (running.result(), running.running(), running.cancel()) == ("whole", False, False)
    assert called == [waiting] and not waiting.running() and not ran.is_set()


def test_a_cancel_that_races_with_the_start_tells_the_truth(c, tmp_path):
    ready_workers(c, 2)
    with c.executor() as executor:
        calls = [executor.submit((tmp_path / str(n)).touch) for n in range(600)]
        cancelled = {n for n in range(0, 600, 3) if calls[n].cancel()}
    assert {int(path.name) for path in tmp_path.iterdir()} == set(range(600)) - cancelled
    assert {n for n, call in enumerate(calls) if call.cancelled()} == cancelled


def test_a_call_that_lost_its_worker_is_retried_and_cannot_be_cancelled(start, flag):
    c = start(1)
    future = c.executor().submit(block, started := flag(), release := flag(), "again")
    os.kill(started.wait(), signal.SIGKILL)
    wait_until(lambda: c.statistics().retried)
    assert future.running() and not future.cancel()
    release.set()
    assert future.result() == "again"


def test_shutdown_cancels_what_waits_and_waits_for_what_runs(start, flag):
    c, before = start(1), couriers()
    executor = c.executor()
    running = executor.submit(block, started := flag(), release := flag())
    waiting, other = [executor.submit(int) for _ in range(5)], c.schedule(int, "3")
    started.wait()
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting) and not running.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    release.set()
    executor.shutdown()
    assert running.done() and couriers() <= before
    assert other.fetch() == 3


def test_an_idle_executor_keeps_no_thread_and_still_works(c, monkeypatch):
    monkeypatch.setattr("coordinator.api.futures.LINGER_SECONDS", 0.001)
    executor, before = c.executor(), couriers()
    for n in range(3):
        assert executor.submit(abs, -n).result() == n
        wait_until(lambda: couriers() <= before)


@pytest.mark.shared
def test_a_callback_that_blocks_does_not_hold_up_the_coordinator(c, flag):
    entered, leave = threading.Event(), threading.Event()
    future = c.executor().submit(block, flag(), release := flag())
    future.add_done_callback(lambda _: (entered.set(), leave.wait(PATIENCE)))
    release.set()
    assert entered.wait(PATIENCE)
    assert c.schedule(abs, -1).fetch(PATIENCE / 2) == 1
    leave.set()


@pytest.mark.shared
def test_a_callback_may_submit_or_exit_but_not_wait_for_its_own_executor(c, flag):
    executor, seen = c.executor(), []

    def chain(_):
        seen.append(second := executor.submit(abs, -2))
        try:
            second.result()
        except RuntimeError as error:
            seen.append(error)
        raise SystemExit

    executor.submit(block, flag(), release := flag()).add_done_callback(chain)
    release.set()
    wait_until(lambda: len(seen) == 2)
    assert seen[0].result() == 2
    assert "done callback" in str(seen[1])


@pytest.mark.shared
def test_an_error_elsewhere_fails_the_futures_and_is_left_for_join(c, flag):
    executor = c.executor()
    running = executor.submit(block, started := flag())
    started.wait()
    c.schedule(fail, KeyError("elsewhere"))
    futures.wait([running])
    for future in (running, executor.submit(int)):
        with pytest.raises(coordinator.ClosureCancelled, match=r"KeyError: 'elsewhere'.*`join`"):
            future.result()
    with pytest.raises(KeyError):
        c.join()
    assert executor.submit(abs, -1).result() == 1


def test_submit_waits_for_room_until_the_coordinator_closes(start, flag):
    c = start(1, max_queued=1)
    executor = c.executor()
    assert list(executor.map(abs, range(20))) == list(range(20))
    calls = [executor.submit(block, started := flag()), executor.submit(int)]
    started.wait()
    with futures.ThreadPoolExecutor() as threads:
        submitting = threads.submit(executor.submit, int)
        wait_until(lambda: waiting_calls(c))
        assert c.statistics().queued == 1
        c.close()
        calls.append(submitting.result())
    assert [type(call.exception()) for call in calls] == [coordinator.ClosureCancelled] * 3
    with pytest.raises(coordinator.CoordinatorClosed):
        executor.submit(int)


@pytest.mark.shared
def test_run_in_executor_works_beside_a_blocking_coordinator(c):
    async def main():
        run = partial(asyncio.get_running_loop().run_in_executor, c.executor())
        return await asyncio.gather(run(abs, -1), run(fail), return_exceptions=True)

    value, error = asyncio.run(main())
    assert (value, type(error)) == (1, ValueError)


def test_run_in_executor_on_the_coordinators_own_loop_outgrows_a_full_queue():
    async def main():
        async with coordinator.open_coordinator(1, max_queued=2) as c:
            with c.executor() as executor:
                run = partial(asyncio.get_running_loop().run_in_executor, executor)
                return await asyncio.gather(*(run(abs, -n) for n in range(50)))

    assert asyncio.run(main()) == list(range(50))


@pytest.mark.anyio
async def test_waiting_is_refused_on_the_coordinators_loop_and_works_in_a_thread(flag):
    async with coordinator.open_coordinator(1) as c:
        with pytest.raises(KeyError), c.executor() as executor:
            future = executor.submit(block, flag(), release := flag(), "late")
            assert executor.submit(int).cancel()
            raise KeyError
        for wait in (future.result, future.exception, executor.shutdown):
            with pytest.raises(RuntimeError, match="would never end"):
                wait()
        release.set()
        await anyio.to_thread.run_sync(executor.shutdown)
        assert future.result() == "late"


@pytest.mark.slow
def test_dask_takes_it_as_a_scheduler(c):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    executor, x = c.executor(), da.arange(10_000, chunks=500)
    assert (x * x).sum().compute(scheduler=executor) == sum(n * n for n in range(10_000))
    assert dask.delayed(os.getpid)().compute(scheduler=executor) != os.getpid()
    with pytest.raises(ValueError, match="on purpose"):
        dask.delayed(fail)().compute(scheduler=executor)
