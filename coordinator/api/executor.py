"""A coordinator's workers behind the `concurrent.futures` interface.

Each call is an isolated closure. When one settles, the loop only hands its future to the
executor's *courier* thread, which unpickles the result and runs the user's callbacks.

The executor never reports the coordinator's error. Libraries submit from threads and callbacks
where it would be lost, so it is left for the user's own `join`.
"""

import concurrent.futures
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

from msgspec.structs import replace

from coordinator.api.session import Session
from coordinator.core.closure import FAILED, QUEUED, SUCCEEDED, Closure, Options
from workers.errors import ClosureCancelled, SerializationError
from workers.wire import failures
from workers.wire.messages import Failure

P = ParamSpec("P")
T = TypeVar("T")

LINGER_SECONDS = 1.0  # an idle courier then ends, so an executor that is dropped leaks no thread


class Future(concurrent.futures.Future[T]):
    """Asks the core whether the call has started, as the core tells nobody when one does."""

    def __init__(self, executor: "Executor") -> None:
        super().__init__()
        self._executor = executor
        self._closure: Closure | None = None  # dropped on delivery, and its payloads with it
        self._was_started = False  # it stays so when the closure goes back to the queue
        self._is_withdrawn = False

    def cancel(self) -> bool:
        """Cancel the call unless it has gone to a worker."""
        if not self.done():
            self._executor._withdraw([self])
        return self.cancelled()

    def running(self) -> bool:
        with self._executor._session.runtime.lock:
            has_started = self._has_started()
        return has_started and not self.done()

    def result(self, timeout: float | None = None) -> T:
        if timeout is None and not self.done():
            self._executor._check_can_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None and not self.done():
            self._executor._check_can_wait()
        return super().exception(timeout)

    def _has_started(self) -> bool:
        if (closure := self._closure) is not None and not self._is_withdrawn:
            self._was_started |= closure.state != QUEUED or closure.attempt > 0
        return self._was_started

    def _mark_cancelled(self) -> None:
        super().cancel()


class Executor(concurrent.futures.Executor):
    """Shutting it down ends its own calls only, and leaves the coordinator open."""

    def __init__(self, session: Session, options: Options) -> None:
        session.check_open()
        self._session = session
        self._options = options
        self._loop_options = replace(options, needs_room=False)  # waiting would stop the loop
        self._settled: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # for what follows; never held while taking the core's
        self._undelivered: set[Future[Any]] = set()
        self._courier: threading.Thread | None = None
        self._is_shut_down = False

    @property
    def _max_workers(self) -> int:
        """Dask reads this to decide how many calls to keep in flight."""
        with self._session.runtime.lock:
            return max(self._session.machine.fleet.size, 1)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call. While the queue is full this waits, except on the coordinator's loop."""
        session, future = self._session, Future[T](self)
        session.check_open()
        self._check_accepting()
        options = self._loop_options if self._is_on_loop() else self._options
        try:
            closure = future._closure = session.prepare(fn, args, kwargs or None, options)
        except (SerializationError, TypeError) as error:
            future.set_exception(error)
            return future
        try:
            closure.watch(partial(self._settled.put, future))
            self._expect(future)
            self._enqueue(closure)
        except BaseException:
            if closure.number < 0:
                session.discard(closure)
            raise
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            futures, courier = list(self._undelivered), self._courier
        if courier is None or self._session.is_forked:
            return
        self._settled.put(None)
        if cancel_futures:
            self._withdraw(futures)
        if wait and not all(future.done() for future in futures):
            self._check_can_wait()
        if wait and self._can_wait():
            courier.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Where waiting is refused, the refusal must not replace a cancellation or an error.
        self.shutdown(wait=kind is None or self._can_wait())

    # In

    def _expect(self, future: Future[Any]) -> None:
        with self._lock:
            self._check_accepting()
            self._undelivered.add(future)
            if self._courier is None:
                name = "coordinator-executor"
                self._courier = threading.Thread(target=self._deliver_all, name=name, daemon=True)
                self._courier.start()

    def _enqueue(self, closure: Closure) -> None:
        runtime, closures = self._session.runtime, self._session.queue

        def is_decided() -> bool:
            return closures.has_room(closure.size) or not closures.is_accepting

        while not runtime.submit(closure):
            decided = threading.Event()
            with runtime.lock:
                if not closures.is_accepting:  # as if it had come just before the cancel-all
                    closure.failure = closures.error
                    self._session.discard(closure)
                    return
                if is_decided():
                    continue
                runtime.waiters[decided.set] = is_decided
            try:
                decided.wait()
            finally:
                with runtime.lock:
                    del runtime.waiters[decided.set]

    # Stopping

    def _withdraw(self, futures: Sequence[Future[Any]]) -> None:
        """Cancel those that have not started, in one job, so that none starts meanwhile."""

        def withdraw() -> list[Future[Any]]:
            for future in futures:
                if (closure := future._closure) is not None and not future._has_started():
                    future._is_withdrawn = True
                    self._session.cancel_now([closure])
            return [future for future in futures if future._is_withdrawn]

        for future in self._session.runtime.call(withdraw):
            future._mark_cancelled()

    def _interrupt(self) -> None:
        """Cancel every call, running or not. Safe in a finalizer."""
        closures = [closure for each in self._undelivered.copy() if (closure := each._closure)]
        self._session.runtime.post(partial(self._session.cancel_now, closures))

    # Out

    def _deliver_all(self) -> None:
        while True:
            try:
                future = self._settled.get(timeout=LINGER_SECONDS)
                is_idle = False
            except queue.Empty:
                future, is_idle = None, True
            if future is not None:
                self._deliver(future)
            with self._lock:
                self._undelivered.discard(future)
                if not self._undelivered and (is_idle or self._is_shut_down):
                    self._courier = None
                    return

    def _deliver(self, future: Future[Any]) -> None:
        closure = future._closure
        assert closure is not None
        try:
            if future._is_withdrawn:
                future._mark_cancelled()
                future.set_running_or_notify_cancel()  # only now does `wait` count it as done
            elif closure.state == SUCCEEDED:
                future.set_result(self._session.value(closure))
            elif closure.state == FAILED and closure.failure is not None:
                future.set_exception(failures.rebuild(closure.failure))
            else:
                future.set_exception(_cancelled(closure.name, closure.failure))
        except BaseException as error:  # a result that does not unpickle, or a callback's exit
            if not future.done():
                future.set_exception(error)
        future._closure = None

    # Checks

    def _check_accepting(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _is_on_loop(self) -> bool:
        runtime = self._session.runtime
        return threading.get_ident() == runtime.thread and not runtime.machine.is_finished

    def _can_wait(self) -> bool:
        return not self._is_on_loop() and threading.current_thread() is not self._courier

    def _check_can_wait(self) -> None:
        if self._session.is_forked:
            self._session.check_open()
        if not self._can_wait():
            raise RuntimeError(
                "waiting here for an executor's calls would never end, as this thread delivers "
                "their results. On the coordinator's event loop, await them or wait in another "
                "thread; in a done callback, add another callback."
            )


def _cancelled(name: str, cause: Failure | None) -> ClosureCancelled:
    # Not a cancelled future: asyncio would take that for the cancellation of the awaiting task.
    if cause is None:
        return ClosureCancelled(f"the call of {name!r} was cancelled through its coordinator")
    return ClosureCancelled(
        f"the call of {name!r} was cancelled because of {failures.summary(cause)}. The "
        "coordinator's `join` raises that error, and calls are accepted again once it has."
    )
