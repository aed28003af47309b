"""A worker's life: prepare, run batches, and answer each one exactly once."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pickle import dumps, loads
from types import CoroutineType
from typing import TypeVar

from workers import gpus
from workers.birth import Birth
from workers.cancellation import raise_if_cancelled
from workers.errors import Interrupted, SerializationError
from workers.slate import INTERRUPT, LOADING, ticket
from workers.wire import failures
from workers.wire.functions import WHOLE, load_code, with_changes
from workers.wire.link import Link, LinkClosed
from workers.wire.messages import (
    Deliver,
    Directory,
    Ending,
    Forget,
    Install,
    Payload,
    Prepared,
    Ran,
    Reading,
    Run,
    Start,
    Stop,
)
from workers.wire.serialization import Buffers, pack, unpack
from workers.worker.calls import ServerCalls
from workers.worker.context import Context, WorkerInfo, here
from workers.worker.gate import Gate
from workers.worker.mailbox import Mailbox
from workers.worker.residents import Broken, BuildFailed, Resident
from workers.worker.talk import Inbox

T = TypeVar("T")

_SMALL = frozenset({type(None), bool, float})


class Worker:
    PATIENCE = 0.02  # how long a wait inside a closure goes without looking for a cancel

    info: WorkerInfo
    start: Start
    run: Run

    def __init__(self, birth: Birth) -> None:
        self.birth = birth
        self.thread = threading.get_ident()
        self.gate = Gate(birth.slate, self._announce_cancel)
        self.mailbox = Mailbox(birth.coordinator_link(), birth.system)
        self.to_supervisor = Link(birth.to_supervisor)
        self.servers = ServerCalls(self)
        self.residents: dict[int, Resident] = {}
        self.inbox = Inbox()
        self.mailbox.urgent[Deliver] = self.inbox.put
        self.mailbox.urgent[Directory] = self.servers.update
        self._now = birth.system.now
        self._pid = os.getpid()
        self._ticket = 0  # of the closure in hand, from its unpickling to its clean-up
        self._context: Context | None = None  # made only if the closure needs one

    def serve(self) -> None:
        with self.visiting(), suppress(LinkClosed):
            while True:
                match self.mailbox.next():
                    case Run() as run:
                        self._answer(run)
                    case Install(handle, resident):
                        self._install(handle, resident)
                    case Forget(handle):
                        self._forget(handle)
                    case Start() as start:
                        self._prepare(start)
                    case Stop():
                        break
            for handle in reversed(list(self.residents)):
                self._forget(handle)
        self.servers.close()

    def current(self) -> Context | None:
        if self._context is None and (claimed := self._ticket):
            closure, attempt, _, _ = self.run.calls[claimed - ticket(self.run.batch, 0)]
            self._context = Context(self, claimed, closure, attempt)
            self._announce_cancel()
        return self._context

    def check_cancelled(self) -> None:
        """For waits, which a cancel must end even where no signal can: with `workers=0`."""
        self.gate.check()
        raise_if_cancelled()

    def disown(self) -> None:
        """In a closure's forked child, which must not speak on the worker's connections."""
        self.current()  # so that returning from the closure leads to `_exit_if_forked`
        self.servers.disown()

    @contextmanager
    def visiting(self) -> Iterator[None]:
        """Make this thread count as inside the worker."""
        before, here.worker = here.worker, self
        try:
            yield
        finally:
            here.worker = before

    def _prepare(self, start: Start) -> None:
        self.start, self.info = start, WorkerInfo(start.index, start.restarts)
        try:
            if start.setup is not None:
                unpack(start.setup)(self.info)
        except BaseException as error:
            self.mailbox.send(Prepared(failures.capture(error, self._origin("`setup`"))))
            return
        if start.log_level:
            import logging

            logging.basicConfig(level=start.log_level)
        self.mailbox.send(Prepared())

    def _install(self, handle: int, payload: Payload) -> None:
        try:
            resident: Resident = unpack(payload)
            resident.open(self, handle)
        except BuildFailed as error:
            resident = Broken(error.failure)
        except BaseException as error:
            origin = self._origin("building a value that the closure takes")
            resident = Broken(failures.capture(error, origin))
        self.residents[handle] = resident
        self.mailbox.send(Prepared())

    def _forget(self, handle: int) -> None:
        try:
            self.residents.pop(handle).close()
        except Exception:
            traceback.print_exc()

    def _answer(self, run: Run) -> None:
        self.run, began = run, self._now()
        ran = Ran([], 0.0)
        self.birth.slate.begin(run.batch, run.watched)
        try:
            self._run_batch(run, ran)
        except BaseException as error:
            self.gate.ticket = 0
            self._explain(error, ran)
        self._exit_if_forked()
        self.birth.slate.end()
        self.inbox.finish(run.batch)
        self._ticket, ran.seconds = 0, self._now() - began
        if ran.marks:
            ran.marks.append(self._now())
        run.calls = []  # large arguments are back in their pool by the time the answer is read
        self.mailbox.send(ran)

    def _run_batch(self, run: Run, ran: Ran) -> None:
        """The hot loop. An error, or a result too large for the slate, ends the batch."""
        gate, claim, words = self.gate, self.birth.slate.claim, self.birth.slate.words
        values = ran.values
        value: Payload | None = None
        key = None
        calls = _marked(run.calls, ran.marks, self._now) if self.start.is_traced else run.calls
        for claimed, (_, _, function, payload) in enumerate(calls, ticket(run.batch, 0)):
            words[LOADING] = claimed
            if not claim(claimed, value):  # type: ignore[arg-type]
                return
            self._ticket = claimed
            try:
                if function != key:
                    key, code = function, run.functions[function]
                    base, names = (None, ()) if code == WHOLE else load_code(code)
                args, kwargs, extra = loads(payload) if type(payload) is bytes else unpack(payload)
            except (BuildFailed, SerializationError):
                raise
            except Exception as error:
                raise self._unreadable(error) from error
            fn = extra if base is None else with_changes(base, names, extra) if extra else base
            words[LOADING] = 0

            gate.ticket = claimed
            if words[INTERRUPT] == claimed:
                gate.check()
            if self._context is not None:
                for records in self._context._records.values():
                    records._require_one()
            result = fn(*args, **kwargs) if kwargs else fn(*args)
            if type(result) is CoroutineType:
                result = self.birth.system.run_coroutine(result, gate, self.start.async_backend)
            gate.ticket = 0

            if type(result) in _SMALL or (type(result) is int and result.bit_length() < 64):
                value = dumps(result, 5)
            else:
                value = self._pack(result)
            # A value on the slate could overtake the closure's reports, which take the link.
            has_talked = self._context is not None and self._end_attempt(ran)
            values.append(value)
            if has_talked or type(value) is not bytes:
                return

    def _pack(self, result: object) -> Payload:
        # Clean-up comes between packing and sending, and may take the result's memory away.
        borrow = not self.mailbox.link.is_local and self._context is None
        return pack(result, Buffers.BORROW if borrow else Buffers.COPY)

    def _end_attempt(self, ran: Ran) -> bool:
        """Release what the attempt held. Returns whether it has talked to the coordinator."""
        self._exit_if_forked()
        context, self._context, self._ticket = self._context, None, 0
        if context is not None:
            if self.run.leases:
                unread = Reading(0, exhausted=False)
                found = [context._records.get(lease.dataset) for lease in self.run.leases]
                ran.readings = [records._reading if records else unread for records in found]
            context._end()
        return context is not None and "_talk" in vars(context)

    def _explain(self, error: BaseException, ran: Ran) -> None:
        was_cancelled = self._ticket == self.birth.slate.words[INTERRUPT]
        try:
            self._end_attempt(ran)
        except Exception:
            traceback.print_exc()
        ends = (StopIteration, StopAsyncIteration)
        wrapped = isinstance(error, RuntimeError) and isinstance(error.__cause__, ends)
        if isinstance(error, ends) or (wrapped and self.run.leases):
            ran.ending = Ending.END_OF_DATA
            if self.run.leases and not any(reading.exhausted for reading in ran.readings):
                stray = RuntimeError("StopIteration escaped, though the dataset has not ended")
                stray.__cause__ = error
                ran.failure = failures.capture(stray)
        elif isinstance(error, Interrupted) or (was_cancelled and not isinstance(error, Exception)):
            ran.ending = Ending.INTERRUPTED
        elif isinstance(error, BuildFailed):
            ran.ending, ran.failure = Ending.RAISED, error.failure
        else:
            frames = error.__traceback__
            while frames is not None and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            BaseException.with_traceback(error, frames)
            if isinstance(error, ModuleNotFoundError):
                error.add_note(f"Host {self.birth.host} lacks that module. Install it there.")
            elif type(error).__name__ == "BdbQuit":
                error.add_note("A worker has no terminal. For a debugger, use `workers=0`.")
            ran.ending, ran.failure = Ending.RAISED, failures.capture(error)
            ran.is_poisoned = gpus.is_poisoned()

    def _announce_cancel(self) -> None:
        context = self._context
        if context is not None and context._ticket == self.birth.slate.words[INTERRUPT]:
            context.cancellation.start_cancel()

    def _exit_if_forked(self) -> None:
        if os.getpid() != self._pid:  # a closure forked, and the child returned from it
            os._exit(0)

    def _origin(self, what: str) -> str:
        return f"Raised in {what}, on worker {self.info.index}."

    def _unreadable(self, error: Exception) -> SerializationError:
        remedy = " Install it there, or put it on `sys.path` before the coordinator starts."
        return SerializationError(
            f"the closure could not be unpickled on host {self.birth.host}: "
            f"{type(error).__name__}: {error}." + (remedy if isinstance(error, ImportError) else "")
        )


def _marked(calls: Iterable[T], marks: list[float], now: Callable[[], float]) -> Iterator[T]:
    for call in calls:
        marks.append(now())
        yield call
