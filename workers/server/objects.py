"""The hosted objects of one server, and the requests that act on them. No I/O."""

from collections.abc import Callable
from functools import partial
from typing import Any

from workers.common.errors import ServerLost
from workers.common.machine.cores import SpareCores
from workers.common.remote.methods import Noted, Sharing
from workers.common.values.generators import seeded
from workers.server.digests import digest
from workers.server.ledger import Answer, Ledger
from workers.server.transfers import Slow, Transfers
from workers.steps.reducer import Reducer, takes_flats
from workers.wire.protocol.base import Failure, Payload, Reply, Request
from workers.wire.protocol.server import DIGEST, Create, Drop, Fence, Invoke
from workers.wire.protocol.steps import (
    Accept,
    ApplyStep,
    BucketsReady,
    Contribution,
    DiscardSteps,
    PrepareStep,
)
from workers.wire.serialization import failures
from workers.wire.serialization.payloads import pack, unpack

_WRAPPERS = Noted, Sharing
_CHANGED = (
    "a retried closure called {} with other arguments than its lost attempt had. The call was "
    "taken for a repeat, and not applied. If every call should be applied, as for a snapshot, "
    "mark the method @coordinator.idempotent."
)


class Objects:
    """Owns the objects, with the ledger of their writes and the contributions that await them."""

    def __init__(self, cores: SpareCores) -> None:
        self._cores = cores
        self.ledger = Ledger()
        self.has_garbage = False  # Whether an object has been dropped or replaced.
        self.by_handle: dict[int, Any] = {}
        self.transfers = Transfers(self._find, self._replace)
        self.reducer = Reducer(self._find)
        self.setup_failure: Failure | None = None

    def set_up(self, setup: Payload | None) -> None:
        """Run `server_setup`. If that fails, its error is the answer to every request."""
        try:
            if setup is not None:
                unpack(setup)()
        except BaseException as error:
            self.setup_failure = failures.capture(error, "Raised in `server_setup`.")

    def close(self) -> None:
        """Drop the objects, so that they can clean up while every module is still whole."""
        self.by_handle.clear()

    def fence(self, fence: Fence) -> None:
        self.ledger.fence(fence)
        for hosted in self.by_handle.values() if fence.banned else ():
            if takes_flats(hosted):
                hosted.__gradient_slots__.abandon(fence.banned)

    def answer(self, request: Request) -> Reply | Slow:
        """A reply with neither value nor failure means that the write was fenced off.

        The work of a `Slow` gives the reply.
        """
        try:
            if isinstance(request, Invoke):
                return self._invoke(request)
            if isinstance(request, Contribution | BucketsReady):
                return self._contribute(request)
            if isinstance(request, PrepareStep | ApplyStep):
                return self._step(request)
            if isinstance(result := self._manage(request), Slow):
                return Slow(partial(_finish, request.number, result.work))
            if type(result) is Noted:
                return _with_notes(Reply(request.number, pack(result.value)), result)
            return Reply(request.number, pack(result))
        except BaseException as error:
            return _reply(request, failures.capture(error, "Raised on the server."))

    def _contribute(self, sent: Contribution | BucketsReady) -> Reply:
        if self.ledger.refuses(sent.stamp):
            return Reply(sent.number)
        return Reply(sent.number, pack(self.reducer.receive(sent)))

    def _step(self, request: PrepareStep | ApplyStep) -> Reply:
        if isinstance(request, ApplyStep):
            measures = [unpack(each) for each in request.measures]
        else:
            measures = [self.reducer.prepare(request.round)]
            if not request.applies:
                return Reply(request.number, pack(measures[0]))
        try:
            results = self.reducer.apply(request.round, measures, request.seed)
        except BaseException as error:
            failure = failures.capture(error, "Raised on the server.")
            return Reply(request.number, failure=failure, is_partial=True)
        return _with_notes(Reply(request.number, pack(None)), *results)

    def _invoke(self, invoke: Invoke) -> Reply:
        stamp, name = invoke.stamp, invoke.method
        if stamp is not None and self.ledger.refuses(stamp):
            return Reply(invoke.number)
        target = self._find(invoke.handle)
        if stamp is not None and (first := self.ledger.find(invoke, stamp)) is not None:
            reply = _reply(invoke, first.replay(name, stamp.sequence))
            if first.fingerprint != stamp.fingerprint:
                reply.warnings.append(_CHANGED.format(f"{type(target).__name__}.{name}"))
            return reply
        answer: Answer
        result: Any = None
        try:
            args, kwargs = unpack(invoke.arguments)
            method = partial(digest, target, None) if name == DIGEST else getattr(target, name)
            if invoke.seed is None:
                result = method(*args, **kwargs)
            else:
                with seeded(invoke.seed):
                    result = method(*args, **kwargs)
            answer = pack(result.value if type(result) in _WRAPPERS else result)
        except BaseException as error:
            # It may have changed something first, so it is remembered like any other write.
            origin = f"Raised in {type(target).__name__}.{name}, on the server."
            answer = failures.capture(error, origin)
        if stamp is not None:
            self.ledger.record(invoke, stamp, answer)
        reply = _reply(invoke, answer)
        return _with_notes(reply, result) if type(result) in _WRAPPERS else reply

    def _manage(self, request: Request) -> object:
        match request:
            case Create(_, handle, recipe):
                self.by_handle[handle] = self.transfers.build(handle, recipe)
            case Drop(_, handle):
                self.by_handle.pop(handle, None)
                self.transfers.forget(handle)
                self.has_garbage = True
            case Accept(_, round, worker, closure):
                if round in self.reducer.rounds:
                    with self._cores.lent():
                        self.reducer.rounds[round].accept(worker, closure)
            case DiscardSteps(_, below):
                self.reducer.discard(below)
            case _:
                return self.transfers.answer(request)
        return None

    def _replace(self, objects: dict[int, Any]) -> None:
        self.by_handle.update(objects)
        self.has_garbage |= bool(objects)

    def _find(self, handle: int) -> Any:
        if handle not in self.by_handle:
            raise ServerLost(
                "this object was lost with an earlier server. Restore a checkpoint to bring "
                "every object back."
            )
        return self.by_handle[handle]


def _reply(request: Request, answer: Answer) -> Reply:
    if isinstance(answer, Failure):
        return Reply(request.number, failure=answer)
    return Reply(request.number, answer)


def _with_notes(reply: Reply, *results: object) -> Reply:
    for result in results:
        if type(result) is Noted:
            reply.warnings += result.warnings
            reply.logs += result.logs
        elif type(result) is Sharing:
            reply.descriptors += result.descriptors
    return reply


def _finish(number: int, work: Callable[[], object]) -> Reply:
    try:
        return Reply(number, pack(work()))
    except Exception as error:
        return Reply(number, failure=failures.capture(error, "Raised on the server."))
