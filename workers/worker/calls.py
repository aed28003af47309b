"""A worker's calls to hosted objects: which attempt they belong to, and how they are numbered."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from workers.common.remote.hosted import Call, Caller
from workers.common.remote.methods import Access
from workers.process.interrupts import InterruptGuard
from workers.wire.protocol.server import Invoke
from workers.wire.protocol.worker import REPLICATED, StepRank
from workers.wire.serialization.payloads import Buffers, pack
from workers.worker.attempts import Attempt, Attempts, in_dataset_function, seed_of
from workers.worker.micro_batches import MicroBatches
from workers.worker.servers import Outgoing, ServerConnections
from workers.worker.waiting import Waiter

# A fingerprint covers this many items of a container, this deep, and strings up to this length.
FINGERPRINT_ITEMS, FINGERPRINT_DEPTH, FINGERPRINT_LENGTH = 8, 3, 256


class Calls:
    """Makes a worker's calls, each on behalf of the attempt that the calling thread works for."""

    def __init__(
        self,
        attempts: Attempts,
        servers: ServerConnections,
        micro_batches: MicroBatches,
        guard: InterruptGuard,
        waiter: Waiter,
        is_seeded: bool,
    ) -> None:
        self._attempts = attempts
        self._servers = servers
        self._micro_batches = micro_batches
        self._guard = guard
        self._waiter = waiter
        self._is_seeded = is_seeded

    def caller(self) -> Caller:
        """The caller for a new handle, which remembers the attempt that was given the handle."""
        return partial(self._call, self._attempts.owner())

    def _call(
        self, holder: Attempt | None, calls: Sequence[Call], finish: Callable[[list[Any]], Any]
    ) -> Any:
        owner = self._attempts.owner(holder)
        is_write = False
        for call in calls:
            is_write |= call.remote.methods[call.method] is not Access.READ
        if is_write and in_dataset_function.get():
            raise RuntimeError(
                f"a dataset's function cannot write to {calls[0].remote.name!r}, as it is run "
                "again whenever its shard moves. Write in the closure, or mark the method "
                "@read_only."
            )
        if is_write and owner is not None and type(owner.batch.role) is StepRank:
            self._micro_batches.contribute(calls, owner)
            return self._waiter.ready(finish([None] * len(calls)))
        if is_write and self._servers.home(calls[0].remote.handle) == REPLICATED:
            raise RuntimeError(
                f"a closure cannot call {calls[0].name}, which writes to a replicated object. "
                "Train with `steps`, make the call in the script, or mark the method @read_only "
                "if it changes nothing."
            )
        # Writes are numbered here, in the order of the code. The threads that carry an async
        # closure's calls would number them differently on each attempt.
        outgoing = [self._outgoing(call, owner) for call in calls]
        if not self._waiter.is_async:
            return self._complete(calls, outgoing, owner, is_write, finish)
        work = partial(self._complete, calls, outgoing, owner, is_write, finish)
        return self._waiter.run(work, name=calls[0].name if calls else "call")

    def _complete(
        self,
        calls: Sequence[Call],
        outgoing: list[Outgoing],
        owner: Attempt | None,
        is_write: bool,
        finish: Callable[[list[Any]], Any],
    ) -> Any:
        # Only a write is sure to have left before the call returns.
        buffers = Buffers.BORROW if is_write and self._servers.are_remote else Buffers.COPY
        with self._guard:
            for call, (_, _, invoke) in zip(calls, outgoing, strict=True):
                invoke.arguments = pack(call.arguments, buffers)  # type: ignore[attr-defined]
        return finish(self._servers.exchange(outgoing, owner, is_write))

    def _outgoing(self, call: Call, owner: Attempt | None) -> Outgoing:
        remote, access = call.remote, call.access
        invoke = Invoke(0, remote.handle, call.method, b"")
        if access is not Access.READ:
            invoke.stamp = stamp = self._servers.stamp(owner)
            if owner is not None:
                owner.has_written, stamp.is_idempotent = True, access is Access.IDEMPOTENT
                if not stamp.is_idempotent:
                    stamp.sequence = next(owner.writes[remote.handle])
                    stamp.fingerprint = _fingerprint(call)
        is_seeded = owner and call.is_seeded and (self._is_seeded or owner.batch.is_seeded)
        if is_seeded and owner and not in_dataset_function.get():
            invoke.seed = _seed_for(call, owner)
        return Outgoing(remote.handle, remote.name, invoke)


def _seed_for(call: Call, owner: Attempt) -> str:
    owner.calls[call.name] += 1
    return f"{seed_of(owner.batch, owner.closure)} {call.name} {owner.calls[call.name]}"


def _fingerprint(call: Call) -> int:
    """A checksum of the small arguments. Arrays are left out: a retry's gradient may differ."""
    parts: list[object] = []
    _add_small_parts(call.arguments, FINGERPRINT_DEPTH, parts)
    return zlib.crc32(ascii(parts).encode())


def _add_small_parts(items: Iterable[Any], depth: int, parts: list[object]) -> None:
    for value in itertools.islice(items, FINGERPRINT_ITEMS):
        kind = type(value)
        if kind is tuple or kind is list or kind is dict:
            if depth > 1 and value:
                _add_small_parts(value.values() if kind is dict else value, depth - 1, parts)
        elif kind is str or kind is int:
            if (len(value) if kind is str else value.bit_length()) <= FINGERPRINT_LENGTH:
                parts.append(value)
        elif kind is float or kind is bool:
            parts.append(value)
