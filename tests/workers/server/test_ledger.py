import pytest

from coordinator import CoordinatorError
from workers.server import ledger
from workers.wire.protocol.server import Fence, Invoke, Stamp


def stamp(closure=0, sequence=0, *, run_id=1, worker=1, generation=2):
    return Stamp(run_id, worker, generation, closure, sequence)


@pytest.fixture
def book(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_REMEMBERED_BYTES", 250)
    book = ledger.Ledger()
    book.fence(Fence(1, run_id=1, generation=2, banned=[9]))
    return book


def test_writes_of_another_run_an_old_generation_or_a_banned_worker_are_refused(book):
    assert all(map(book.refuses, [stamp(run_id=2), stamp(generation=1), stamp(worker=9)]))
    assert not any(map(book.refuses, [stamp(), stamp(generation=3), stamp(None, generation=0)]))


def write(book, number, stamp, handle=5, answer=None):
    """The earlier answer if this is a repeat, and otherwise None."""
    invoke = Invoke(number, handle, "add", b"", stamp)
    if (first := book.find(invoke, stamp)) is not None:
        return first.replay("add", stamp.sequence)
    return book.record(invoke, stamp, answer or b"new")


def test_the_oldest_reply_is_dropped_and_its_retry_fails_rather_than_writes(book):
    for sequence in range(3):
        write(book, sequence, stamp(0, sequence), answer=bytes([sequence]) * 100)
    assert book.remembered_bytes == 200
    with pytest.raises(CoordinatorError, match="its reply is gone"):
        write(book, 0, stamp(0, 0, worker=2))
    assert write(book, 1, stamp(0, 2, worker=2)) == b"\2" * 100
    assert write(book, 2, stamp(0, 3, worker=2)) is write(book, 3, stamp(worker=2), 6) is None


def test_a_settled_closure_is_forgotten(book):
    for closure in (0, 1):
        write(book, closure, stamp(closure), answer=b"x" * 100)
    book.release([0, 7])
    assert book.remembered_bytes == 100
    assert [write(book, n, stamp(n, worker=2)) for n in (0, 1)] == [None, b"x" * 100]


def test_a_retry_makes_the_write_that_a_later_one_had_overtaken(book):
    write(book, 0, stamp(0, 1))
    assert [write(book, n, stamp(0, n, worker=2)) for n in (0, 1)] == [None, b"new"]


@pytest.mark.parametrize("closure", [None, 0])
def test_a_request_that_is_sent_again_is_not_applied_again(book, closure):
    assert write(book, 4, stamp(closure)) is None
    book.release([0])
    assert write(book, 4, stamp(closure)) == write(book, 3, stamp(closure)) == b"new"
