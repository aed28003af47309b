"""Calls and options that are refused, and what is left afterwards."""

import os
import threading

import psutil
import pytest

import coordinator
from coordinator import CoordinatorClosed, SerializationError
from tests.support import fail, run_script


def test_bad_input_is_refused_at_once_and_nothing_is_queued(start):
    c, other = start(0), start(0)
    value = c.schedule(int)
    for call, kind, text in [
        (lambda: c.schedule(42), TypeError, "must be callable, not int"),
        (lambda: c.map("f", [1]), TypeError, "must be callable"),
        (lambda: c.map(int, 5), TypeError, "not iterable"),
        (lambda: c.schedule(id, threading.Lock()), SerializationError, "'id'.*lock"),
        (lambda: c.schedule(lambda: c), SerializationError, "a coordinator stays"),
        (lambda: c.schedule(id, {"deep": [value]}), ValueError, "RemoteValue cannot be an arg"),
        (lambda: c.schedule(id, other.share(1)), ValueError, "another coordinator"),
        (lambda: c.schedule(int, timeout=-1), ValueError, "`timeout` must be 0 or more"),
        (lambda: c.schedule(int, timeout=float("nan")), ValueError, "`timeout`"),
        (lambda: c.schedule(int, timeout="1"), TypeError, "`timeout` must be a number"),
        (lambda: c.schedule(int, retries=-1), ValueError, "`retries`"),
        (lambda: c.schedule(int, base=2), TypeError, "unknown option 'base'.*kwargs="),
        (lambda: c.schedule(int, kwargs=[1]), TypeError, "`kwargs`"),
        (lambda: c.join(timeout=-1), ValueError, "`timeout`"),
        (lambda: value.fetch(timeout=-1), ValueError, "`timeout`"),
        (lambda: c.resize(-1), ValueError, "`workers`"),
        (lambda: c.per_worker(3), TypeError, "`make`"),
        (lambda: c.as_completed([3]), TypeError, "handles from `schedule`"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert c.statistics().scheduled == 1
    assert c.schedule(int, 1).fetch() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"workers": -1},
        {"workers": 1.5},
        {"servers": 0},
        {"max_queued": -1},
        {"grace": -1},
        {"heartbeat_timeout": 0},
        {"setup": "text"},
        {"preload": [os]},
        {"env": {"NAME": None}},
        {"env": {"NAME": "\udc80"}},
        {"cluster": "ray"},
        {"gpus_per_worker": 1.5},
        {"wokers": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_starts_nothing(options):
    children = psutil.Process().children()
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        coordinator.Coordinator(**options)
    assert psutil.Process().children() == children


def test_use_after_close_is_refused(start):
    c = start(0)
    shared = c.share(1)
    c.close()
    calls = [
        c.join,
        c.done,
        c.cancel_all,
        c.__enter__,
        lambda: c.schedule(int),
        lambda: c.resize(1),
    ]
    for call in [*calls, lambda: c.per_worker(id), lambda: shared.set(2), lambda: c.host(list)]:
        with pytest.raises(CoordinatorClosed, match="closed"):
            call()


def test_a_forked_child_is_refused_and_does_not_disturb_its_parent(tmp_path):
    source = """
        import os, sys, coordinator
        with coordinator.Coordinator(1) as c:
            if os.fork() == 0:
                try:
                    c.schedule(int)
                except coordinator.CoordinatorClosed as error:
                    print(error)
                sys.exit()
            os.wait()
            print(c.schedule(int, 7).fetch())
    """
    refusal, result = run_script(tmp_path, source).splitlines()
    assert "forked" in refusal
    assert result == "7"


def test_a_callback_that_waits_is_refused_rather_than_deadlocked(start, flag, capsys):
    c = start(1)
    value = c.schedule(lambda go: (go.wait(), fail()), go := flag())
    c.cancellation_manager.register(c.join)
    go.set()
    with pytest.raises(ValueError, match="on purpose"):
        value.fetch()
    assert "a callback must not wait" in capsys.readouterr().err
