"""Running one batch of closures, and saying exactly once what became of it."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pickle import PicklingError, dumps, loads
from types import CoroutineType
from typing import Any, TypeVar

from workers.common.errors import Interrupted, SerializationError
from workers.common.machine import cores, gpus
from workers.common.values.generators import Generators
from workers.process.arguments import SpawnArguments
from workers.process.interrupts import InterruptGuard
from workers.process.progress import call_id
from workers.wire.protocol.base import Failure, Payload
from workers.wire.protocol.worker import BatchResult, Ending, Reading, RunBatch, Start, StepRank
from workers.wire.serialization import failures, script
from workers.wire.serialization.functions import WHOLE, use_code, with_changes
from workers.wire.serialization.payloads import Buffers, pack, unpack
from workers.worker.attempts import Attempts, ShardReader, inherited, is_end_of_data, seed_of
from workers.worker.link import CoordinatorLink
from workers.worker.micro_batches import MicroBatches, RunAgain
from workers.worker.resources import BuildFailed
from workers.worker.servers import ServerConnections

T = TypeVar("T")

_OUR_FRAMES = (__name__, MicroBatches.__module__)  # These are left out of tracebacks.
_SMALL = frozenset({type(None), bool, float})

READ_SECONDS = 2.0  # A seeded closure waits this long for a read that a cancelled one has left.
_DISTURBED = (
    "a cancelled closure's shard was still being read when its worker began another closure. If "
    "the read draws from the global random generators, both get other numbers than in a calm run."
)


class BatchRunner:
    def __init__(
        self,
        start: Start,
        arguments: SpawnArguments,
        link: CoordinatorLink,
        attempts: Attempts,
        guard: InterruptGuard,
        servers: ServerConnections,
        micro_batches: MicroBatches,
    ) -> None:
        self._micro_batches = micro_batches
        self._start = start
        self._host, self._is_own_process = arguments.host, arguments.is_own_process
        self._progress = arguments.progress
        self._system = arguments.system
        self._now = arguments.system.now
        self._link = link
        self._attempts = attempts
        self._guard = guard
        self._servers = servers
        self._pid = os.getpid()
        self._last_readers: list[ShardReader] = []

    def run(self, batch: RunBatch) -> None:
        result, began = BatchResult([], 0.0), self._now()
        self._attempts.begin_batch(batch)
        self._progress.begin(batch.batch, batch.watched)
        try:
            if batch.threads and self._is_own_process:
                cores.use_threads(batch.threads)
            if self._start.seed is None and not batch.is_seeded:
                self._run_closures(batch, result, None)
            else:
                self._run_seeded(batch, result)
        except BaseException as error:
            self._guard.call_id = 0
            self._explain(error, batch, result)
        self._exit_if_forked()
        self._progress.end()
        self._link.finish_batch(batch.batch)
        self._attempts.call_id, result.seconds = 0, self._now() - began
        if result.marks:
            result.marks.append(self._now())
        batch.calls = []  # Large arguments go back to their pool before the result is read.
        self._link.send(result)

    def _run_seeded(self, batch: RunBatch, result: BatchResult) -> None:
        if not all(each.wait_for_read(READ_SECONDS) for each in self._last_readers):
            self._link.warn(_DISTURBED)
        self._last_readers = []
        generators = Generators(None)
        with generators:
            try:
                self._run_closures(batch, result, generators)
            finally:
                self._guard.call_id = 0  # No interrupt may land while the states are swapped back.

    def _run_closures(
        self, batch: RunBatch, result: BatchResult, generators: Generators | None
    ) -> None:
        """This is the hot loop. An error, or a large result, ends the batch early."""
        guard, attempts, values = self._guard, self._attempts, result.values
        claim, mark_loaded = self._progress.claim, self._progress.mark_loaded
        value: Payload | None = None
        key, is_micro_batch = None, type(batch.role) is StepRank
        calls = (
            _timed(batch.calls, result.marks, self._now) if self._start.is_traced else batch.calls
        )
        for call, (number, _, function, payload) in enumerate(calls, call_id(batch.batch, 0)):
            if not claim(call, value):  # type: ignore[arg-type]
                return
            attempts.call_id = call
            try:
                if function != key:
                    key, code = function, batch.functions[function]
                    base, names = (None, ()) if code == WHOLE else use_code(code)
                args, kwargs, extra = loads(payload) if type(payload) is bytes else unpack(payload)
            except (BuildFailed, SerializationError):
                raise
            except Exception as error:
                raise self._unreadable(error) from error
            fn = extra if base is None else with_changes(base, names, extra) if extra else base
            if generators is not None:
                generators.start_again(seed_of(batch, number))

            guard.call_id = call
            if mark_loaded(call):
                guard.check()
            if is_micro_batch:
                returned = self._micro_batches.run(partial(self._call, fn, args, kwargs), result)
            elif attempts.made is not None or kwargs:
                returned = self._call(fn, args, kwargs)
            elif type(returned := fn(*args)) is CoroutineType:
                returned = self._await(returned)
            guard.call_id = 0

            if type(returned) in _SMALL or (type(returned) is int and returned.bit_length() < 64):
                value = dumps(returned, 5)
            else:
                value = self._pack(returned)
            # A value in the progress buffer could overtake the closure's reports on the link.
            has_sent = attempts.made is not None and self._end_attempt(batch, result)
            values.append(value)
            if has_sent or type(value) is not bytes:
                return

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if (attempt := self._attempts.made) is not None:
            for reader in attempt.readers.values():
                reader.require_record()
        returned = fn(*args, **kwargs or {})
        return self._await(returned) if type(returned) is CoroutineType else returned

    def _await(self, coroutine: "CoroutineType[Any, Any, Any]") -> Any:
        token = inherited.set(self._attempts.running())
        try:
            return self._system.run_coroutine(coroutine, self._guard, self._start.async_backend)
        finally:
            inherited.reset(token)

    def _pack(self, returned: object) -> Payload:
        # Clean-up comes between packing and sending, and may take the result's memory away.
        attempt = self._attempts.made
        must_copy = self._link.is_local or (attempt is not None and attempt.clean_up is not None)
        return pack(returned, Buffers.COPY if must_copy else Buffers.BORROW)

    def _end_attempt(self, batch: RunBatch, result: BatchResult) -> bool:
        """Release what the attempt held. Returns whether it has sent the coordinator anything."""
        self._exit_if_forked()
        if (attempt := self._attempts.end()) is None:
            return False
        self._servers.finish_write()
        result.has_written |= attempt.has_written
        if batch.leases:
            is_seeded = self._start.seed or batch.is_seeded
            self._last_readers = [*attempt.readers.values()] if is_seeded else []
            readers = [attempt.readers.get(lease.dataset) for lease in batch.leases]
            result.readings = [each.reading() if each else Reading(0, False) for each in readers]
        if attempt.clean_up is not None:
            attempt.clean_up()
        return attempt.has_sent

    def _explain(self, error: BaseException, batch: RunBatch, result: BatchResult) -> None:
        was_cancelled = self._attempts.call_id == self._progress.interrupted_call
        try:
            self._attempts.keep_leftover_threads()
            self._end_attempt(batch, result)
            if was_cancelled:
                self._system.wait_for_busy_threads(self._attempts.threads_before)
        except Exception:
            traceback.print_exc()
        if isinstance(error, RunAgain):
            return
        if is_end_of_data(error) and (batch.leases or not isinstance(error, RuntimeError)):
            result.ending = Ending.END_OF_DATA
            has_dataset_or_step = batch.leases or isinstance(batch.role, StepRank)
            if has_dataset_or_step and not any(reading.exhausted for reading in result.readings):
                stray = RuntimeError("StopIteration escaped, though the dataset has not ended")
                stray.__cause__ = error
                result.failure = failures.capture(stray)
        elif isinstance(error, Interrupted) or (was_cancelled and not isinstance(error, Exception)):
            result.ending = Ending.INTERRUPTED
        elif isinstance(error, BuildFailed):
            result.ending, result.failure = Ending.RAISED, error.failure
        else:
            result.ending, result.failure = Ending.RAISED, self._capture(error)
            result.is_poisoned = gpus.is_poisoned()
            result.is_device_error = result.is_poisoned or gpus.is_device_error(error)

    def _capture(self, error: BaseException) -> Failure:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
            frames = frames.tb_next
        BaseException.with_traceback(error, frames)
        if isinstance(error, ModuleNotFoundError):
            error.add_note(f"Host {self._host} lacks that module. Install it there.")
        elif isinstance(error, AttributeError | PicklingError) and "__main__" in repr(error.args):
            error.add_note(script.REMEDY)
        elif _is_from_debugger(error):
            import bdb

            error = bdb.BdbQuit().with_traceback(frames)
            error.add_note("A worker has no terminal. For a debugger, use `workers=0`.")
        return failures.capture(error)

    def _exit_if_forked(self) -> None:
        if os.getpid() != self._pid:  # A closure has forked, and the child has returned from it.
            os._exit(0)

    def _unreadable(self, error: Exception) -> SerializationError:
        remedy = " Install it there, or put it on `sys.path` before the coordinator starts."
        return SerializationError(
            f"the closure could not be unpickled on host {self._host}: "
            f"{type(error).__name__}: {error}." + (remedy if isinstance(error, ImportError) else "")
        )


def _is_from_debugger(error: BaseException) -> bool:
    """With no input, pdb raises BdbQuit, or from Python 3.14 SystemExit."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    return modules[-1:] in (["bdb"], ["pdb"])


def _timed(calls: Iterable[T], marks: list[float], now: Callable[[], float]) -> Iterator[T]:
    for call in calls:
        marks.append(now())
        yield call
