"""Scheduling and waiting, written once for both APIs."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from coordinator.api import checks
from coordinator.api.generations import GenerationManager
from coordinator.api.modes import Mode
from coordinator.api.packing import Packer
from coordinator.clusters.base import Cluster
from coordinator.core.closure import FAILED, SUCCEEDED, Closure, Options, Placement
from coordinator.core.settings import Settings
from coordinator.core.shards import Loan, Shards
from coordinator.core.statistics import Statistics, snapshot
from coordinator.core.talk import Exchange
from coordinator.runtime.environments import EnvFunction
from coordinator.runtime.loop import Runtime
from workers.cancellation import (
    CancelableFunction,
    CancellationManager,
    ambient,
    raise_if_cancelled,
)
from workers.errors import ClosureCancelled, CoordinatorClosed, SerializationError
from workers.wire import failures
from workers.wire.messages import Configure
from workers.wire.serialization import unpack

T = TypeVar("T")


class Session:
    def __init__(
        self,
        mode: Mode,
        settings: Settings,
        configure: Configure,
        cluster: Cluster,
        env: EnvFunction | None,
    ) -> None:
        self.mode = mode
        self.runtime = Runtime(settings, configure, cluster, partial(GenerationManager, self), env)
        self.machine = self.runtime.machine
        self.queue = self.machine.queue
        self.packer = Packer()
        self.datasets: dict[int, Shards] = {}
        self.open_runs: dict[Closure, Exchange] = {}  # partial runs; changed under the lock
        self.on_close: list[Callable[[], object]] = []
        self.is_forked = False
        sessions.add(self)

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "a coordinator stays in its own process, as do its checkpoints and executors. The "
            "closure refers to one, perhaps through a global or `self`; pass it only what it needs."
        )

    # Waiting

    async def until(
        self,
        is_ready: Callable[[], object],
        timeout: float | None = None,
        on: Closure | None = None,
    ) -> bool:
        """Wait until `is_ready()`, which runs under the lock. False on time-out.

        It is tried again after every change to the core, or with `on` when that closure settles.
        """
        runtime, mode = self.runtime, self.mode
        deadline = math.inf if timeout is None else mode.now() + checks.seconds("timeout", timeout)
        while True:
            raise_if_cancelled()
            ring, wait = mode.alarm()
            tokens = []
            try:
                with runtime.lock:
                    if is_ready():
                        return True
                    self._check_can_wait()
                    if on is None:
                        runtime.waiters[ring] = is_ready
                    else:
                        on.watch(ring)
                left = math.inf if timeout is None else deadline - mode.now()
                if left <= 0:
                    return False
                for manager in ambient.get():
                    tokens.append((manager, manager.register(partial(runtime.post, ring))))
                    raise_if_cancelled()
                await wait(left)
            finally:
                if on is None or on.watchers:
                    with runtime.lock:
                        runtime.waiters.pop(ring, None)
                        if on is not None:
                            on.unwatch(ring)
                for manager, token in tokens:
                    manager.deregister(token, wait=False)

    async def until_or_error(
        self, is_ready: Callable[[], object], timeout: float | None = None
    ) -> bool:
        """As `until`, for calls that wait on the queue: these report its error."""
        self.check_open()
        queue, since = self.queue, self.queue.reports

        def is_over() -> object:
            is_calm = not queue.is_recovering
            return queue.reports != since or (is_calm and (queue.error or is_ready()))

        in_time = await self.until(is_over, timeout)
        self._report(since)
        self.check_open()
        return in_time

    async def recovered(self) -> None:
        """Wait for the current drain, if there is one, and not for a later one."""
        queue, old = self.queue, self.queue.cancellation_manager
        await self.until(lambda: not queue.is_recovering or queue.cancellation_manager is not old)

    async def offload(self, work: Callable[[], T]) -> T:
        """Do what blocks without holding up the caller's event loop."""
        return work() if self.runtime.cluster._has_virtual_time else await self.mode.offload(work)

    def check_open(self) -> None:
        if self.is_forked:
            raise CoordinatorClosed(
                "this coordinator belongs to the process that this one was forked from; "
                "use it there, or open a new one here"
            )
        if self.queue.is_closed:
            problem = (
                "the coordinator is closed; make this call inside its block, or open a new one"
            )
            raise CoordinatorClosed(problem) from self.runtime.crash

    def call(self, job: Callable[[], Any]) -> Any:
        self.check_open()
        return self.runtime.call(job)

    # The queue

    def prepare(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, options: Options
    ) -> Closure:
        if type(fn) is CancelableFunction:
            closure = self.prepare(fn._fn, args, kwargs, options)
            for manager in fn._managers:
                self.tie(closure, manager)
            return closure
        closure = self.packer.closure(fn, args, kwargs, options)
        if closure.handles and self.datasets:
            ids = sorted({handle._id for handle in closure.handles} & self.datasets.keys())
            datasets = tuple(self.datasets[id] for id in ids)
            if len(counts := {len(dataset.all) for dataset in datasets}) > 1:
                raise ValueError(
                    "a closure reads the same shard of each of its datasets, so give them the "
                    f"same number of `shards`; these have {sorted(counts)}"
                )
            closure.placement = Loan(datasets) if datasets else None
        return closure

    def prepare_placed(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Any,
        options: Options,
        placement: Placement,
    ) -> Closure:
        closure = self.prepare(fn, args, kwargs, options)
        if closure.placement is not None:
            self.discard(closure)
            raise ValueError(
                "a gang or a partial run cannot take a dataset; give it its data with `share` or "
                "`per_worker`, or as a feed"
            )
        closure.placement = placement
        return closure

    def tie(self, closure: Closure, manager: CancellationManager) -> None:
        """Have `manager` cancel the closure, for as long as that is unsettled."""
        token = manager.register(partial(self.runtime.post, partial(self.cancel_now, [closure])))
        if token is None:
            closure.is_stopping = True
        else:
            closure.watch(partial(manager.deregister, token, wait=False))

    async def submit(self, closure: Closure) -> None:
        """Queue the closure, or else discard it."""
        try:
            await self.enqueue(closure)
        except BaseException:
            self.discard(closure)
            raise

    async def enqueue(self, closure: Closure) -> None:
        while not self.runtime.submit(closure):
            await self.until_or_error(lambda: self.queue.has_room(closure.size))

    def discard(self, closure: Closure) -> None:
        """Let go of a closure that was prepared and will not be queued."""
        watchers, closure.watchers, closure.handles = closure.watchers, None, None
        for watcher in watchers or ():
            watcher()

    async def join(self, timeout: float | None = None, *, hold_later: bool = False) -> bool:
        """With `hold_later`, what the join does not cover waits until the caller releases it."""
        self.check_open()
        with self.runtime.lock:
            barrier = self.queue.barrier()
            if hold_later:
                self.queue.held_from = barrier.number

        def is_over() -> bool:
            # An open partial run waits for its caller, who may be the one that is joining.
            open_runs = (run for run in self.open_runs if run.number < barrier.number)
            return barrier.remaining == sum(not run.is_settled for run in open_runs)

        try:
            return await self.until_or_error(is_over, timeout)
        finally:
            with self.runtime.lock:
                self.queue.barriers.remove(barrier)

    async def leave(self) -> None:
        """The end of the block: wait for everything, and raise an unreported error."""
        if not (self.queue.is_closed or self.is_forked):
            for closure in list(self.open_runs):
                self.runtime.tell(partial(self.finish_run, closure))
            await self.join()

    def finish_run(self, closure: Closure) -> None:
        """A job for the runtime: the caller of a partial run has no more to feed it."""
        if (exchange := self.open_runs.pop(closure, None)) is not None:
            unfed = [name for name in exchange.feeds if name not in exchange.fed]
            self.machine.dispatcher.talk.feed(closure, dict.fromkeys(unfed))

    def done(self) -> bool:
        self.check_open()
        with self.runtime.lock:
            queue = self.queue
            is_done = not (queue.queued or queue.inflight or queue.is_recovering or queue.error)
        self._report(queue.reports)
        return is_done

    def statistics(self) -> Statistics:
        with self.runtime.lock:
            return snapshot(self.machine)

    async def cancel_all(self) -> None:
        self.call(self.queue.cancel_all)
        await self.recovered()

    def cancel(self, closures: Sequence[Closure]) -> None:
        if self.is_forked:
            self.check_open()
        if not all(closure.is_settled for closure in closures):
            self.runtime.tell(partial(self.cancel_now, closures))

    def cancel_now(self, closures: Sequence[Closure]) -> None:
        """A job for the runtime."""
        for closure in closures:
            self.machine.dispatcher.cancel(closure, self.runtime.now)

    def resize(self, workers: int) -> None:
        workers = checks.size("workers", workers)
        self.check_open()
        self.runtime.cluster._resize(workers)
        self.runtime.tell(lambda: self.machine.resize(workers, self.runtime.now))

    # Results

    async def succeeded(
        self, closure: Closure, timeout: float | None = None, *, blame_root: bool = False
    ) -> None:
        """Wait for a closure, and raise unless it has a value.

        With `blame_root`, one that was cancelled by an error raises that error.
        """
        began = 0.0 if timeout is None else self.mode.now()
        in_time = await self.until(lambda: closure.state >= SUCCEEDED, timeout, on=closure)
        if closure.state == SUCCEEDED:
            return
        failure = closure.failure
        if in_time and failure is not None and (closure.state == FAILED or blame_root):
            # Its error is the queue's too, and may be raised only when all else has stopped.
            queue = self.queue
            left = None if timeout is None else max(timeout - (self.mode.now() - began), 0)
            if await self.until(lambda: not (queue.error is failure and queue.is_recovering), left):
                with self.runtime.lock:
                    if queue.error is failure:
                        queue.report(queue.reports)
                self.runtime.nudge()  # others may be waiting for that report
                raise failures.rebuild(failure)
        elif in_time:
            cause = "" if failure is None else f" because of {failures.summary(failure)}"
            raise ClosureCancelled(f"{closure} was cancelled{cause}. To run it, schedule it again.")
        raise TimeoutError(
            f"{closure} did not finish within {timeout:g} s; it has not been cancelled"
        )

    def value(self, closure: Closure) -> Any:
        assert closure.value is not None
        try:
            return unpack(closure.value)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise SerializationError(
                f"the result of {closure} does not unpickle: {problem}"
            ) from error

    # Start and end

    async def started(self) -> None:
        if self.runtime.cluster._starts_at_once:
            fleet, queue = self.machine.fleet, self.queue
            await self.until(lambda: queue.error or (fleet.hosts and fleet.is_launched))
            if not fleet.workers:
                await self.until_or_error(lambda: True)

    def start_closing(self) -> None:
        self.runtime.post(lambda: self.machine.close(self.runtime.now))

    def finish_closing(self) -> None:
        while self.on_close:
            self.on_close.pop()()

    def _report(self, since: int) -> None:
        with self.runtime.lock:
            failure = self.queue.report(since)
        if failure is not None:
            self.runtime.nudge()  # others may be waiting for this report
            raise failures.rebuild(failure)

    def _check_can_wait(self) -> None:
        if self.is_forked or self.machine.is_finished:
            self.check_open()
        if self.runtime.has_own_thread and threading.get_ident() == self.runtime.thread:
            raise RuntimeError("a callback must not wait: it runs on the coordinator's own thread")


def _disown_sessions() -> None:
    for session in sessions:
        session.is_forked = True
        session.runtime.disown()


sessions: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_sessions)
