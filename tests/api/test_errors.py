import dataclasses
import gc
import logging
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import coordinator
from coordinator import ClosureCancelled, RemoteError, SerializationError
from tests.samples import Unreadable
from tests.support import block, fail, ready_workers, wait_until, waiting_calls


class NeedsKeywords(Exception):
    def __init__(self, *, step):
        super().__init__(f"step {step} diverged")
        self.step = step


class Reformats(Exception):
    def __init__(self, step):
        super().__init__(f"step {step} diverged")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    step: int


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("step 3 diverged")
        self.lock = threading.Lock()


def shown(error):
    return "".join(traceback.format_exception(error))


def test_an_error_arrives_as_itself_with_its_frames_causes_and_origin(c):
    def inner():
        try:
            {}["key"]
        except KeyError as error:
            raise FloatingPointError("loss is not finite") from error

    c.schedule(lambda: inner(), name="trial 3")
    with pytest.raises(FloatingPointError, match="loss is not finite") as caught:
        c.join()
    assert isinstance(caught.value.__cause__, KeyError)
    assert traceback.extract_tb(caught.tb)[-1].name == "inner"
    assert "Raised by closure 0 ('trial 3'), attempt 0, on worker" in shown(caught.value)


def test_when_the_error_is_raised_everything_has_stopped_and_the_slate_is_clean(c, flag):
    def stoppable(started, stopped):
        try:
            block(started)
        finally:
            stopped.set()

    pids = [worker.pid for worker in ready_workers(c, 2)]
    running = c.schedule(stoppable, started := flag(), stopped := flag())
    started.wait()
    c.schedule(lambda go: (go.wait(), fail()), go := flag())
    queued, old = c.schedule(int), c.cancellation_manager
    go.set()
    with pytest.raises(ValueError, match="on purpose"):
        c.join()
    assert stopped.is_set() and c.done() and c.join()
    assert (c.generation, old.is_cancelled, c.cancellation_manager.is_cancelled) == (1, True, False)
    for value in (running, queued):
        with pytest.raises(ClosureCancelled, match=r"because of ValueError.*schedule it again"):
            value.fetch()
    assert c.schedule(int, 1).fetch() == 1
    assert [worker.pid for worker in ready_workers(c, 2)] == pids


@pytest.mark.parametrize(
    "report",
    [
        lambda c, bad: c.schedule(int),
        lambda c, bad: c.join(),
        lambda c, bad: wait_until(c.done),
        lambda c, bad: list(c.map(int, [1])),
        lambda c, bad: bad.fetch(),
    ],
    ids=["schedule", "join", "done", "map", "fetch"],
)
def test_the_next_call_reports_the_error_once(start, report):
    c = start(0)
    wait_until((bad := c.schedule(fail)).done)
    with pytest.raises(ValueError, match="on purpose"):
        report(c, bad)
    assert c.join() and c.statistics().scheduled == 1
    with pytest.raises(ValueError, match="on purpose"):
        bad.fetch()


def test_the_end_of_the_block_reports_a_dropped_closures_error():
    with pytest.raises(ValueError, match="on purpose"), coordinator.Coordinator(1) as c:
        c.schedule(fail)


def test_every_waiting_thread_gets_the_error(c, flag):
    c.schedule(lambda go: (go.wait(), fail()), go := flag())
    with ThreadPoolExecutor(3) as pool:
        joins = [pool.submit(c.join) for _ in range(3)]
        wait_until(lambda: waiting_calls(c) == 3)
        go.set()
    assert [type(join.exception()) for join in joins] == [ValueError] * 3


def test_done_is_false_while_draining_and_fetch_waits_for_the_drain(c, flag):
    def shielded(started, release):
        with coordinator.current().shield():
            block(started, release)

    c.schedule(shielded, started := flag(), release := flag())
    started.wait()
    wait_until((bad := c.schedule(fail)).done)
    assert not c.done() and not c.join(timeout=0)
    assert c.statistics().draining == 1
    with pytest.raises(TimeoutError):
        bad.fetch(timeout=0.01)
    release.set()
    with pytest.raises(ValueError, match="on purpose"):
        bad.fetch()


