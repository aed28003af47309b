"""A worker's life: prepare, run batches, and answer each one exactly once."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pickle import dumps, loads
from types import CoroutineType
from typing import Any, TypeVar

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
from workers.worker.attempts import Attempt, Strays, inherited
from workers.worker.context import Context, WorkerInfo, here
from workers.worker.gate import Gate
from workers.worker.mailbox import Mailbox
from workers.worker.residents import Broken, BuildFailed, Resident
from workers.worker.servers import ServerConnections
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
        self.mailbox = Mailbox(birth.coordinator_links()[0], birth.system)
        self.to_supervisor = Link(birth.to_supervisor)
        self.servers = ServerConnections(self)
        self.residents: dict[int, Resident] = {}
        self.inbox = Inbox()
        self.mailbox.urgent[Deliver] = self.inbox.put
        self.mailbox.urgent[Directory] = self.servers.update
        self._now = birth.system.now
        self._pid = os.getpid()
        self._ticket = 0  # of the closure in hand, from its unpickling to its clean-up
        self._attempt: Attempt | None = None
        self._strays = Strays()
        self._making = threading.RLock()  # a signal's handler may ask for the attempt too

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

    def current(self) -> Attempt | None:
        """The attempt that is running, if one is."""
        if self._attempt is None and self._ticket:
            with self._making:
                if self._attempt is None and (claimed := self._ticket):
                    closure, number, _, _ = self.run.calls[claimed - ticket(self.run.batch, 0)]
                    attempt = Attempt(self.run, claimed, closure, number)
                    attempt.context, self._attempt = Context(self, attempt), attempt
            self._announce_cancel()
        return self._attempt

    def owner(self, holder: Attempt | None = None) -> Attempt | None:
        """The attempt for which the calling thread works. `holder` was given the handle in use."""
        if threading.get_ident() == self.thread:
            return self.current()
        return inherited.get() or holder or self._strays.owner() or self.current()

    def blocking(self, work: Callable[..., Any], *args: Any, name: str = "") -> Any:
        """The result of `work`. An `async def` closure gets something to await instead."""
        if self.gate.coroutine is None or threading.get_ident() != self.thread:
            return work(*args)

        def visit() -> Any:
            with self.visiting():
                return work(*args)

        async def offloaded() -> Any:
            return await self.birth.system.offload(visit)

        offloaded.__qualname__ = name or work.__name__  # for Python's "never awaited" warning
        return offloaded()

    def restart_timeout(self, attempt: Attempt | None) -> None:
        if attempt is not None and not attempt.has_ended:
            self.birth.slate.restart_timeout()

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
        self._strays.begin_batch()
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
            if self._attempt is not None:
                for records in self._attempt.records.values():
                    records._require_one()
            result = fn(*args, **kwargs) if kwargs else fn(*args)
            if type(result) is CoroutineType:
                result = self._await(result)
            gate.ticket = 0

            if type(result) in _SMALL or (type(result) is int and result.bit_length() < 64):
                value = dumps(result, 5)
            else:
                value = self._pack(result)
            # A value on the slate could overtake the closure's reports, which take the link.
            has_talked = self._attempt is not None and self._end_attempt(ran)
            values.append(value)
            if has_talked or type(value) is not bytes:
                return

    def _await(self, coroutine: "CoroutineType[Any, Any, Any]") -> Any:
        token = inherited.set(self.current())
        try:
            return self.birth.system.run_coroutine(coroutine, self.gate, self.start.async_backend)
        finally:
            inherited.reset(token)

    def _pack(self, result: object) -> Payload:
        # Clean-up comes between packing and sending, and may take the result's memory away.
        cleans_up = self._attempt is not None and self._attempt.temporaries is not None
        borrow = not (self.mailbox.link.is_local or cleans_up)
        return pack(result, Buffers.BORROW if borrow else Buffers.COPY)

    def _end_attempt(self, ran: Ran) -> bool:
        """Release what the attempt held. Returns whether it has talked to the coordinator."""
        self._exit_if_forked()
        with self._making:
            attempt, self._attempt, self._ticket = self._attempt, None, 0
        if attempt is None:
            return False
        attempt.has_ended = True
        self.servers.finish_write()
        if self.run.leases:
            unread = Reading(0, exhausted=False)
            found = [attempt.records.get(lease.dataset) for lease in self.run.leases]
            ran.readings = [records._final_reading() if records else unread for records in found]
        if attempt.temporaries is not None:
            attempt.temporaries._end()
        return attempt.has_talked

    def _explain(self, error: BaseException, ran: Ran) -> None:
        was_cancelled = self._ticket == self.birth.slate.words[INTERRUPT]
        try:
            if (attempt := self.current()) is not None:
                self._strays.leave_with(attempt)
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
        attempt = self._attempt
        if attempt is not None and attempt.ticket == self.birth.slate.words[INTERRUPT]:
            attempt.cancellation.start_cancel()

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
