"""`Coordinator`, for ordinary loops, threads and notebooks."""

import atexit
import sys
import threading
import warnings
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from coordinator.api.base import BaseCoordinator, Keywords
from coordinator.api.partial_runs import PartialRun
from coordinator.api.reports import Reports
from coordinator.api.steps import ErrorKinds, Step, plan_steps
from coordinator.api.streams import Completions, Stream, run_epoch
from coordinator.api.values import RemoteValue, fetch_all
from coordinator.observing.diagnostics import Probes, diagnose
from coordinator.runtime.modes import Blocking
from coordinator.scheduling.options import DEFAULT_OPTIONS, ScheduleOptions, check_options
from coordinator.state.handles import Shared
from workers.common.remote.variable import Variable
from workers.common.waiting.blocking import drive
from workers.common.waiting.modes import Sync
from workers.diagnostics.report import HostReport
from workers.wire.serialization.failures import summary

if TYPE_CHECKING:
    from coordinator.checkpoints.handle import Checkpoints

T = TypeVar("T")


class Coordinator(BaseCoordinator[Sync]):
    """Runs closures on worker processes. Any thread may use it.

    Leaving the `with` block waits for what was scheduled and raises an unreported error.
    Leaving it by an exception, or calling `close`, cancels what is left.
    """

    _mode = Blocking()

    @overload
    def schedule(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> RemoteValue[T]: ...

    @overload
    def schedule(
        self,
        fn: Callable[..., T],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> RemoteValue[T]: ...

    def schedule(
        self, fn: Callable[..., Any], *args: Any, kwargs: Keywords = None, **options: Any
    ) -> RemoteValue[Any]:
        """Queue `fn(*args, **kwargs)`, with its arguments and captures as they are now.

        The closure runs at least once: if its worker is lost it runs again. Its writes to hosted
        objects are applied once, but other effects may repeat. This waits while the queue is
        full. If an earlier closure has failed, it raises that error and queues nothing.

        Options:
            timeout: Seconds of running time, after which it fails with `ClosureTimeout`.
            retries: How many lost workers it survives (3), before `WorkerCrashed`.
            isolate: Keep its error on its handle, and cancel nothing else.
            name: For errors and logs; by default the function's name.
        """
        closures = self._closures
        checked = check_options(**options) if options else DEFAULT_OPTIONS
        closure = closures.prepare(fn, args, kwargs, checked)
        if not closures.try_enqueue(closure):
            drive(closures.enqueue_or_discard(closure))
        return RemoteValue(closures, closure)

    def map(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        iterable: Iterable[Any],
        *args: Any,
        ordered: bool = True,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> Stream[T]:
        """Yield `fn(item, *args)` for each item, reading only a little ahead.

        Closing the iterator, or dropping it, cancels the rest.
        """
        return Stream(self._mapped(fn, iterable, args, ordered, kwargs, options))

    def join(self, timeout: float | None = None) -> bool:
        """Wait for all that was scheduled before this call; False on time-out.

        If a closure fails, this raises its error once everything else has stopped.
        """
        return drive(self._closures.join(timeout))

    @overload
    def fetch(self, structure: RemoteValue[T]) -> T: ...
    @overload
    def fetch(self, structure: list[RemoteValue[T]]) -> list[T]: ...
    @overload
    def fetch(self, structure: object) -> Any: ...

    def fetch(self, structure: Any) -> Any:
        """Replace each handle in nested lists, tuples and dicts with its result.

        A set, a deque, a view of a dict or an iterator of handles gives a list.
        Raises the error that cancelled a closure, rather than the cancellation.
        """
        return drive(fetch_all(structure))

    def as_completed(self, handles: Iterable[RemoteValue[T]]) -> Stream[RemoteValue[T]]:
        """Yield each handle as it settles. Raises the queue's error if there is one."""
        return Stream(Completions(self._closures, handles))

    def cancel_all(self) -> None:
        """Cancel every closure, wait until all have stopped, and start a new generation."""
        drive(self._closures.cancel_all())

    def share(self, value: T) -> Shared[T, Sync]:
        """Send `value` once to each host, however many closures take it."""
        return drive(self._session.share(value))

    def host(
        self,
        cls: type,
        *args: Any,
        kwargs: Keywords = None,
        name: str | None = None,
        replicated: bool = False,
    ) -> Any:
        """Build `cls(*args, **kwargs)` on a server, and return a handle with its methods.

        With `replicated`, every host keeps a copy, so that any host may go. Only steps and the
        script may then write to it.
        """
        return drive(self._session.hosting.host(cls, args, kwargs, name, replicated))

    def variable(
        self,
        array: Any,
        shards: int = 1,
        name: str | None = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        replicated: bool = False,
    ) -> Variable[Sync]:
        """Host an array, split by rows into `shards` parts.

        With `shape`, `array` is a function instead. Each server calls it with the `range` of its
        own rows, so the whole array need not fit in this process. `dtype` is then float32 unless
        it is given. With `replicated`, every host keeps a copy, as for `host`.
        """
        return drive(self._session.hosting.variable(array, shards, name, shape, dtype, replicated))

    def epoch(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[T]:
        """Repeat a closure until its dataset has ended, then start the dataset's next epoch."""
        return drive(run_epoch(self._closures, fn, args, kwargs, check_options(**options)))

    def steps(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        accumulate: int = 1,
        stop: int | None = None,
        epochs: int | None = None,
        max_staleness: int = 0,
        backups: bool | None = None,
        skip: ErrorKinds = (),
        checkpoints: "Checkpoints[Sync] | Literal[False] | None" = None,
        save_seconds: float = 60.0,
        save_on: int | Iterable[int] = (),
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> Stream[Step[T]]:
        """Train in steps, each of which is applied whole or not at all, and yield each one.

        A step is `accumulate` calls of `fn(*args)`, its micro-batches. What they pass to methods
        that are marked `@accumulated` is combined, and applied once when all have succeeded.

        Args:
            stop, epochs: The loop ends when `global_step`, or its dataset's epoch, reaches this.
            max_staleness: Compute up to this many later steps meanwhile. With 0, no fault and no
                number of workers changes a bit of the result.
            backups: Run a late micro-batch again on an idle worker, and count the first to finish.
                By default this is done in a loop that trains a replicated object.
            skip: Classes of errors. A micro-batch that fails with one is left out of its step, uses
                up its records, and is listed in `step.skipped`.
            checkpoints: Resume from these, save to them, and go back to them after a lost server.
                `coordinator run --checkpoints` puts its own in their place, unless this is False.
            save_seconds: The time between saves.
            save_on: Signals at which to save and raise `SystemExit`, such as `signal.SIGTERM`.
        """
        prepare = partial(self._closures.prepare, fn, args, kwargs)
        plan = partial(
            plan_steps,
            self._closures,
            prepare,
            options,
            accumulate,
            stop,
            epochs,
            max_staleness,
            backups,
            skip,
        )
        return Stream(self._steps(plan, checkpoints, save_seconds, save_on))

    def gang(
        self,
        n: int,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        rendezvous: bool = False,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[RemoteValue[T]]:
        """Start `n` closures together on `n` workers, and return their handles by rank.

        They settle together. If one fails or is cancelled the others are stopped, and if one
        loses its worker all are run again. `rendezvous` is for `torch.distributed`, whose own
        ports the token does not guard.
        """
        closures, checked = self._closures, check_options(**options)
        members = drive(closures.start_gang(n, fn, args, kwargs, checked, rendezvous))
        return [RemoteValue(closures, member) for member in members]

    def partial_run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        feeds: Iterable[str] = (),
        fetches: Iterable[str],
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> PartialRun[Sync]:
        """Start a closure that takes `feeds` and gives `fetches` as it runs. It is not retried."""
        return drive(self._partial_run(fn, args, feeds, fetches, kwargs, options))

    def reports(self, handles: Iterable[RemoteValue[T]]) -> Stream[tuple[RemoteValue[T], Any]]:
        """Yield a handle and a value for each `current().report`, until all have settled."""
        return Stream(Reports(self._closures, handles))

    def diagnostics(
        self, probes: Probes | None = None, *, timeout: float = 30.0
    ) -> list[HostReport]:
        """Each host's Python, packages, devices, memory and disk, however busy its workers are.

        Each of `probes` is called on each host, in a process of its own, for at most `timeout`
        seconds. One that fails, crashes or hangs shows as "n/a" with the reason.
        """
        return drive(diagnose(self._session.waits, probes, timeout))

    def close(self) -> None:
        """Cancel what is left and stop every process. A second Ctrl-C skips the `grace`."""
        runtime = self._session.runtime
        if runtime.is_forked:
            return
        if threading.current_thread() is self._thread:
            self._session.start_closing()
            return
        try:
            drive(self._session.save_before_closing())
        finally:
            self._stop()

    def _stop(self) -> None:
        runtime = self._session.runtime
        self._session.start_closing()
        try:
            self._closed.wait()
        except KeyboardInterrupt:
            runtime.call_soon(runtime.core.abandon)
            self._closed.wait()
            raise
        self._thread.join()
        atexit.unregister(self._close_at_exit)

    def __enter__(self) -> Self:
        self._session.waits.check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None = None, *_: object) -> None:
        try:
            if kind is None:
                drive(self._session.leave())
            elif isinstance(error, Exception | SystemExit):
                drive(self._session.leave_after_error())
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._session.note_ending(error)
            del error  # Its traceback holds this frame.
            self.close()

    def _start(self) -> None:
        self._closed = threading.Event()  # `Thread.join` is unreliable after a Ctrl-C.
        self._thread = threading.Thread(target=self._run_loop, name="coordinator", daemon=True)
        self._thread.start()
        try:
            atexit.register(self._close_at_exit)
            drive(self._session.started())
        except BaseException:
            self.close()
            raise

    def _close_at_exit(self) -> None:
        runtime, core = self._session.runtime, self._session.core
        error, unsettled = runtime.read(lambda: (core.error, core.queued + core.inflight))
        was_open = not (core.is_closed or runtime.is_forked)
        self._session.note_ending(getattr(sys, "last_value", None))
        self.close()
        if was_open and (error or unsettled):
            unfinished = f"{unsettled} closure(s) unfinished"
            lost = f"an unreported {summary(error)}" if error else unfinished
            remedy = "Use the coordinator in a `with` block, or call `join` before the end."
            warnings.warn(f"the program ended with {lost}. {remedy}", RuntimeWarning, stacklevel=1)

    def _run_loop(self) -> None:
        try:
            import anyio

            anyio.run(self._session.serve, backend="trio")
        finally:
            self._closed.set()
