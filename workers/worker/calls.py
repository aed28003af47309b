"""A worker's calls to hosted objects: whose they are, how they are numbered, and their outcome."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from workers.errors import Interrupted
from workers.hosted import Access, Call, Hosted, Remote
from workers.variable import Layout, Variable
from workers.wire.failures import rebuild
from workers.wire.messages import Stamp, Warn
from workers.wire.serialization import unpack
from workers.worker.attempts import Attempt
from workers.worker.context import is_upstream
from workers.worker.residents import Resident

if TYPE_CHECKING:
    from workers.worker.loop import Worker

# A fingerprint covers this many items of a container, this deep, and strings up to this length.
FINGERPRINT_ITEMS, FINGERPRINT_DEPTH, FINGERPRINT_LENGTH = 8, 3, 256


class HostedObject(Resident):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def get(self) -> Hosted:
        return Hosted(WorkerCaller(self.worker), self.handle, self._remote)


class HostedVariable(Resident):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def get(self) -> Variable:
        return Variable(WorkerCaller(self.worker), self.handle, self._layout)


class WorkerCaller:
    """The `Caller` behind one handle. It remembers the attempt that was given the handle."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._holder = worker.owner()

    def call(self, calls: Sequence[Call], finish: Callable[[list[Any]], Any]) -> Any:
        # Writes are numbered here, in the order of the code. The threads that carry an async
        # closure's calls would number them differently on each attempt.
        worker = self._worker
        owner = worker.owner(self._holder)
        stamps = [self._stamp(call, owner) for call in calls]
        name = calls[0].name if calls and worker.gate.coroutine else ""
        return worker.blocking(self._complete, calls, stamps, owner, finish, name=name)

    def _complete(
        self,
        calls: Sequence[Call],
        stamps: list[Stamp | None],
        owner: Attempt | None,
        finish: Callable[[list[Any]], Any],
    ) -> Any:
        worker = self._worker
        with worker.gate.hold():
            replies = worker.servers.exchange(calls, stamps, owner)
            values = [unpack(reply.value) for reply in replies if reply.value is not None]
            for reply in replies:
                if reply.warning is not None:
                    worker.mailbox.send(Warn(reply.warning))
        for reply in replies:
            if reply.failure is not None:
                raise rebuild(reply.failure)
        if len(values) < len(replies):
            if owner is not None and not owner.has_ended:
                worker.gate.spend()
            raise Interrupted("the closure was cancelled during a call to a server")
        return finish(values)

    def _stamp(self, call: Call, owner: Attempt | None) -> Stamp | None:
        if (access := call.access) is Access.READ:
            return None
        if is_upstream.get():
            raise RuntimeError(
                f"a dataset's function cannot write to {call.remote.name!r}, as it is run again "
                "whenever its shard moves. Write in the closure, or mark the method @read_only."
            )
        run, worker = self._worker.start.run, self._worker.birth.id
        if owner is None:
            return Stamp(run, worker, 0, None, 0)
        generation = owner.run.generation
        if access is Access.IDEMPOTENT:
            return Stamp(run, worker, generation, owner.closure, 0, is_idempotent=True)
        position = next(owner.writes[call.remote.handle])
        return Stamp(run, worker, generation, owner.closure, position, False, _fingerprint(call))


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
