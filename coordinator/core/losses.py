"""What becomes of a lost worker's closures: which is charged for the loss, and which run again.

Nothing is retried or settled until the servers have confirmed that the worker is banned, since
one of its writes may still be on its way to them. A micro-batch has no such writes.
"""

from collections import deque
from dataclasses import dataclass
from logging import WARNING

from coordinator.core.closure import Closure
from coordinator.core.dispatch import Dispatcher
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.requests import Servers
from coordinator.core.staffing import Staffing
from workers.common.errors import WorkerCrashed
from workers.wire.protocol.supervisor import Exited
from workers.wire.serialization import failures

# Some losses use up no retry. They are limited too, or a closure could evict workers for ever.
MAX_EXCUSED = 100
# Preemptions come in waves. So a micro-batch is blamed only once it has lost more hosts than this.
FREE_HOSTS = 5


@dataclass
class _Loss:
    worker: Worker
    cause: str
    had_started: bool  # Whether its first closure may have begun.
    is_charged: bool  # Whether the loss counts against that closure's `retries`.
    fence: int = 0


class Losses:
    """Owns the attempts of lost workers, until the servers have confirmed the ban."""

    def __init__(
        self, scheduler: Scheduler, staffing: Staffing, servers: Servers, dispatcher: Dispatcher
    ) -> None:
        self._effects, self._queue = scheduler.effects, scheduler.queue
        self._batches = scheduler.batches
        self._staffing = staffing
        self._servers = servers
        self._dispatcher = dispatcher
        self._unconfirmed: deque[_Loss] = deque()

    def attempts(self) -> list[Closure]:
        return [closure for loss in self._unconfirmed for closure in loss.worker.closures]

    def clear(self) -> None:
        self._unconfirmed.clear()

    def exited(self, worker: Worker, exited: Exited) -> None:
        claim, had_started = exited.claim, False
        if worker.closures and claim.batch == worker.batch:
            self._dispatcher.take_values(worker, claim.values)
            had_started = claim.started > worker.finished
        self._dispatcher.take_back(worker, keep=1)
        tail = f". Its last words:\n{exited.stderr_tail}" if exited.stderr_tail else ""
        for closure in worker.closures if exited.is_write_fault else ():
            closure.placement.note_write_fault()
        is_excused = exited.evicted or worker.is_excused
        is_charged = had_started and not (is_excused or exited.is_write_fault)
        self._lose(_Loss(worker, exited.cause + tail, had_started, is_charged), is_excused)

    def out_of_reach(self, worker: Worker, cause: str) -> None:
        """Nothing says which closure was running. One is charged only if it was alone."""
        for closure in worker.closures:
            closure.function.batch_size.count = 1
            closure.hosts_lost += 1
        is_charged = len(worker.closures) == 1 and not worker.host.is_leaving
        if is_charged and worker.closures[0].placement.only_contributes:
            is_charged = worker.closures[0].hosts_lost > FREE_HOSTS
        self._lose(_Loss(worker, cause, True, is_charged), worker.host.is_leaving)

    def resolve(self) -> None:
        while self._unconfirmed and self._servers.have_confirmed(self._unconfirmed[0].fence):
            loss = self._unconfirmed.popleft()
            for closure in reversed(loss.worker.closures):
                self._judge(closure, loss)

    def _lose(self, loss: _Loss, evicted: bool) -> None:
        self._staffing.remove(loss.worker, loss.cause, evicted)
        is_awaited = not all(each.placement.only_contributes for each in loss.worker.closures)
        loss.fence = self._servers.fence(ban=loss.worker.id, is_awaited=is_awaited)
        if is_awaited:
            self._unconfirmed.append(loss)
        else:
            for closure in loss.worker.closures:
                self._judge(closure, loss)

    def _judge(self, closure: Closure, loss: _Loss) -> None:
        placement = closure.placement
        # An attempt that its gang had called off may have died by itself. The gang is then retried.
        was_put_down = loss.worker.outstayed_grace and self._batches.must_stop(closure)
        if closure.is_stopping or self._queue.is_draining(closure) or was_put_down:
            placement.stopped(closure)
            return
        closure.crashes += loss.is_charged
        closure.excused += not loss.is_charged
        is_spent = closure.crashes > closure.options.retries or closure.excused > MAX_EXCUSED
        if is_spent or (loss.had_started and not placement.is_repeatable):
            error = WorkerCrashed(
                f"{closure} lost its worker on {closure.crashes + closure.excused} attempt(s), "
                f"with retries={closure.options.retries}. The last, {loss.worker}, {loss.cause}"
            )
            placement.failed(closure, failures.capture(error), is_final=True)
            return
        if loss.had_started:
            closure.attempt += 1
            self._queue.totals.retried += 1
            fields = closure.describe() | loss.worker.describe()
            self._effects.log("closure_retried", WARNING, **fields)
        placement.put_back([closure], was_lost=True)
