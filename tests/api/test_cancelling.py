import asyncio
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anyio
import pytest

from coordinator import (
    CancellationManager,
    ClosureCancelled,
    ClosureTimeout,
    Interrupted,
    current,
)
from tests.samples import hold_the_gil
from tests.support import block, fail, is_alive, ready_workers, wait_until


def cancelled(value):
    value.cancel()
    with pytest.raises(ClosureCancelled):
        value.fetch()


def spin(started):
    started.set()
    while True:
        pass


def test_a_sleeping_closure_is_interrupted_and_its_finally_runs_in_peace(c, flag):
    def sleeper(started, stopped):
        try:
            block(started)
        except Interrupted:
            time.sleep(0.05)  # several more signals arrive meanwhile
            stopped.set()
            raise

    value = c.schedule(sleeper, started := flag(), stopped := flag())
    started.wait()
    cancelled(value)
    assert stopped.is_set()
    assert c.generation == 0 and c.join()


def test_cancelled_means_that_the_file_has_stopped_growing(c, tmp_path):
    def append(path):
        with open(path, "ab", buffering=0) as file:
            while True:
                file.write(b"x")

    value = c.schedule(append, path := tmp_path / "log")
    wait_until(lambda: path.exists() and path.stat().st_size)
    cancelled(value)
    size = path.stat().st_size
    ready_workers(c, 2)
    c.close()
    assert path.stat().st_size == size


def test_a_cancelled_loop_leaves_the_worker_and_its_set_up_in_place(start, flag, tmp_path):
    c = start(1, setup=lambda worker: (tmp_path / f"setup-{os.getpid()}").touch(exist_ok=False))
    value = c.schedule(spin, started := flag())
    pid = started.wait()
    cancelled(value)
    assert c.schedule(os.getpid).fetch() == pid
    assert len(list(tmp_path.glob("setup-*"))) == 1


def test_a_cancel_that_races_with_the_end_never_hits_the_next_closure(start):
    def busy(loops):
        for _ in range(loops):
            pass
        return loops

    c, rng = start(1), random.Random(0)
    for _ in range(2000):
        a, b = c.schedule(busy, rng.randrange(20_000)), c.schedule(busy, 2000)
        a.cancel()
        assert b.fetch() == 2000
    c.join()
    statistics = c.statistics()
    assert statistics.succeeded + statistics.cancelled == 4000
    assert statistics.cancelled and not statistics.workers_lost


def test_a_queued_closure_is_cancelled_on_the_spot(start, flag):
    c = start(1)
    c.schedule(block, flag(), release := flag())
    value = c.schedule((ran := flag()).set)
    value.cancel()
    assert value.done()
    release.set()
    assert c.join() and not ran.is_set()


def test_only_running_time_counts_towards_a_time_out(start, flag):
    c, options = start(1), {"isolate": True, "timeout": 1}
    endless = c.schedule(block, flag(), **options)
    values = [c.schedule(time.sleep, 0.02, **options) for _ in range(20)]
    assert c.fetch(values) == [None] * 20
    with pytest.raises(ClosureTimeout, match=r"'block'.* more than 1 s"):
        endless.fetch()


@pytest.mark.shared
def test_a_time_out_is_an_error_like_any_other(c, flag):
    other = c.schedule(block, flag())
    c.schedule(block, flag(), timeout=0.01)
    with pytest.raises(ClosureTimeout):
        c.join()
    cancelled(other)


def test_a_closure_that_holds_the_gil_is_killed_after_grace(start, flag):
    c = start(2, grace=0.1)
    stubborn = c.schedule(hold_the_gil, started := flag())
    pid = started.wait()
    c.schedule(fail)
    with pytest.raises(ValueError, match="on purpose"):
        c.join()
    assert not is_alive(pid)
    cancelled(stubborn)
    assert sorted(worker.restarts for worker in ready_workers(c, 2)) == [0, 1]


def test_a_closure_that_swallows_the_interrupt_is_killed(start, flag):
    def stubborn(started):
        while True:
            try:
                block(started)
            except BaseException:
                continue

    c = start(1, grace=0.1)
    value = c.schedule(stubborn, started := flag())
    pid = started.wait()
    cancelled(value)
    assert not is_alive(pid)


@pytest.mark.shared
def test_a_closure_that_finishes_all_the_same_has_its_value(c, flag):
    def graceful(started):
        try:
            block(started)
        except Interrupted:
            return "partial result"

    value = c.schedule(graceful, started := flag())
    started.wait()
    c.cancel_all()
    assert value.fetch() == "partial result"


@pytest.mark.shared
def test_a_shield_puts_off_the_interrupt_but_not_the_news(c, flag):
    def careful(started, called, finished):
        current().cancellation.register(called.set)
        with current().shield():
            started.set()
            wait_until(lambda: current().cancellation.is_cancelled)
            finished.set()
        return "not interrupted"

    value = c.schedule(careful, started := flag(), called := flag(), finished := flag())
    started.wait()
    cancelled(value)
    assert called.is_set() and finished.is_set()


