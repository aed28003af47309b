"""Batches: handing them out, taking in what comes back, and stopping them.

A worker has one batch at a time and answers it once, with `Ran`. Before that its supervisor
may send `Sealed`, with the values so far and how many closures have started. The two come over
different links, so either may be first, and a `Sealed` for a finished batch is ignored.
"""

import math
from logging import DEBUG, WARNING

from coordinator.core.closure import QUEUED, Closure
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Worker
from coordinator.core.queue import ClosureQueue
from coordinator.core.settings import Settings
from coordinator.core.shards import Loan
from workers.errors import ClosureTimeout, EndOfData
from workers.wire import failures
from workers.wire.messages import (
    EVERY_POSITION,
    MAX_BATCH,
    Claim,
    Ending,
    Payload,
    Ran,
    Recall,
    Run,
)

BATCH_SECONDS = 0.008  # long enough to hide a round trip, short enough not to be sealed


class Dispatcher:
    def __init__(
        self, effects: Effects, settings: Settings, queue: ClosureQueue, fleet: Fleet
    ) -> None:
        self._effects = effects
        self._grace = settings.grace
        self._queue = queue
        self._fleet = fleet

    # Out

    def dispatch(self) -> None:
        while self._fleet.idle and self._queue.queued:
            if not any(map(self.start, self._queue.heads())):
                return

    def start(self, head: Closure) -> bool:
        """Try to take `head` off the queue. There must be an idle worker."""
        queue, idle, placement = self._queue, self._fleet.idle, head.placement
        if placement is None:
            # The worker that finished last is the one with a warm cache.
            worker = idle[next(reversed(idle))]
            share = -(-queue.queued // len(self._fleet.workers))
            self._send(worker, queue.get(head, worker.id, min(share, MAX_BATCH)))
            return True
        assert isinstance(placement, Loan)
        if placement.is_hopeless:
            self._end_of_data(head)
            return True
        if (chosen := placement.choose(idle)) is None:
            return False
        closures = queue.get(head, chosen)
        placement.take(chosen)
        self._send(idle[chosen], closures).leases = placement.leases
        return True

    def _send(self, worker: Worker, closures: list[Closure]) -> Run:
        worker.closures = closures  # first, for `Machine.withdraw` to find
        del self._fleet.idle[worker.id]
        worker.is_busy, worker.position = True, 0
        worker.batch += 1
        run = Run(
            worker.batch,
            self._queue.generation,
            {each.function.key: each.function.code for each in closures},
            [(each.number, each.attempt, each.function.key, each.arguments) for each in closures],
            watched=len(closures) > 1 or closures[0].options.timeout is not None,
        )
        self._effects.send(worker.id, run)
        if self._effects.wants_detail():
            for each in closures:
                self._effects.note("closure_sent", DEBUG, **each.describe(), **worker.describe())
        return run

    # Back

    def ran(self, worker: Worker, ran: Ran, now: float) -> None:
        self._set_pace(worker, ran)
        loan = worker.closures[0].placement if worker.closures else None
        if isinstance(loan, Loan) and not loan.advance(ran.readings):
            loan.release()  # and the closure goes back, to try another shard
        else:
            self.take_values(worker, ran.values)
            if ran.ending != Ending.NOT_STARTED:
                self._ended(worker, ran)
        self.take_back(worker, keep=0)
        worker.is_busy, worker.timeout_at = False, math.inf
        self._fleet.release(worker, now)

    def sealed(self, worker: Worker, claim: Claim, now: float) -> None:
        if not worker.is_busy or claim.batch != worker.batch:
            return
        self.take_values(worker, claim.values)
        self.take_back(worker, keep=max(claim.started - worker.position, 0))
        timeout = worker.closures[0].options.timeout if worker.closures else None
        if timeout is not None and not claim.loading:
            worker.timeout_at = self._effects.tick_by(min(worker.timeout_at, now + timeout))

    def take_values(self, worker: Worker, values: list[Payload] | list[bytes]) -> None:
        """`values` run from the start of the batch, so some may have been taken already."""
        if not (values := values[worker.position :]):
            return
        finished = worker.closures[: len(values)]
        del worker.closures[: len(values)]
        worker.position += len(values)
        if finished[0].failure is not None:  # it timed out, and then returned all the same
            self._queue.mark_cancelled(finished.pop(0))
            values = values[1:]
        self._queue.mark_finished(finished, values)
        worker.timeout_at = math.inf

    def take_back(self, worker: Worker, keep: int) -> None:
        if len(worker.closures) > keep:
            self._queue.put_back(worker.closures[keep:])
            del worker.closures[keep:]
        if worker.kill_at != math.inf and not any(map(self._must_stop, worker.closures)):
            worker.kill_at = math.inf

    def _ended(self, worker: Worker, ran: Ran) -> None:
        closure = worker.closures.pop(0)
        if closure.failure is not None or ran.ending == Ending.INTERRUPTED:
            self._queue.mark_cancelled(closure)
        elif ran.failure is None:
            self._end_of_data(closure)
        else:
            where = f"Raised by {closure}, attempt {closure.attempt}, on {worker}."
            ran.failure.origin = f"{ran.failure.origin} {where}".lstrip()
            self._queue.mark_failed(closure, ran.failure)

    def _end_of_data(self, closure: Closure) -> None:
        if closure.options.in_epoch:
            self._queue.mark_finished([closure], [None])
            return
        error = EndOfData(f"{closure} ran out of data. `next_epoch()` starts a dataset again.")
        self._queue.mark_failed(closure, failures.capture(error), gently=True)

    def _set_pace(self, worker: Worker, ran: Ran) -> None:
        """Batches at most double, and shrink at once when calls turn out slow or large."""
        done = max(len(ran.values), 1)
        fits = int(BATCH_SECONDS * done / max(ran.seconds, 1e-9))
        was_cut_short = worker.position + len(worker.closures) > len(ran.values)
        for pace in {closure.function.pace for closure in worker.closures}:
            wanted = done if was_cut_short else max(pace.batch, 2 * done)
            pace.batch = max(1, min(wanted, fits, MAX_BATCH))

    # Stopping

    def cancel(self, closure: Closure, now: float) -> None:
        if closure.number < 0:
            closure.is_stopping = True
        elif closure.state == QUEUED:
            self._queue.mark_cancelled(closure)
        elif not (closure.is_settled or self._must_stop(closure)):
            closure.is_stopping = True
            if (worker := self._fleet.workers.get(closure.worker)) is not None:
                self._recall(worker, worker.position + worker.closures.index(closure), now)

    def stop_all(self, now: float) -> None:
        for worker in self._fleet.workers.values():
            if worker.closures:
                self._recall(worker, EVERY_POSITION, now)

    def tick(self, now: float) -> None:
        for worker in self._fleet.workers.values():
            if self._effects.is_due(worker.timeout_at, now):
                self._time_out(worker, now)
            if self._effects.is_due(worker.kill_at, now):
                self._effects.note("worker_killed", WARNING, **worker.describe())
                self._fleet.kill(worker)

    def _time_out(self, worker: Worker, now: float) -> None:
        worker.timeout_at = math.inf
        if not worker.closures or self._must_stop(closure := worker.closures[0]):
            return
        limit = closure.options.timeout
        error = ClosureTimeout(f"{closure} ran for more than {limit:g} s on {worker}")
        closure.failure = failures.capture(error)
        self.cancel(closure, now)
        if not closure.options.isolate:
            self._queue.cancel_all(closure.failure)

    def _recall(self, worker: Worker, position: int, now: float) -> None:
        self._effects.send(worker.host.id, Recall(worker.id, worker.batch, position))
        if not worker.is_doomed:
            worker.kill_at = self._effects.tick_by(min(worker.kill_at, now + self._grace))

    def _must_stop(self, closure: Closure) -> bool:
        return closure.is_stopping or self._queue.is_draining(closure)
