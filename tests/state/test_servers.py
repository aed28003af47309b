import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from coordinator import (
    ClosureCancelled,
    CoordinatorError,
    SerializationError,
    ServerLost,
    current,
)
from tests.samples import Journal, die_once
from tests.support import Flag, block, fail, is_alive, wait_until


@pytest.mark.parametrize("workers", [0, 1])
def test_a_handle_works_in_closures_and_in_the_loop(start, workers):
    c = start(workers)
    journal = c.host(Journal)
    assert journal.add(entry="loop") == 1
    assert c.schedule(lambda nested: nested[0].add("closure"), [journal]).fetch() == 2
    assert c.schedule(lambda: journal.read()).fetch() == ["loop", "closure"]
    assert c.schedule(lambda: journal).fetch() is journal
    held = c.per_worker(lambda worker: [journal, journal.add("build")])
    assert c.schedule(lambda held: held[0].read()[-1], held).fetch() == "build"


def test_objects_and_shards_go_round_the_servers_which_start_on_first_use(start):
    c = start(1, servers=2)
    assert c.statistics().servers == ()
    journals = [c.host(Journal) for _ in range(3)]
    pids = [server.pid for server in c.statistics().servers]
    assert [each.look(os.getpid) for each in journals] == [*pids, pids[0]]
    for shape, shards, bounds in [((7, 2), 3, [0, 3, 5, 7]), ((2,), 5, [0, 1, 2])]:
        assert c.variable(np.zeros(shape), shards)._bounds == bounds
    assert len(c.variable(1.0, shards=3)._shards) == 1


@pytest.mark.shared
def test_an_exception_in_a_method_reaches_the_caller_as_itself(c):
    journal = c.host(Journal)
    for call in (journal.run, lambda *args: c.schedule(lambda: journal.run(*args)).fetch()):
        with pytest.raises(KeyError, match=r"gone[\s\S]*Journal.run, on the server"):
            call(fail, KeyError("gone"))
    with pytest.raises(StopIteration):
        journal.run(next, iter([]))
    assert journal.add("still here") == 1


