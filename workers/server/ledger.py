"""Which writes to apply, which to answer from memory, and which to refuse. No I/O.

A write can reach a server twice in two ways. A retried closure makes it again, and it is then
known by its closure and sequence. Or a worker sends it again over a new connection, and it is
then known by the worker's number for the request.
"""

from collections import deque
from dataclasses import dataclass, field

from workers.common.errors import CoordinatorError
from workers.wire.protocol.base import Failure, Payload, payload_size
from workers.wire.protocol.server import Fence, Invoke, Stamp

# This is over all closures. The oldest replies are dropped first.
MAX_REMEMBERED_BYTES = 256 * 2**20
MAX_WRITES = 2**22  # Later writes by one closure to one object are counted, but not remembered.
SMALL_REPLY_BYTES = 64  # Replies this small are never dropped, as that would save nothing.

Answer = Payload | Failure


@dataclass(slots=True)
class Write:
    """A write that has been applied. Its answer is None once that has been dropped."""

    method: str
    fingerprint: int
    answer: Answer | None

    def replay(self, method: str, sequence: int) -> Answer:
        if self.method != method:
            raise CoordinatorError(
                f"a retry called {method}() as write {sequence + 1} to this object, where "
                f"the lost attempt had called {self.method}(). Make the closure's writes the "
                "same on every attempt; `current().rng` gives each the same random numbers."
            )
        if self.answer is None:
            raise CoordinatorError(
                f"a retry repeated {method}(), which was applied once and will not be again, but "
                f"its reply is gone: a server remembers {MAX_REMEMBERED_BYTES >> 20} MiB of them. "
                "Return less from methods that write, and read with a @read_only one."
            )
        return self.answer


@dataclass(slots=True)
class _History:
    """One closure's writes to one object. Concurrent calls may arrive out of order."""

    by_sequence: dict[int, Write] = field(default_factory=dict)
    last: int = -1


@dataclass(slots=True)
class _Latest:
    """A worker's last write to an object, which is the only one that it could send again."""

    number: int
    write: Write
    is_in_history: bool


class Ledger:
    """Owns the latest fence, and the replies to the writes that could still be repeated."""

    def __init__(self) -> None:
        self.remembered_bytes = 0
        self._run_id: int | None = None
        self._generation = 0
        self._banned: set[int] = set()
        # The keys are closures, and then objects.
        self._histories: dict[int, dict[int, _History]] = {}
        self._latest: dict[int, dict[int, _Latest]] = {}  # The keys are workers, and then objects.
        self._large: deque[Write] = deque()

    def fence(self, fence: Fence) -> None:
        self._run_id, self._generation = fence.run_id, fence.generation
        self._banned.update(fence.banned)
        for worker in fence.banned:
            for latest in self._latest.pop(worker, {}).values():
                self._supersede(latest)

    def refuses(self, stamp: Stamp) -> bool:
        is_old = stamp.closure is not None and stamp.generation < self._generation
        return is_old or stamp.run_id != self._run_id or stamp.worker in self._banned

    def find(self, invoke: Invoke, stamp: Stamp) -> Write | None:
        """The write of which this is a repeat, or None if it is new."""
        latest = self._latest.get(stamp.worker, {}).get(invoke.handle)
        if latest is not None and invoke.number <= latest.number:
            # A lower number is a late copy from an old connection. Nobody reads the answer.
            return latest.write
        if stamp.closure is None or stamp.is_idempotent:
            return None
        history = self._histories.get(stamp.closure, {}).get(invoke.handle)
        if history is None or stamp.sequence > history.last:
            return None
        if stamp.sequence >= MAX_WRITES:
            return Write(invoke.method, stamp.fingerprint, None)
        if (write := history.by_sequence.get(stamp.sequence)) is not None:
            self._note_latest(invoke, stamp, write, is_in_history=True)
        return write

    def record(self, invoke: Invoke, stamp: Stamp, answer: Answer) -> None:
        write, is_in_history = Write(invoke.method, stamp.fingerprint, answer), False
        if stamp.closure is not None and not stamp.is_idempotent:
            histories = self._histories.setdefault(stamp.closure, {})
            history = histories.get(invoke.handle) or histories.setdefault(
                invoke.handle, _History()
            )
            history.last = max(history.last, stamp.sequence)
            if is_in_history := stamp.sequence < MAX_WRITES:
                history.by_sequence[stamp.sequence] = write
        self._note_latest(invoke, stamp, write, is_in_history)
        if (size := _size(answer)) > SMALL_REPLY_BYTES:
            self._large.append(write)
            self.remembered_bytes += size
            while self.remembered_bytes > MAX_REMEMBERED_BYTES:
                self._drop(self._large.popleft())

    def release(self, closures: list[int]) -> None:
        for closure in closures:
            for history in self._histories.pop(closure, {}).values():
                for write in history.by_sequence.values():
                    self._drop(write)
        self._large = deque(write for write in self._large if write.answer is not None)

    def _note_latest(self, invoke: Invoke, stamp: Stamp, write: Write, is_in_history: bool) -> None:
        by_object = self._latest.setdefault(stamp.worker, {})
        if (latest := by_object.get(invoke.handle)) is not None:
            self._supersede(latest)
        by_object[invoke.handle] = _Latest(invoke.number, write, is_in_history)

    def _supersede(self, latest: _Latest) -> None:
        if not latest.is_in_history:
            self._drop(latest.write)
            while self._large and self._large[0].answer is None:
                self._large.popleft()

    def _drop(self, write: Write) -> None:
        if write.answer is not None and (size := _size(write.answer)) > SMALL_REPLY_BYTES:
            self.remembered_bytes -= size
            write.answer = None


def _size(answer: Answer) -> int:
    return (
        4096 + len(answer.pickled or b"") if isinstance(answer, Failure) else payload_size(answer)
    )
