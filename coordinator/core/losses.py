"""What becomes of a lost worker's closures: who is charged, and who is run again.

Nothing is retried or settled until the servers have confirmed that the worker is banned,
since a write of its may still be on the way.
"""

from collections import deque
from dataclasses import dataclass
from logging import WARNING

from coordinator.core.closure import Closure
from coordinator.core.dispatch import Dispatcher
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Worker
from coordinator.core.queue import ClosureQueue
from coordinator.core.servers import Servers
from coordinator.core.talk import Exchange
from workers.errors import WorkerCrashed
from workers.wire import failures
from workers.wire.messages import Exited

MAX_EXCUSED = 100  # losses that use up no retry, or a closure could evict workers for ever


@dataclass
class _Loss:
    fence: int
    worker: Worker
    cause: str
    had_started: bool
    is_charged: bool


class Losses:
    def __init__(
        self,
        effects: Effects,
        queue: ClosureQueue,
        fleet: Fleet,
        servers: Servers,
        dispatcher: Dispatcher,
    ) -> None:
        self.unconfirmed: deque[_Loss] = deque()
        self._effects = effects
        self._queue = queue
        self._fleet = fleet
        self._servers = servers
        self._dispatcher = dispatcher

    def exited(self, worker: Worker, exited: Exited, now: float) -> None:
        claim = exited.claim
        had_started = False
        if worker.closures and claim.batch == worker.batch:
            self._dispatcher.take_values(worker, claim.values, now)
            had_started = claim.started > worker.position
        self._dispatcher.take_back(worker, 1, now)
        cause = exited.cause + (f". Its last words:\n{exited.last_words}" * bool(exited.last_words))
        is_charged = had_started and not exited.evicted
        self._lose(_Loss(0, worker, cause, had_started, is_charged), exited.evicted, now)

    def out_of_reach(self, worker: Worker, cause: str, now: float) -> None:
        """With no claim to go by, a closure is charged only if it was alone in its batch."""
        for closure in worker.closures:
            closure.function.pace.batch = 1
        is_charged = len(worker.closures) == 1 and not worker.host.is_leaving
        self._lose(_Loss(0, worker, cause, True, is_charged), worker.host.is_leaving, now)

    def resolve(self, now: float) -> None:
        while self.unconfirmed and self._servers.have_confirmed(self.unconfirmed[0].fence):
            loss = self.unconfirmed.popleft()
            for closure in reversed(loss.worker.closures):
                self._judge(closure, loss, now)

    def _lose(self, loss: _Loss, evicted: bool, now: float) -> None:
        self._fleet.remove(loss.worker, loss.cause, evicted, now)
        is_awaited = bool(loss.worker.closures)
        loss.fence = self._servers.fence(now, ban=loss.worker.id, is_awaited=is_awaited)
        if is_awaited:
            self.unconfirmed.append(loss)

    def _judge(self, closure: Closure, loss: _Loss, now: float) -> None:
        outcomes = self._dispatcher.outcomes
        # A gang member that was called off may have died by itself, and then the gang is retried.
        was_put_down = loss.worker.was_killed and self._dispatcher.must_stop(closure)
        if closure.is_stopping or self._queue.is_draining(closure) or was_put_down:
            outcomes.mark_cancelled(closure, now)
            return
        closure.crashes += loss.is_charged
        closure.excused += not loss.is_charged
        is_unrepeatable = loss.had_started and isinstance(closure.placement, Exchange)
        is_spent = closure.crashes > closure.options.retries or closure.excused > MAX_EXCUSED
        if is_unrepeatable or is_spent:
            error = WorkerCrashed(
                f"{closure} lost its worker on {closure.crashes + closure.excused} attempt(s), "
                f"with retries={closure.options.retries}. The last, {loss.worker}, {loss.cause}"
            )
            outcomes.mark_failed(closure, failures.capture(error), now, is_final=True)
            return
        if loss.had_started:
            closure.attempt += 1
            self._queue.retried += 1
            self._effects.note(
                "closure_retried", WARNING, **closure.describe() | loss.worker.describe()
            )
        outcomes.put_back([closure], now, was_lost=True)
