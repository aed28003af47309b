import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import CancellationManager, ClosureCancelled


@pytest.fixture
def halfway():
    """A manager whose cancel is stuck in a callback on another thread, and how to free it."""
    manager, entered, release = CancellationManager(), threading.Event(), threading.Event()
    manager.register(lambda: (entered.set(), release.wait()))
    thread = threading.Thread(target=manager.start_cancel)
    thread.start()
    entered.wait()
    yield manager, release
    release.set()
    thread.join()


def test_callbacks_run_once_on_the_cancelling_thread():
    manager, calls = CancellationManager(), []
    for _ in range(2):
        manager.register(lambda: calls.append(threading.get_ident()))
    assert not manager.is_cancelled
    manager.start_cancel()
    manager.start_cancel()
    assert manager.is_cancelled and not manager.is_cancelling
    assert calls == [threading.get_ident()] * 2


def test_a_cancel_in_progress_is_not_yet_cancelled_and_takes_no_newcomers(halfway):
    manager, _ = halfway
    manager.start_cancel()
    assert manager.is_cancelling and not manager.is_cancelled
    assert manager.register(pytest.fail) is None
    assert CancellationManager(manager).is_cancelled
    assert manager.deregister(1, wait=False) is False


def test_deregistering_waits_for_a_cancel_in_progress(halfway):
    manager, release = halfway
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(lambda: (manager.deregister(1), manager.is_cancelled))
        try:
            with pytest.raises(TimeoutError):
                outcome.result(0.05)
        finally:
            release.set()
        assert outcome.result() == (False, True)


def test_a_deregistered_callback_never_runs():
    manager = CancellationManager()
    withdrawn, kept = manager.register(pytest.fail), manager.register(lambda: None)
    assert manager.deregister(withdrawn) is True
    manager.start_cancel()
    assert manager.deregister(kept) is False


def test_a_callback_may_deregister_or_raise_without_harming_the_rest(capsys):
    manager, calls = CancellationManager(), []
    token = manager.register(lambda: calls.append(manager.deregister(token)))
    manager.register(lambda: 1 / 0)
    manager.register(lambda: calls.append("last"))
    manager.start_cancel()
    assert calls == [False, "last"]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_parent_cancels_its_descendants_after_its_own_callbacks():
    parent, order = CancellationManager(), []
    child = CancellationManager(parent)
    CancellationManager(CancellationManager(child)).register(lambda: order.append("dropped"))
    parent.register(lambda: order.append("parent"))
    gc.collect()
    parent.start_cancel("preempted")
    assert order == ["parent", "dropped"]
    assert (child.is_cancelled, child.reason) == (True, "preempted")


def test_a_child_touches_neither_parent_nor_sibling():
    parent = CancellationManager()
    child, sibling = CancellationManager(parent), CancellationManager(parent)
    child.start_cancel()
    assert not (parent.is_cancelled or sibling.is_cancelled)


def test_a_parent_does_not_collect_its_finished_children():
    parent = CancellationManager()
    for finish in (
        lambda child, token: child.deregister(token),
        lambda child, _: child.start_cancel(),
    ):
        child = CancellationManager(parent)
        finish(child, child.register(lambda: None))
    del child
    gc.collect()
    assert not parent._children


def test_a_cancelable_function_is_refused_on_entry():
    manager = CancellationManager()
    double = manager.get_cancelable_function(lambda x: 2 * x)
    assert double(2) == 4
    manager.start_cancel("a reason changes nothing")
    with pytest.raises(ClosureCancelled):
        double(2)