def test_misuse_of_a_hosted_object_is_named(start):
    c = start(0)
    journal = c.host(Journal, name="mine")
    for call, kind, text in [
        (lambda: c.host(Journal()), TypeError, "takes a class"),
        (lambda: c.host(Journal, "extra"), TypeError, "positional argument"),
        (lambda: c.host(Journal, name="mine"), ValueError, "'mine' is taken"),
        (lambda: journal.entries, AttributeError, "no public method 'entries'"),
        (lambda: journal.add(journal), ValueError, "handles do not work on a server"),
        (lambda: journal.run(open, os.devnull, "ab"), SerializationError, "pickle"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert "'Journal-0'" in repr(c.host(Journal))


@pytest.mark.shared
def test_a_dropped_object_is_released_on_its_server(c, flag):
    class Resource:
        def __init__(self, released):
            self.released = released

        def __del__(self):
            self.released.set()

    c.host(Resource, released := flag())
    assert released.wait() == c.statistics().servers[0].pid


@pytest.mark.parametrize("shards", [1, 3])
def test_a_variable_acts_like_its_array(start, shards):
    array = np.arange(14, dtype="f4").reshape(7, 2)
    variable = start(0, servers=2).variable(array, shards)
    rows, delta = np.array([6, 0, 6, -1, 3]), np.arange(10).reshape(5, 2)
    variable.assign_add(0.5)
    variable.scatter_add(rows, delta)
    variable.scatter_add([], 1)
    array += 0.5
    np.add.at(array, rows, delta)
    np.testing.assert_array_equal(variable.read(), array, strict=True)
    for picked in (rows, [[1, 2], [5, 0]], 4, np.zeros(0, int)):
        np.testing.assert_array_equal(variable.gather(picked), array[picked], strict=True)
    variable.assign([1, 2])
    assert variable.read().tolist() == [[1, 2]] * 7


def test_a_bad_write_to_a_variable_changes_no_shard(start):
    c = start(0)
    variable = c.variable(np.zeros((4, 2), int), shards=2)
    for call, kind, text in [
        (lambda: variable.assign(np.ones((3, 2), int)), ValueError, r"needs shape \(4, 2\)"),
        (lambda: variable.assign_add(0.5), TypeError, "cannot take float64"),
        (lambda: variable.scatter_add([0, 4], 1), IndexError, "no row 4"),
        (lambda: variable.gather([0.5]), TypeError, "integers"),
        (lambda: c.variable(["text"]), TypeError, "holds numbers"),
        (lambda: c.variable([1], shards=0), ValueError, "`shards`"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert not variable.read().any()


@pytest.mark.shared
def test_a_write_is_seen_at_once_with_no_transaction_around_the_closure(c, flag):
    total = c.variable(0)
    c.schedule(lambda wrote: (total.assign_add(1), block(wrote)), wrote := flag())
    wrote.wait()
    assert c.schedule(lambda: total.read()).fetch() == 1


def test_a_retrys_writes_get_their_first_replies_and_its_reads_are_fresh(c):
    def step(journal):
        replies = [journal.add("a"), len(journal.read())]
        with suppress(ValueError):
            journal.run(fail)
        die_once()
        replies.append(journal.add("b"))
        die_once(2)
        return replies

    journal = c.host(Journal)
    assert c.schedule(step, journal).fetch() == [1, 2, 2]
    assert journal.read() == ["a", "b"]


def test_a_retry_that_writes_differently_fails_instead_of_writing(c):
    def step(journal):
        journal.clear() if current().attempt else journal.add("a")
        die_once()

    journal = c.host(Journal)
    with pytest.raises(CoordinatorError, match=r"called clear\(\).*had called add\(\)"):
        c.schedule(step, journal).fetch()
    assert journal.read() == ["a"]


def test_a_thousand_increments_under_random_kills_count_exactly(start):
    c, rng = start(2, servers=2, preload=["numpy"]), random.Random(0)
    a, b = c.variable(0), c.variable(0)
    step = lambda a, b: (a.assign_add(1), b.assign_add(1))  # noqa: E731
    for _ in range(20):
        values = [c.schedule(step, a, b, retries=20) for _ in range(50)]
        rng.choice(values[:25]).fetch()
        for worker in c.statistics().workers:
            if worker.state == "busy":
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, signal.SIGKILL)
    c.join()
    assert (a.read(), b.read()) == (1000, 1000)
    assert c.statistics().workers_lost


def test_a_write_from_before_a_cancel_all_is_refused(c, flag):
    def late_writer(journal, started, release):
        with current().shield():
            block(started, release)
            journal.add("late")

    journal = c.host(Journal)
    value = c.schedule(late_writer, journal, started := flag(), release := flag())
    started.wait()
    with ThreadPoolExecutor() as pool:
        pool.submit(c.cancel_all)
        wait_until(lambda: c.generation)
        journal.read()  # behind the fence on the same link
        release.set()
    with pytest.raises(ClosureCancelled):
        value.fetch()
    assert journal.read() == []


def test_a_cancel_gives_up_on_a_read_but_sees_a_write_through(start, flag):
    c = start(1, grace=999)
    journal = c.host(Journal)
    for method in ("look", "run"):
        started, release = flag(), flag()
        value = c.schedule(
            lambda *args: getattr(journal, args[0])(*args[1:]), method, block, started, release
        )
        started.wait()
        value.cancel()
        with pytest.raises(ClosureCancelled if method == "look" else TimeoutError):
            value.fetch(timeout=None if method == "look" else 0.1)
        release.set()
        c.join()
    assert c.schedule(lambda: journal.add("in step")).fetch() == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_server_gives_server_lost(start, flag, number):
    c = start(1, servers=2, heartbeat_timeout=1)
    lost, kept = c.host(Journal), c.host(Journal)
    waiting = c.schedule(lambda started: lost.run(block, started), started := flag(), isolate=True)
    os.kill(pid := started.wait(), number)
    for call in (lost.read, waiting.fetch, lambda: c.schedule(lambda: lost.read()).fetch()):
        with pytest.raises(ServerLost, match="Restore a checkpoint"):
            call()
    assert c.schedule(lambda: kept.add("fine")).fetch() == 1
    wait_until(lambda: not is_alive(pid))


def test_a_stuck_method_cannot_hold_up_the_error_for_ever(start, tmp_path):
    c = start(2, grace=0.1, server_timeout=1)
    journal = c.host(Journal)
    c.schedule(lambda started: journal.run(block, started), started := Flag(tmp_path / "in"))
    started.wait()
    c.schedule(fail)
    with pytest.raises(ValueError, match="on purpose"):
        c.join()
    with pytest.raises(ServerLost):
        journal.read()


def test_a_retried_scatter_to_other_shards_is_still_a_repeat(c):
    def step(variable):
        variable.scatter_add([3 if current().attempt else 0], 1)
        die_once()

    c.schedule(step, variable := c.variable(np.zeros(4), shards=2)).fetch()
    assert variable.read().tolist() == [1, 0, 0, 0]
