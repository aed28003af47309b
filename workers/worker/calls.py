"""A worker's calls to hosted objects: which attempt they belong to, and how they are numbered."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from workers.common.remote.hosted import Call, Caller
from workers.common.remote.methods import Access
from workers.process.interrupts import InterruptGuard
from workers.wire.protocol.server import Invoke, Stamp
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
        is_write = any(call.access is not Access.READ for call in calls)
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
        invokes = [self._invoke(call, owner) for call in calls]

        def complete() -> Any:
            # Only a write is sure to have left before the call returns.
            buffers = Buffers.BORROW if is_write and self._servers.are_remote else Buffers.COPY
            outgoing = []
            with self._guard.mask():
                for call, invoke in zip(calls, invokes, strict=True):
                    invoke.arguments = pack(call.arguments, buffers)
                    outgoing.append(Outgoing(invoke.handle, call.remote.name, invoke))
            return finish(self._servers.exchange(outgoing, owner, is_write))

        return self._waiter.run(complete, name=calls[0].name if calls else "call")

    def _invoke(self, call: Call, owner: Attempt | None) -> Invoke:
        invoke = Invoke(0, call.remote.handle, call.method, b"", self._stamp(call, owner))
        if (
            self._is_seeded
            and call.is_seeded
            and owner is not None
            and not in_dataset_function.get()
        ):
            invoke.seed = _seed_for(call, owner)
        return invoke

    def _stamp(self, call: Call, owner: Attempt | None) -> Stamp | None:
        if call.access is Access.READ:
            return None
        stamp = self._servers.stamp(owner)
        if owner is not None:
            owner.has_written, stamp.is_idempotent = True, call.access is Access.IDEMPOTENT
            if not stamp.is_idempotent:
                stamp.sequence = next(owner.writes[call.remote.handle])
                stamp.fingerprint = _fingerprint(call)
        return stamp


def _seed_for(call: Call, owner: Attempt) -> str:
    owner.calls[call.name] += 1
    return f"{seed_of(owner.batch, owner.closure)} {call.name} {owner.calls[call.name]}"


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