def test_an_import_is_never_left_half_done(start, flag, tmp_path, monkeypatch):
    started, release = flag(), flag()
    (tmp_path / "slow_module.py").write_text(
        "import time\n"
        "from tests.support import Flag, block\n"
        f"block(Flag({started.path!r}), Flag({release.path!r}))\n"
        "time.sleep(0.1)  # several signals arrive meanwhile\n"
        "IS_WHOLE = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    c = start(1)
    value = c.schedule(lambda: (__import__("slow_module"), time.sleep(999)))
    started.wait()
    value.cancel()
    release.set()
    cancelled(value)
    assert c.schedule(lambda: __import__("sys").modules["slow_module"].IS_WHOLE).fetch()


def test_an_interrupt_that_a_finalizer_swallows_is_raised_again(start, flag):
    class Slow:
        def __init__(self, started):
            self.started = started

        def __del__(self):
            block(self.started)

    c = start(1, grace=999)
    value = c.schedule(lambda started: (Slow(started) and None, time.sleep(999)), started := flag())
    started.wait()
    cancelled(value)


async def on_asyncio(started, stopped):
    try:
        started.set()
        await asyncio.sleep(999)
    finally:
        await asyncio.sleep(0.03)
        stopped.set()


async def on_trio(started, stopped):
    import trio

    try:
        started.set()
        await trio.sleep_forever()
    finally:
        stopped.set()


async def computing(started, stopped):
    try:
        spin(started)
    finally:
        stopped.set()


@pytest.mark.parametrize(
    ("workers", "fn"),
    [(1, on_asyncio), (1, on_trio), (1, computing), (0, on_asyncio), (0, on_trio)],
)
def test_an_async_closure_is_cancelled_without_a_kill(start, flag, workers, fn):
    c = start(workers, grace=999)
    value = c.schedule(fn, started := flag(), stopped := flag())
    started.wait()
    cancelled(value)
    assert stopped.is_set()


@pytest.mark.parametrize("by_hand", [False, True])
def test_cancel_all_waits_for_the_drain_and_is_no_error(c, flag, by_hand):
    values = [c.schedule(block, started := flag()), *(c.schedule(block, flag()) for _ in range(5))]
    started.wait()
    old = c.cancellation_manager
    old.start_cancel() if by_hand else c.cancel_all()
    assert all(value.done() for value in values) and c.done()
    assert old.is_cancelled and not c.cancellation_manager.is_cancelled
    old.start_cancel()
    assert c.generation == 1


@pytest.mark.shared
def test_a_manager_cancels_the_closures_that_it_wraps_and_no_other(c, flag):
    manager = CancellationManager()
    wrapped = CancellationManager(manager).get_cancelable_function(block)
    other = c.schedule(block, flag(), release := flag(), "untouched")
    running, queued = c.schedule(wrapped, started := flag()), c.schedule(wrapped, flag())
    started.wait()
    manager.start_cancel()
    for value in (running, queued, c.schedule(wrapped, flag())):
        with pytest.raises(ClosureCancelled):
            value.fetch()
    release.set()
    assert other.fetch() == "untouched"


@pytest.mark.shared
def test_a_cancelable_function_is_released_from_the_librarys_waits(c, flag):
    manager, value = CancellationManager(), c.schedule(block, flag())
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(manager.get_cancelable_function(f)) for f in (value.fetch, c.join)]
        wait_until(lambda: len(manager._callbacks) == 2)
        manager.start_cancel()
    assert [type(wait.exception()) for wait in waits] == [ClosureCancelled] * 2
    assert not value.done()


def test_cancelling_the_manager_while_an_error_is_unreported_installs_a_fresh_one(c):
    first = c.cancellation_manager
    c.schedule(fail)
    wait_until(lambda: c.cancellation_manager is not first)
    c.cancellation_manager.start_cancel()
    assert not c.cancellation_manager.is_cancelled
    with pytest.raises(ValueError, match="on purpose"):
        c.join()


@pytest.mark.slow
def test_a_cancel_does_not_break_into_code_that_the_event_loop_has_called(start, flag):
    async def offload(starting):
        start_thread, manager = threading.Thread.start, current().cancellation

        def start_until_cancelled(thread):
            start_thread(thread)
            starting.set()
            wait_until(lambda: manager.is_cancelled)

        # anyio arranges for a thread's end only after it has started the thread.
        with mock.patch.object(threading.Thread, "start", start_until_cancelled):
            await anyio.to_thread.run_sync(int)
        await anyio.sleep_forever()

    c = start(1, async_backend="asyncio")
    value = c.schedule(offload, starting := flag())
    starting.wait()
    value.cancel()
    assert c.join()
    wait_until(lambda: c.schedule(threading.active_count).fetch() == 1)
    assert c.statistics().workers_lost == 0
