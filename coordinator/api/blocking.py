"""`Coordinator`, for ordinary loops, threads and notebooks."""

import atexit
import threading
import warnings
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Self, TypeVar, Unpack, overload

from coordinator.api import checks, streams
from coordinator.api.base import BaseCoordinator, Keywords, ScheduleOptions
from coordinator.api.checks import DEFAULT_OPTIONS
from coordinator.api.handles import Shared
from coordinator.api.modes import Blocking
from coordinator.api.partial import PartialRun
from coordinator.api.streams import Completions, Stream
from coordinator.api.together import Reports, start_gang
from coordinator.api.values import RemoteValue, fetch_all
from coordinator.observing.diagnostics import Probes, diagnose
from workers.diagnostics.report import HostReport
from workers.modes import drive
from workers.variable import Variable
from workers.wire.failures import summary

T = TypeVar("T")


class Coordinator(BaseCoordinator):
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
        session = self._session
        checked = checks.options(**options) if options else DEFAULT_OPTIONS
        closure = session.prepare(fn, args, kwargs, checked)
        if not session.runtime.submit(closure):
            drive(session.submit(closure))
        return RemoteValue(session, closure)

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
        return drive(self._session.join(timeout))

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
        return Stream(Completions(self._session, handles))

    def cancel_all(self) -> None:
        """Cancel every closure, wait until all have stopped, and start a new generation."""
        drive(self._session.cancel_all())

    def share(self, value: T) -> Shared[T]:
        """Send `value` once to each host, however many closures take it."""
        return drive(self._share(value))

    def host(self, cls: type, *args: Any, kwargs: Keywords = None, name: str | None = None) -> Any:
        """Build `cls(*args, **kwargs)` on a server, and return a handle with its methods."""
        return drive(self._state.host(cls, args, kwargs, name))

    def variable(self, array: Any, shards: int = 1, name: str | None = None) -> Variable:
        """Host an array, split by rows into `shards` parts."""
        return drive(self._state.variable(array, shards, name))

    def epoch(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[T]:
        """Repeat a closure until its dataset has ended, then start the dataset's next epoch."""
        return drive(streams.epoch(self._session, fn, args, kwargs, checks.options(**options)))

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
        session, checked = self._session, checks.options(**options)
        members = drive(start_gang(session, n, fn, args, kwargs, checked, rendezvous))
        return [RemoteValue(session, member) for member in members]

    def partial_run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        feeds: Iterable[str] = (),
        fetches: Iterable[str],
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> PartialRun:
        """Start a closure that takes `feeds` and gives `fetches` as it runs. It is not retried."""
        return drive(self._partial_run(fn, args, feeds, fetches, kwargs, options))

    def reports(self, handles: Iterable[RemoteValue[T]]) -> Stream[tuple[RemoteValue[T], Any]]:
        """Yield a handle and a value for each `current().report`, until all have settled."""
        return Stream(Reports(self._session, handles))

    def diagnostics(
        self, probes: Probes | None = None, *, timeout: float = 30.0
    ) -> list[HostReport]:
        """Each host's Python, packages, devices, memory and disk, however busy its workers are.

        Each of `probes` is called on each host, in a process of its own, for at most `timeout`
        seconds. One that fails, crashes or hangs shows as "n/a" with the reason.
        """
        return drive(diagnose(self._session, probes, timeout))

    def close(self) -> None:
        """Cancel what is left and stop every process. A second Ctrl-C skips the `grace`."""
        session = self._session
        if session.is_forked:
            return
        atexit.unregister(self._close_at_exit)
        session.start_closing()
        if threading.current_thread() is self._thread:
            return
        try:
            self._closed.wait()
        except KeyboardInterrupt:
            session.runtime.post(session.machine.abandon)
            self._closed.wait()
            raise
        self._thread.join()

    def __enter__(self) -> Self:
        self._session.check_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                drive(self._session.leave())
        finally:
            self.close()

    def _start(self) -> None:
        self._session.runtime.has_own_thread = True
        self._closed = threading.Event()  # Thread.join is unreliable after a Ctrl-C
        self._thread = threading.Thread(target=self._run_loop, name="coordinator", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)
        try:
            drive(self._session.started())
        except BaseException:
            self.close()
            raise

    def _close_at_exit(self) -> None:
        session, queue = self._session, self._session.queue
        with session.runtime.lock:
            error, unsettled = queue.error, queue.queued + queue.inflight
        self.close()
        if (error or unsettled) and not session.is_forked:
            unfinished = f"{unsettled} closure(s) unfinished"
            lost = f"an unreported {summary(error)}" if error else unfinished
            remedy = "Use the coordinator in a `with` block, or call `join` before the end."
            warnings.warn(f"the program ended with {lost}. {remedy}", RuntimeWarning, stacklevel=1)

    def _run_loop(self) -> None:
        try:
            import anyio

            anyio.run(self._session.runtime.run, backend="trio")
            self._session.finish_closing()
        finally:
            self._closed.set()
