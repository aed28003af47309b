"""The hosted objects of one server, and the requests that act on them. No I/O."""

from pickle import PickleBuffer
from typing import Any

from workers.common.errors import CoordinatorError, ServerLost
from workers.server.ledger import Answer, Ledger
from workers.wire.protocol.base import Failure, Payload, Reply, Request
from workers.wire.protocol.server import Capture, Commit, Create, Drop, Invoke, Stage
from workers.wire.serialization import failures
from workers.wire.serialization.payloads import pack, unpack

_CHANGED = (
    "a retried closure called {} with other arguments than its lost attempt had. The call was "
    "taken for a repeat, and not applied. If every call should be applied, as for a snapshot, "
    "mark the method @coordinator.idempotent."
)


class Objects:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._objects: dict[int, Any] = {}
        self._staged: dict[int, Any] = {}

    def answer(self, request: Request) -> Reply:
        """A reply with neither value nor failure means that the write was fenced off."""
        try:
            if isinstance(request, Invoke):
                return self._invoke(request)
            return Reply(request.number, pack(self._manage(request)))
        except BaseException as error:
            return _reply(request, failures.capture(error, "Raised on the server."))

    def _invoke(self, invoke: Invoke) -> Reply:
        stamp, name = invoke.stamp, invoke.method
        if stamp is not None and self.ledger.refuses(stamp):
            return Reply(invoke.number)
        target = self._find(invoke.handle)
        if stamp is not None and (first := self.ledger.find(invoke, stamp)) is not None:
            reply = _reply(invoke, first.replay(name, stamp.sequence))
            if first.fingerprint != stamp.fingerprint:
                reply.warning = _CHANGED.format(f"{type(target).__name__}.{name}")
            return reply
        answer: Answer
        try:
            args, kwargs = unpack(invoke.arguments)
            answer = pack(getattr(target, name)(*args, **kwargs))
        except BaseException as error:
            # It may have changed something first, so it is remembered like any other write.
            origin = f"Raised in {type(target).__name__}.{name}, on the server."
            answer = failures.capture(error, origin)
        if stamp is not None:
            self.ledger.record(invoke, stamp, answer)
        return _reply(invoke, answer)

    def _manage(self, request: Request) -> object:
        from workers.common import snapshot

        match request:
            case Create(_, handle, recipe):
                self._objects[handle] = _build(recipe)
            case Drop(_, handle):
                self._objects.pop(handle, None)
            case Capture(_, handle):
                files = snapshot.capture(self._find(handle))
                return {name: PickleBuffer(data) for name, data in files.items()}
            case Stage(_, handle, recipe, files):
                self._staged[handle] = snapshot.revive(unpack(files), _build(recipe))
            case Commit(_, handles):
                staged, self._staged = self._staged, {}
                if not staged.keys() >= set(handles):
                    raise ServerLost("a server was lost during the restore. Restore again.")
                self._objects.update({handle: staged[handle] for handle in handles})
            case _:
                raise CoordinatorError(f"a server cannot answer {type(request).__name__}")
        return None

    def _find(self, handle: int) -> Any:
        if handle not in self._objects:
            raise ServerLost(
                "this object was lost with an earlier server. Restore a checkpoint to bring "
                "every object back."
            )
        return self._objects[handle]


def _reply(request: Request, answer: Answer) -> Reply:
    if isinstance(answer, Failure):
        return Reply(request.number, failure=answer)
    return Reply(request.number, answer)


def _build(recipe: Payload) -> Any:
    cls, args, kwargs = unpack(recipe)
    return cls(*args, **kwargs)
