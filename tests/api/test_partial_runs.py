import os
import signal

import pytest

import coordinator
from coordinator import CheckpointError, ClosureCancelled, WorkerCrashed, current
from tests.support import block, fail, wait_until

TERMS = {"feeds": ["a", "b"], "fetches": ["double", "sum"]}


def two_stage(then=str):
    me = current()
    me.give("double", double := 2 * me.take("a"))
    me.give("sum", double + me.take("b"))
    return then()


def halfway(c, *args):
    run = c.partial_run(two_stage, *args, **TERMS)
    run.feed(a=1)
    assert run.fetch("double") == 2
    return run


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_is_fed_and_fetched_in_parts(start, workers):
    run = halfway(start(workers), lambda: "result")
    run.feed(b=10)
    assert run.fetch("sum") == 12
    assert run.close() == run.close() == "result"


def test_it_completes_once_whichever_side_finishes_first(c, flag):
    first = c.partial_run(two_stage, **TERMS)
    first.feed(b=1, a=1)
    wait_until(lambda: c.statistics().succeeded)
    assert (first.fetch("sum"), first.close()) == (3, "")

    started, release = flag(), flag()
    second = halfway(c, lambda: block(started, release, "late"))
    second.feed(b=1)
    second.fetch("sum")
    release.set()
    assert second.close() == "late"
    assert (c.statistics().succeeded, c._session.core.has_open_partial_run) == (2, False)


def test_the_closures_error_wins_and_otherwise_the_callers_is_passed_on(c):
    with pytest.raises(ValueError, match="on purpose"), halfway(c, fail) as run:
        run.feed(b=1)
        wait_until(lambda: c.statistics().failed)
        raise KeyError("the caller's")
    with pytest.raises(KeyError), halfway(c):
        raise KeyError("the caller's")
    assert c.done()


def test_each_run_has_its_own_manager_under_the_coordinators(c):
    one, other = halfway(c), halfway(c)
    one.cancellation_manager.start_cancel()
    one.feed(b=1)
    assert one.close() in (None, "")
    assert not (other.cancellation_manager.is_cancelled or c.cancellation_manager.is_cancelled)
    c.cancel_all()
    assert other.cancellation_manager.is_cancelled
    with pytest.raises(ClosureCancelled):
        other.fetch("sum")


def test_an_unfinished_run_leaks_nothing_and_hangs_nobody():
    with coordinator.Coordinator(1) as c:
        assert halfway(c).close() is None
        halfway(c)  # dropped
        left_open = halfway(c)
        assert c.join()
    assert (c.statistics().cancelled, left_open.close()) == (3, None)
    assert not c._session.core.has_open_partial_run


def test_a_run_that_loses_its_worker_is_not_retried(start):
    c = start(1)
    run = halfway(c)
    os.kill(c.statistics().workers[0].pid, signal.SIGTERM)
    wait_until(lambda: c.statistics().workers_lost)
    with pytest.raises(WorkerCrashed, match="SIGTERM"):
        run.fetch("sum")


def test_save_refuses_while_a_run_is_open(c, tmp_path):
    saves = c.checkpoints(tmp_path)
    with halfway(c), pytest.raises(CheckpointError, match="partial run is open"):
        saves.save()
    assert saves.save().number == 1


def test_misuse_is_named_and_the_run_goes_on(c):
    run = halfway(c)
    for call, text in [
        (lambda: run.feed(b=1, z=1), "'z' is not a declared feed"),
        (lambda: run.feed(a=1), "'a' has been used already"),
        (lambda: run.fetch("z"), "'z' is not a declared fetch"),
        (lambda: run.fetch("double"), "'double' has been used already"),
        (lambda: run.fetch("sum"), "feed 'b' first"),
        (lambda: c.partial_run(int, fetches=[]), "at least one name"),
        (lambda: c.partial_run(int, fetches=["x", "x"]), "distinct"),
        (lambda: c.partial_run(int, fetches=["x"], retries=1), "never retried"),
        (lambda: c.partial_run(int, fetches=["x"]).fetch("x"), "returned without giving 'x'"),
        (lambda: c.partial_run(two_stage, fetches=["x"], isolate=True).close(), "'a' is not a"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    run.feed(b=1)
    assert run.fetch("sum") == 3


@pytest.mark.trio
async def test_an_async_caller_and_an_async_closure():
    async def echo():
        current().give("out", await current().take("in"))

    async with (
        coordinator.open_coordinator(1) as c,
        await c.partial_run(echo, feeds=["in"], fetches=["out"]) as run,
    ):
        run.feed(**{"in": "hello"})
        assert await run.fetch("out") == "hello"