def test_fetching_many_raises_the_root_error_not_a_siblings_cancellation(c, flag):
    values = [c.schedule(block, flag()), c.schedule(fail)]
    for _ in range(2):
        with pytest.raises(ValueError, match="on purpose"):
            c.fetch(values)
        assert c.done()


def test_fetching_many_reports_the_first_error_when_several_have_failed(c, flag):
    def fail_in_clean_up(started):
        try:
            block(started)
        finally:
            fail(KeyError("second"))

    values = [c.schedule(fail_in_clean_up, started := flag())]
    started.wait()
    with pytest.raises(ValueError, match="on purpose"):
        c.fetch([*values, c.schedule(fail)])
    assert c.done()
    with pytest.raises(KeyError, match="second"):
        values[0].fetch()


def test_an_error_is_not_retried(c, tmp_path):
    def append_and_fail():
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        raise ConnectionResetError("worker lost, Unavailable, Aborted")

    with pytest.raises(ConnectionResetError):
        c.schedule(append_and_fail).fetch()
    assert (tmp_path / "runs").read_text() == "x"


def test_awkward_exceptions_keep_their_type_or_at_least_their_story(c):
    cases = [
        (lambda: NeedsKeywords(step=3), NeedsKeywords, "step 3 diverged"),
        (lambda: Reformats(3), Reformats, "step 3 diverged"),
        (lambda: Frozen(3), Frozen, "3"),
        (
            lambda: FileNotFoundError(2, "gone", "a.txt"),
            FileNotFoundError,
            "[Errno 2] gone: 'a.txt'",
        ),
        (HoldsLock, RemoteError, "HoldsLock: step 3 diverged"),
        (lambda: SystemExit(3), RemoteError, "SystemExit: 3"),
        (KeyboardInterrupt, RemoteError, "KeyboardInterrupt"),
    ]
    for make, kind, text in cases:
        with pytest.raises(kind) as caught:
            c.schedule(lambda make: fail(make()), make).fetch()
        assert (type(caught.value), str(caught.value)) == (kind, text)
        assert "in fail" in shown(caught.value)
    assert c.statistics().workers_lost == 0


def test_endless_recursion_is_an_ordinary_error(c):
    def recurse():
        return recurse()

    with pytest.raises(RecursionError):
        c.schedule(recurse).fetch()


def test_what_will_not_cross_fails_its_closure_and_nothing_hangs(c):
    for fn, args, text in [
        (threading.Lock, (), "cannot pickle"),
        (Unreadable, (), "result of closure"),
        (id, (Unreadable(),), "could not be unpickled on host"),
    ]:
        with pytest.raises(SerializationError, match=text):
            c.schedule(fn, *args).fetch()
    assert c.schedule(int, 1).fetch() == 1


def test_a_hundred_failed_rounds_leak_nothing(c):
    def round_():
        with pytest.raises(ZeroDivisionError):
            for i in range(20):
                c.schedule(divmod, 1, i - 10)
            c.join()
        assert c.fetch([c.schedule(abs, -i) for i in range(20)]) == list(range(20))

    def held():
        gc.collect()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        threads = {thread.id for each in processes for thread in each.threads()}
        return [each.num_fds() for each in processes], threads, len(gc.get_objects())

    ready_workers(c, 2)
    logging.disable()  # pytest keeps every record
    try:
        round_()
        before, threads, objects = held()
        for _ in range(100):
            round_()
        after, threads_after, objects_after = held()
    finally:
        logging.disable(logging.NOTSET)
    assert (after, c.generation) == (before, 101)
    assert threads_after <= threads  # one that an earlier test left idle may have ended
    assert objects_after - objects < 200


def test_an_interrupt_on_any_line_of_schedule_leaves_the_books_straight(start):
    c = start(1)
    c.schedule(abs, 0).fetch()
    for line in range(1000):
        ready_workers(c, 1)
        lines = iter(range(line))

        def trace(frame, event, _, lines=lines):
            # A signal is never seen between the end of a `with` body and the release of its lock.
            is_safe = frame.f_code.co_name == "submit"
            if event == "line" and not is_safe and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            c.schedule(abs, -1)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert c.schedule(abs, -2).fetch() == 2
        assert c.join() and c.done()
    assert line > 50
