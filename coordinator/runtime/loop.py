"""The one task that feeds the core, and the ways into it from outside.

One lock guards the core. Only `submit` changes much from the caller's own thread, because a
hop through the loop would cost more than a whole closure. Every other change is a job for the
loop's thread, where Ctrl-C cannot land halfway through it.
"""

import logging
import queue
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from coordinator.core.closure import Closure
from coordinator.core.effects import Effects, Event
from coordinator.core.machine import Machine
from coordinator.core.settings import Settings
from coordinator.logs import log, logger
from coordinator.runtime.environments import EnvFunction, Environments
from coordinator.runtime.output import warn_if_stuck
from coordinator.runtime.peers import Peers
from workers.cancellation import CancellationManager
from workers.clock import AwakeClock
from workers.wire import segments
from workers.wire.messages import Configure, Failure

if TYPE_CHECKING:
    from coordinator.clusters.base import Cluster

T = TypeVar("T")

# A turn of the event loop costs as much as a round trip to a worker. So with a thread to itself,
# the loop waits on the links directly: briefly for the caller, and longer for a running batch.
LINGER_SECONDS, MAX_LINGER_SECONDS = 0.002, 0.1


class Runtime:
    def __init__(
        self,
        settings: Settings,
        configure: Configure,
        cluster: "Cluster",
        new_manager: Callable[[], CancellationManager],
        env: EnvFunction | None,
    ) -> None:
        self.lock = threading.RLock()
        self.cluster = cluster
        self.board = cluster._switchboard()
        self.effects = Effects(partial(logger.isEnabledFor, logging.DEBUG))
        self.machine = Machine(settings, self.effects, new_manager)
        self.peers = Peers(self.machine, self.board, configure)
        self.observers: list[Callable[[Event], object]] = [_log, warn_if_stuck]
        self.waiters: dict[Callable[[], object], Callable[[], object]] = {}  # wake: is ready
        self.thread: int | None = None
        self.has_own_thread = False
        self.crash: BaseException | None = None
        self._clock: Callable[[], float] = lambda: self.peers.now
        self._awake = AwakeClock()
        self._environments = Environments(env, self._got_env, cluster._has_virtual_time)
        self._has_ended = False

    @property
    def now(self) -> float:
        """For jobs."""
        return self.peers.now

    async def run(self, started: Callable[[], object] = lambda: None) -> None:
        """Serve until the core has finished. Cancelling this does not end it; closing does."""
        import anyio

        self.thread = threading.get_ident()
        self._clock = lambda: self._awake.read(anyio.current_time())
        started()
        with anyio.CancelScope(shield=True):
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self.cluster._serve, self)
                    await self._serve()
                    tasks.cancel_scope.cancel()
            except Exception as error:
                self.crash = error
                traceback.print_exc()  # our own bug, which must not pass for a cancel
            finally:
                self._end()
                await self.cluster._aclose()
                segments.empty_pool()

    def submit(self, closure: Closure) -> bool:
        """Queue a closure if that can be done now, and send it if a worker is waiting."""
        machine = self.machine
        with self.lock:
            try:
                if not machine.queue.put(closure, closure.options.needs_room):
                    return False
                if not (machine.fleet.idle or closure.is_stopping):
                    return True
                if machine.queue.queued == 1 and closure.placement is None and not closure.watchers:
                    machine.dispatcher.dispatch(self.now)
                    self.peers.send_all()
                    if not self.effects.events:
                        return True
            except BaseException:
                machine.withdraw(closure)
                self.board.ring()
                raise
        self.board.ring()
        return True

    def post(self, job: Callable[[], object]) -> None:
        """Have the loop run `job` under the lock, soon. Safe anywhere, finalizers included."""
        if not self._has_ended:
            self.board.post(job)

    def nudge(self) -> None:
        """Have the loop look at its waiters again, after a change made outside a job."""
        self.post(lambda: None)

    def call(self, job: Callable[[], T]) -> T:
        """Have the loop run `job` under the lock, and return its result."""
        if threading.get_ident() == self.thread:
            with self.lock:
                self.peers.now = self._clock()
                result = job()
            self._turn([], has_listened=False)
            self.board.ring()  # the loop may be asleep until a later deadline
            return result
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                answer = job(), None
            except Exception as error:
                answer = None, error  # type: ignore[assignment]
            self.effects.calls.append(partial(outcome.put, answer))

        with self.lock:
            if self._has_ended:
                return job()
            self.board.post(run)
        result, error = outcome.get()
        if error is not None:
            raise error
        return result

    def tell(self, job: Callable[[], object]) -> None:
        """As `call`, but never wait for a loop that the caller's own code might be holding up."""
        if self.has_own_thread or threading.get_ident() == self.thread:
            self.call(job)
        else:
            self.post(job)

    def disown(self) -> None:
        """In a forked child, where the loop's thread does not exist and the lock may be taken."""
        self.lock, self._has_ended = threading.RLock(), True
        self.machine.queue.is_accepting = False

    async def _serve(self) -> None:
        board, machine = self.board, self.machine
        while not machine.is_finished:
            await self.cluster._wait_for(board, self.effects.deadline + self._awake.paused)
            self._turn(board.wait(0))
            until = self.now + MAX_LINGER_SECONDS
            while self.has_own_thread and self.now < until and not machine.is_finished:
                patience = until - self.now if machine.queue.inflight else LINGER_SECONDS
                if not (jobs := board.wait(min(patience, self.effects.deadline - self.now))):
                    break
                self._turn(jobs)

    def _turn(self, jobs: list[Callable[[], object]], has_listened: bool = True) -> None:
        effects = self.effects
        with self.lock:
            self.peers.now = now = self._clock()
            for job in jobs:
                job()
            self.machine.advance(now, has_listened)
            self.peers.send_all()
            events, effects.events = effects.events, []
            calls, effects.calls = effects.calls, []
            wanted, effects.env_requests = effects.env_requests, []
            self._awake.expect(effects.deadline)
        for index, restarts in wanted:
            self._environments.ask(index, restarts)
        for event in events:
            for observe in self.observers:
                _guarded(observe, event)
        for call in calls:
            _guarded(call)
        if self.waiters:
            with self.lock:
                over = self.machine.is_finished
                ready = [wake for wake, is_ready in self.waiters.items() if over or is_ready()]
            for wake in ready:
                wake()

    def _got_env(self, index: int, env: dict[str, str] | Failure) -> None:
        self.post(partial(self.machine.fleet.got_env, index, env))

    def _end(self) -> None:
        self._environments.close()
        with self.lock:
            self._has_ended = True
            self.board.run_posted()  # whatever was accepted is carried out
            self.machine.abandon()
            self.peers.close()
        self._turn([])
        self.board.close()
        self._clock = lambda: self.peers.now


def _log(event: Event) -> None:
    log.log(event.level, event.name, **event.fields)


def _guarded(call: Callable[..., object], *args: object) -> None:
    # A user's handler or warning filter must not take the run down with it.
    try:
        call(*args)
    except Exception:
        traceback.print_exc()
