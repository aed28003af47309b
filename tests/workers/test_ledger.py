import pytest

from coordinator import CoordinatorError
from workers.server import ledger
from workers.wire.messages import Fence, Stamp


def stamp(closure=0, position=0, *, run=1, worker=1, generation=2):
    return Stamp(run, worker, generation, closure, position)


@pytest.fixture
def book(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_REMEMBERED_BYTES", 250)
    book = ledger.Ledger()
    book.fence(Fence(1, run=1, generation=2, banned=[9]))
    return book


def test_writes_of_another_run_an_old_generation_or_a_banned_worker_are_refused(book):
    assert all(map(book.refuses, [stamp(run=2), stamp(generation=1), stamp(worker=9)]))
    assert not any(map(book.refuses, [stamp(), stamp(generation=3), stamp(None, generation=0)]))


def test_the_oldest_reply_is_dropped_and_its_retry_fails_rather_than_writes(book):
    for position in range(3):
        book.record(stamp(0, position), 5, "add", bytes([position]) * 100)
    assert book.remembered_bytes == 200
    with pytest.raises(CoordinatorError, match="its reply is gone"):
        book.replay(stamp(0, 0), 5, "add")
    assert book.replay(stamp(0, 2), 5, "add") == b"\2" * 100
    assert book.replay(stamp(0, 3), 5, "add") is book.replay(stamp(0, 0), 6, "add") is None


def test_a_settled_closure_is_forgotten(book):
    for closure in (0, 1):
        book.record(stamp(closure), 5, "add", b"x" * 100)
    book.release([0, 7])
    assert book.remembered_bytes == 100
    assert [book.replay(stamp(closure), 5, "add") for closure in (0, 1)] == [None, b"x" * 100]
