"""What lives in a worker: per-worker values, shared values and an attempt's temporaries."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from coordinator import ClosureCancelled, EndOfData, current
from tests.support import Flag, block, fail, ready_workers, wait_until


def on_each_worker(c, flag, fn, *args):
    """Run `fn` once on each of two workers, and return the results by worker."""

    def meet(mine, other, *args):
        block(mine, other)
        return current().worker.index, fn(*args)

    a, b = flag(), flag()
    pairs = c.fetch([c.schedule(meet, a, b, *args), c.schedule(meet, b, a, *args)])
    return [result for _, result in sorted(pairs)]


@pytest.mark.shared
def test_each_worker_has_its_own_value_at_any_depth(c, flag):
    def add(nested):
        nested["deep"][0].append("x")
        return nested["deep"][0]

    own = c.per_worker(lambda worker: [worker.index])
    on_each_worker(c, flag, add, {"deep": [own]})
    assert on_each_worker(c, flag, add, {"deep": [own]}) == [[0, "x", "x"], [1, "x", "x"]]


def test_a_per_worker_value_outlives_errors_and_is_rebuilt_in_a_replacement(start):
    c = start(1)
    first = c.per_worker(lambda worker: [worker.restarts])
    second = c.per_worker(lambda worker: [*first, "built on the first"])
    c.schedule(list.append, first, "changed").fetch()
    with pytest.raises(ValueError, match="on purpose"):
        c.schedule(fail).fetch()
    assert c.schedule(lambda: first).fetch() == [0, "changed"]
    os.kill(ready_workers(c, 1)[0].pid, signal.SIGKILL)
    assert c.schedule(lambda: second).fetch() == [1, "built on the first"]


def test_cancel_all_neither_stops_a_build_nor_waits_for_it(start, flag):
    c, started, release = start(1, grace=0), flag(), flag()
    slow = c.per_worker(lambda worker: block(started, release, "built"))
    pid = started.wait()
    c.cancel_all()
    release.set()
    assert c.schedule(lambda slow: (slow, os.getpid()), slow).fetch() == ("built", pid)


@pytest.mark.shared
def test_a_failed_build_fails_the_closures_that_take_it_and_no_other(c, flag):
    broken = c.per_worker(lambda worker: fail())
    with pytest.raises(ValueError, match=r"on purpose\nRaised in building a value"):
        c.schedule(block, ran := flag(), broken).fetch()
    assert not ran.is_set()
    assert c.schedule(int, 1).fetch() == 1


def test_a_value_is_closed_when_its_handle_is_dropped_or_its_worker_let_go(start, flag):
    c, dropped, kept, release = start(1), flag(), flag(), flag()
    handles = [c.per_worker(lambda _, each=each: each, close=Flag.set) for each in (dropped, kept)]
    c.schedule(block, flag(), release)
    value = c.schedule(Flag.is_set, handles.pop(0))
    release.set()
    assert value.fetch() is False  # the queued closure kept it alive
    dropped.wait()
    assert not kept.is_set()
    c.close()
    assert kept.is_set()


@pytest.mark.shared
@pytest.mark.parametrize("size", [3, 300_000])
def test_a_shared_array_is_read_only_and_set_gives_a_new_version(c, flag, size):
    shared = c.share({"weights": (source := np.ones(size))})
    source += 1
    assert on_each_worker(c, flag, lambda s: s["weights"][-1], shared) == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        c.schedule(lambda s: s["weights"].fill(0), shared).fetch()
    assert c.schedule(lambda s: s["weights"], shared).fetch().flags.writeable
    shared.set({"weights": source})
    assert on_each_worker(c, flag, lambda s: s["weights"][-1], shared) == [2, 2]


def test_a_running_closure_keeps_its_version_and_a_queued_one_gets_the_new(start, flag):
    c, started, release = start(1), flag(), flag()
    shared = c.share(np.zeros(300_000))
    running = c.schedule(lambda s: block(started, release) or s.sum(), shared)
    queued = c.schedule(np.sum, shared)
    started.wait()
    for _ in range(3):
        shared.set(np.ones(300_000))
    release.set()
    assert c.fetch([running, queued]) == [0, 300_000]


def test_a_shared_value_is_one_copy_on_a_host_until_it_is_dropped(c, flag):
    def copies(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:coordinator" in line}

    shared = c.share(np.ones(300_000))
    pids = on_each_worker(c, flag, lambda _: os.getpid(), shared)
    assert len(copies(pids[0])) == 1 and copies(pids[0]) == copies(pids[1])
    del shared
    wait_until(lambda: not any(map(copies, pids)))


def test_temporaries_are_created_looked_up_and_destroyed_by_name(start):
    def step():
        temporaries, closed = current().temporaries, []
        made = temporaries.create("a", [1], close=closed.append)
        assert temporaries.lookup("a") is temporaries.lookup_or_create("a", list) is made
        with pytest.raises(ValueError, match="already has a temporary named 'a'"):
            temporaries.create("a", [])
        temporaries.destroy("a")
        with pytest.raises(KeyError, match="no temporary named 'a'"):
            temporaries.lookup("a")
        return closed, temporaries.lookup_or_create("a", dict)

    assert start(0).schedule(step).fetch() == ([[1]], {})


def test_temporaries_are_released_however_the_attempt_ends(start, flag):
    def step(end, started, released):
        temporaries = current().temporaries
        temporaries.create("same name", released, close=Flag.set)
        (temporaries.directory / "file").touch(exist_ok=False)
        Path(f"{started.path}.dir").write_text(str(temporaries.directory))
        started.set()
        end()

    c = start(1)
    for end, outcome in [
        (fail, ValueError),
        (iter([]).__next__, EndOfData),
        (signal.pause, ClosureCancelled),
        (int, None),
    ]:
        value = c.schedule(step, end, started := flag(), released := flag())
        started.wait()
        if outcome is ClosureCancelled:
            value.cancel()
        with pytest.raises(outcome) if outcome else nullcontext():
            value.fetch()
        assert released.is_set()
        assert not Path(Path(f"{started.path}.dir").read_text()).exists()


def test_a_killed_attempts_directory_is_gone_before_the_next_begins(c, tmp_path):
    def step(note):
        if current().attempt == 0:
            note.write_text(str(current().temporaries.directory))
            os.kill(os.getpid(), signal.SIGKILL)
        return Path(note.read_text()).exists()

    assert c.schedule(step, tmp_path / "note").fetch() is False


@pytest.mark.shared
def test_concurrent_attempts_do_not_collide(c, flag):
    def claim():
        current().temporaries.create("same name", None)
        return current().temporaries.directory

    assert len(set(on_each_worker(c, flag, claim))) == 2


def test_a_release_that_fails_is_the_closures_error_and_stops_no_other(start, flag):
    def step(released):
        current().temporaries.create("older", released, close=Flag.set)
        current().temporaries.create("newer", None, close=fail)

    with pytest.raises(ValueError, match="on purpose"):
        start(0).schedule(step, released := flag()).fetch()
    assert released.is_set()
