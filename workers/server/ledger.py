"""Which writes to apply, which to answer from memory, and which to refuse. No I/O."""

from collections import deque
from dataclasses import dataclass

from workers.errors import CoordinatorError
from workers.wire.messages import Failure, Fence, Payload, Stamp, payload_size

MAX_REMEMBERED_BYTES = 256 * 2**20  # over all closures; the oldest replies are dropped first
MAX_WRITES = 2**22  # by one closure to one object; later ones are counted but not remembered
SMALL_REPLY_BYTES = 64  # these are never dropped, which would save nothing

Answer = Payload | Failure


@dataclass(slots=True)
class _Write:
    method: str
    answer: Answer | None


class Ledger:
    def __init__(self) -> None:
        self.remembered_bytes = 0
        self._run: int | None = None
        self._generation = 0
        self._banned: set[int] = set()
        self._writes: dict[int, dict[int, list[_Write]]] = {}  # by closure, then by object
        self._counts: dict[int, dict[int, int]] = {}
        self._large: deque[_Write] = deque()

    def fence(self, fence: Fence) -> None:
        self._run, self._generation = fence.run, fence.generation
        self._banned.update(fence.banned)

    def refuses(self, stamp: Stamp) -> bool:
        is_old = stamp.closure is not None and stamp.generation < self._generation
        return is_old or stamp.run != self._run or stamp.worker in self._banned

    def replay(self, stamp: Stamp, handle: int, method: str) -> Answer | None:
        """What an earlier attempt was told at this position, or None if the write is new."""
        if stamp.closure is None:
            return None
        if stamp.position >= self._counts.get(stamp.closure, {}).get(handle, 0):
            return None
        writes = self._writes[stamp.closure][handle]
        write = writes[stamp.position] if stamp.position < len(writes) else _Write(method, None)
        if write.method != method:
            raise CoordinatorError(
                f"a retry called {method}() as write {stamp.position + 1} to this object, where "
                f"the lost attempt had called {write.method}(). Make the closure's writes the "
                "same on every attempt; `current().rng` gives each the same random numbers."
            )
        if write.answer is None:
            raise CoordinatorError(
                f"a retry repeated {method}(), which was applied once and will not be again, but "
                f"its reply is gone: a server remembers {MAX_REMEMBERED_BYTES >> 20} MiB of them. "
                "Return less from methods that write, and read with a @read_only one."
            )
        return write.answer

    def record(self, stamp: Stamp, handle: int, method: str, answer: Answer) -> None:
        if stamp.closure is None:
            return
        self._counts.setdefault(stamp.closure, {})[handle] = stamp.position + 1
        writes = self._writes.setdefault(stamp.closure, {}).setdefault(handle, [])
        if len(writes) != stamp.position or len(writes) >= MAX_WRITES:
            return
        writes.append(write := _Write(method, answer))
        if (size := _size(answer)) > SMALL_REPLY_BYTES:
            self._large.append(write)
            self.remembered_bytes += size
            while self.remembered_bytes > MAX_REMEMBERED_BYTES:
                self._drop(self._large.popleft())

    def release(self, closures: list[int]) -> None:
        for closure in self._writes.keys() & closures:
            del self._counts[closure]
            for writes in self._writes.pop(closure).values():
                for write in writes:
                    self._drop(write)
        self._large = deque(write for write in self._large if write.answer is not None)

    def _drop(self, write: _Write) -> None:
        if write.answer is not None and (size := _size(write.answer)) > SMALL_REPLY_BYTES:
            self.remembered_bytes -= size
            write.answer = None


def _size(answer: Answer) -> int:
    return (
        4096 + len(answer.pickled or b"") if isinstance(answer, Failure) else payload_size(answer)
    )
