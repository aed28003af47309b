"""The memory that a worker shares with its supervisor.

A closure may hold the GIL, or crash. So before starting one, the worker writes down the last
result and claims the next position here, where the supervisor can read them without its help.

Taking work back is Dekker's handshake. The worker writes its claim and then reads the seal;
the supervisor writes the seal and then reads the claim. At least one sees the other, so
nothing beyond the claim that the supervisor read can ever start.
"""

import mmap
import struct
import threading

from workers.wire.messages import MAX_BATCH, Claim

CAPACITY = 2**20  # for results; one that does not fit ends the batch

# The header's words. A *ticket* is a batch number and a position in one integer.
CLAIM, WATCHED, LOADING, BUSY, RESTARTS = 0, 1, 2, 3, 4  # the worker writes these
SEALED, INTERRUPT, STORES = 8, 9, 10  # the supervisor writes these, on another cache line
_HEADER_BYTES = 128
_LENGTH = struct.Struct("I")


def ticket(batch: int, position: int) -> int:
    return batch * MAX_BATCH + position


class Slate:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _HEADER_BYTES + CAPACITY)
        self.words = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")
        # Python has no memory fence, but releasing and taking a lock amounts to one.
        self._worker_fence, self._supervisor_fence = threading.Lock(), threading.Lock()
        self._worker_fence.acquire()
        self._supervisor_fence.acquire()

    def close(self) -> None:
        self.words.release()
        self._memory.close()

    # The worker's side

    def begin(self, batch: int, watched: bool) -> None:
        self._memory.seek(_HEADER_BYTES)
        self.words[WATCHED] = batch if watched else 0
        self.words[BUSY] = 1

    def claim(self, ticket: int, last_value: bytes | None) -> bool:
        """Publish the last result and claim the next closure. False if the batch must end."""
        words, fence = self.words, self._worker_fence
        if last_value is not None:
            try:
                self._memory.write(_LENGTH.pack(len(last_value)) + last_value)
            except ValueError:
                return False
            fence.release()
            fence.acquire()
        words[CLAIM] = ticket
        fence.release()
        fence.acquire()
        return words[SEALED] < ticket // MAX_BATCH

    def restart_timeout(self) -> None:
        """Give the running closure its whole `timeout` again, as the time so far was ours."""
        self.words[RESTARTS] += 1

    def end(self) -> None:
        self.words[WATCHED] = self.words[BUSY] = 0

    # The supervisor's side

    def seal(self, batch: int) -> Claim:
        self.words[SEALED] = max(self.words[SEALED], batch)
        self._supervisor_fence.release()
        self._supervisor_fence.acquire()
        claim = self.read()
        # A later batch is not sealed, so its claim must not be reported as final.
        return claim if claim.batch == batch else Claim(batch, 0, [])

    def is_interrupted(self) -> bool:
        """Whether a closure that was told to stop is still running."""
        return bool(self.words[BUSY]) and 0 != self.words[INTERRUPT] == self.words[CLAIM]

    def read(self) -> Claim:
        claim = self.words[CLAIM]
        batch, position = divmod(claim, MAX_BATCH)
        # If the worker moves on meanwhile, this may read nonsense. But then the coordinator
        # has had the batch's answer already, and ignores the claim.
        values: list[bytes] = []
        at = _HEADER_BYTES
        while len(values) < position and at + _LENGTH.size <= len(self._memory):
            end = at + _LENGTH.size + _LENGTH.unpack_from(self._memory, at)[0]
            values.append(self._memory[at + _LENGTH.size : end])
            at = end
        return Claim(batch, position + 1, values, self.words[LOADING] == claim)
