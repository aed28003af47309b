"""The progress buffer: memory that a worker shares with its supervisor.

A closure may hold the GIL, or crash. So before starting one, the worker writes down the last
result and claims the next call here, where the supervisor can read them without its help.

Closing a batch is Dekker's handshake. The worker writes its claim and then reads whether the
batch is closed. The supervisor closes the batch and then reads the claim. At least one of them
sees the other's write, so nothing beyond the claim that the supervisor read can ever start.
"""

import mmap
import struct
import threading

from workers.wire.protocol.supervisor import Claim
from workers.wire.protocol.worker import MAX_BATCH

CAPACITY = 2**20  # Bytes for results. A result that does not fit ends the batch.

# Indexes of the header's words. The worker writes the first six. The supervisor writes the rest,
# which are on another cache line.
_CLAIM, _WATCHED, _LOADED, _BUSY, _RESTARTS, _MAPS = range(6)
_CLOSED, _INTERRUPT, _SHARED_UPDATES = range(8, 11)
_HEADER_BYTES = 128
_LENGTH = struct.Struct("I")


def call_id(batch: int, index: int) -> int:
    """One integer for a batch's number and an index in it, so that both are written at once."""
    return batch * MAX_BATCH + index


class ProgressBuffer:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _HEADER_BYTES + CAPACITY)
        self._words = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")
        # Python has no memory barrier, but releasing and taking a lock amounts to one.
        self._worker_barrier, self._supervisor_barrier = threading.Lock(), threading.Lock()
        self._worker_barrier.acquire()
        self._supervisor_barrier.acquire()

    def close(self) -> None:
        self._words.release()
        self._memory.close()

    # The worker's side

    def begin(self, batch: int, watched: bool) -> None:
        self._memory.seek(_HEADER_BYTES)
        self._words[_WATCHED] = batch if watched else 0
        self._words[_BUSY] = 1

    def claim(self, call: int, last_value: bytes | None) -> bool:
        """Publish the last result and claim the next call. False if the batch must end."""
        words, barrier = self._words, self._worker_barrier
        if last_value is not None:
            try:
                self._memory.write(_LENGTH.pack(len(last_value)) + last_value)
            except ValueError:
                return False
            barrier.release()
            barrier.acquire()
        words[_CLAIM] = call
        barrier.release()
        barrier.acquire()
        return words[_CLOSED] < call // MAX_BATCH

    def mark_loaded(self, call: int) -> bool:
        """Say that the call is unpickled. Returns whether it has been told to stop already."""
        self._words[_LOADED] = call
        return self._words[_INTERRUPT] == call

    def restart_timeout(self) -> None:
        """Restart the running closure's `timeout`, after a delay that the library has caused."""
        self._words[_RESTARTS] += 1

    def end(self) -> None:
        self._words[_WATCHED] = self._words[_BUSY] = self._words[_MAPS] = 0

    def note_mapped_weights(self) -> None:
        self._words[_MAPS] = 1

    @property
    def has_mapped_weights(self) -> bool:
        """Whether the running batch has been given weights that it must not write to."""
        return bool(self._words[_MAPS])

    @property
    def interrupted_call(self) -> int:
        return self._words[_INTERRUPT]

    @property
    def shared_updates(self) -> int:
        """How often the host's shared values have changed."""
        return self._words[_SHARED_UPDATES]

    # The supervisor's side

    def close_batch(self, batch: int) -> Claim:
        self._words[_CLOSED] = max(self._words[_CLOSED], batch)
        self._supervisor_barrier.release()
        self._supervisor_barrier.acquire()
        claim = self.read()
        # A later batch is still open, so its claim must not be reported as final.
        return claim if claim.batch == batch else Claim(batch, 0, [])

    def interrupt(self, call: int) -> None:
        self._words[_INTERRUPT] = call

    def is_interrupted(self) -> bool:
        """Whether a closure that was told to stop is still running."""
        return bool(self._words[_BUSY]) and 0 != self._words[_INTERRUPT] == self._words[_CLAIM]

    def count_shared_update(self) -> None:
        self._words[_SHARED_UPDATES] += 1

    def poll(self) -> tuple[int, int, int]:
        """The claimed call, the watched batch or 0, and how often a timeout has been restarted."""
        return self._words[_CLAIM], self._words[_WATCHED], self._words[_RESTARTS]

    def read(self) -> Claim:
        call = self._words[_CLAIM]
        batch, index = divmod(call, MAX_BATCH)
        # If the worker moves on to another batch meanwhile, this may read nonsense. But then the
        # coordinator has had this batch's result already, and ignores the claim.
        values: list[bytes] = []
        at = _HEADER_BYTES
        while len(values) < index and at + _LENGTH.size <= len(self._memory):
            end = at + _LENGTH.size + _LENGTH.unpack_from(self._memory, at)[0]
            values.append(self._memory[at + _LENGTH.size : end])
            at = end
        return Claim(batch, index + 1, values, loading=self._words[_LOADED] != call)
