"""A worker's calls to hosted objects: whose they are, how they are numbered, and their outcome."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from workers.common.errors import Interrupted
from workers.common.hosted import Access, Call, Caller
from workers.process.interrupts import InterruptGuard
from workers.wire.protocol.server import Stamp
from workers.wire.serialization.failures import rebuild
from workers.wire.serialization.payloads import unpack
from workers.worker.attempts import Attempt, Attempts, in_dataset_function
from workers.worker.servers import ServerConnections
from workers.worker.waiting import Waiter

# A fingerprint covers this many items of a container, this deep, and strings up to this length.
FINGERPRINT_ITEMS, FINGERPRINT_DEPTH, FINGERPRINT_LENGTH = 8, 3, 256


class Calls:
    """Makes a worker's calls, each on behalf of the attempt that the calling thread works for."""

    def __init__(
        self,
        run_id: int,
        worker_id: int,
        attempts: Attempts,
        servers: ServerConnections,
        guard: InterruptGuard,
        waiter: Waiter,
    ) -> None:
        self._run_id = run_id
        self._worker_id = worker_id
        self._attempts = attempts
        self._servers = servers
        self._guard = guard
        self._waiter = waiter

    def caller(self) -> Caller:
        """The caller for a new handle, which remembers the attempt that was given the handle."""
        return partial(self._call, self._attempts.owner())

    def _call(
        self, holder: Attempt | None, calls: Sequence[Call], finish: Callable[[list[Any]], Any]
    ) -> Any:
        # Writes are numbered here, in the order of the code. The threads that carry an async
        # closure's calls would number them differently on each attempt.
        owner = self._attempts.owner(holder)
        stamps = [self._stamp(call, owner) for call in calls]
        if not self._waiter.is_async:
            return self._complete(calls, stamps, owner, finish)
        name = calls[0].name if calls else ""
        return self._waiter.run(self._complete, calls, stamps, owner, finish, name=name)

    def _complete(
        self,
        calls: Sequence[Call],
        stamps: list[Stamp | None],
        owner: Attempt | None,
        finish: Callable[[list[Any]], Any],
    ) -> Any:
        with self._guard.mask():
            replies = self._servers.exchange(calls, stamps, owner)
            values = [unpack(reply.value) for reply in replies if reply.value is not None]
        if len(values) == len(replies):
            return finish(values)
        for reply in replies:
            if reply.failure is not None:
                raise rebuild(reply.failure)
        if owner is not None and not owner.has_ended:
            self._guard.consume()
        raise Interrupted("the closure was cancelled during a call to a server")

    def _stamp(self, call: Call, owner: Attempt | None) -> Stamp | None:
        if (access := call.access) is Access.READ:
            return None
        if in_dataset_function.get():
            raise RuntimeError(
                f"a dataset's function cannot write to {call.remote.name!r}, as it is run again "
                "whenever its shard moves. Write in the closure, or mark the method @read_only."
            )
        if owner is None:
            return Stamp(self._run_id, self._worker_id, 0, None, 0)
        who = self._run_id, self._worker_id, owner.batch.generation, owner.closure
        if access is Access.IDEMPOTENT:
            return Stamp(*who, 0, is_idempotent=True)
        return Stamp(*who, next(owner.writes[call.remote.handle]), False, _fingerprint(call))


def _fingerprint(call: Call) -> int:
    """A checksum of the small arguments. Arrays are left out: a retry's gradient may differ."""
    return zlib.crc32(ascii([*_small_parts(call.arguments, FINGERPRINT_DEPTH)]).encode())


def _small_parts(value: Any, depth: int) -> Iterator[object]:
    kind = type(value)
    if kind in (tuple, list, dict):
        if depth and value:
            for item in itertools.islice(
                value.values() if kind is dict else value, FINGERPRINT_ITEMS
            ):
                yield from _small_parts(item, depth - 1)
    elif kind is str or kind is int:
        if (len(value) if kind is str else value.bit_length()) <= FINGERPRINT_LENGTH:
            yield value
    elif kind in (float, bool):
        yield value
