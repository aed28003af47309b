"""Batches: handing them out, taking in what comes back, and stopping them.

A worker has one batch at a time and answers it once, with `Ran`. Before that its supervisor
may send `Sealed`, with the values so far and how many closures have started. The two come over
different links, so either may be first, and a `Sealed` for a finished batch is ignored.
"""

import math
import random
from collections.abc import Sequence
from logging import DEBUG

from coordinator.core.closure import QUEUED, Closure
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Worker
from coordinator.core.gangs import Gang, Gangs, Member
from coordinator.core.outcomes import Outcomes
from coordinator.core.queue import ClosureQueue
from coordinator.core.settings import Settings
from coordinator.core.shards import Loan
from coordinator.core.talk import Exchange, Talk
from workers.errors import ClosureTimeout, EndOfData
from workers.wire import failures
from workers.wire.messages import (
    EVERY_POSITION,
    MAX_BATCH,
    Awaiting,
    Claim,
    Ending,
    Give,
    Meet,
    Message,
    Payload,
    Ran,
    Recall,
    Report,
    Run,
    Seat,
    Terms,
    Timing,
)

BATCH_SECONDS = 0.04  # long enough to hide a round trip, short enough not to be sealed
SMALLEST_BATCH_DIVISOR = 12  # about 3 ms of work


class Dispatcher:
    def __init__(
        self, effects: Effects, settings: Settings, queue: ClosureQueue, fleet: Fleet
    ) -> None:
        self._effects = effects
        self._settings = settings
        self._seed = settings.seed
        self._queue = queue
        self._fleet = fleet
        self.gangs = Gangs(effects, settings, queue, fleet, self._interrupt)
        self.outcomes = Outcomes(queue, self.gangs)
        self.talk = Talk(fleet)

    def resume_from(self, checkpoint: int) -> None:
        """A new run numbers its closures from 0 again, and must not repeat their `rng`."""
        self._seed = random.Random(f"{self._settings.seed} {checkpoint}").getrandbits(63)

    # Out

    def dispatch(self, now: float) -> None:
        while self._fleet.idle and self._queue.queued:
            for head in self._queue.heads():
                if self._start(head, now):
                    break
                member = head.placement
                if isinstance(member, Member) and self.gangs.reserves(member.gang, now):
                    return
            else:
                return

    def _start(self, head: Closure, now: float) -> bool:
        """Try to take `head` off the queue. There is an idle worker."""
        placement = head.placement
        if isinstance(placement, Loan):
            return self._start_reader(head, placement, now)
        if isinstance(placement, Member):
            return self._start_gang(placement.gang, now)
        # The worker that finished last is the one with a warm cache.
        worker = next(reversed(self._fleet.idle.values()))
        # Half a fair share, so that batches shrink as the queue ends and all finish together;
        # but not so little that the round trip costs more than finishing apart would.
        share = -(-self._queue.queued // (2 * len(self._fleet.workers)))
        most = min(max(share, head.function.pace.batch // SMALLEST_BATCH_DIVISOR), MAX_BATCH)
        run = self._send(worker, self._queue.get(head, worker.id, most))
        if isinstance(placement, Exchange):
            run.role = Terms(placement.feeds, placement.fetches)
            self.talk.deliver(worker, placement.fed)
        return True

    def _start_reader(self, head: Closure, loan: Loan, now: float) -> bool:
        if loan.is_hopeless:
            self._end_of_data(head, now)
            return True
        if (chosen := loan.choose(self._fleet.idle)) is None:
            return False
        closures = self._queue.get(head, chosen)
        loan.take(chosen)
        self._send(self._fleet.idle[chosen], closures).leases = loan.leases
        return True

    def _start_gang(self, gang: Gang, now: float) -> bool:
        size = len(gang.members)
        if len(self._fleet.idle) < size:
            return self.gangs.refuse(gang, now)
        workers = sorted(self._fleet.idle.values(), key=lambda worker: worker.slot.index)
        for rank, (closure, worker) in enumerate(zip(gang.members, workers, strict=False)):
            run = self._send(worker, self._queue.get(closure, worker.id))
            run.role = Seat(rank, size, gang.has_rendezvous)
        return True

    def _send(self, worker: Worker, closures: list[Closure]) -> Run:
        worker.closures = closures  # first, for `Machine.withdraw` to find
        del self._fleet.idle[worker.id]
        worker.is_busy, worker.position = True, 0
        worker.batch += 1
        run = Run(
            worker.batch,
            self._queue.generation,
            self._seed,
            {each.function.key: each.function.code for each in closures},
            [(each.number, each.attempt, each.function.key, each.arguments) for each in closures],
            watched=len(closures) > 1 or closures[0].options.timeout is not None,
        )
        self._effects.send(worker.id, run)
        if self._effects.wants_detail():
            for each in closures:
                each.worker_index = worker.slot.index
                self._effects.note("closure_sent", DEBUG, **each.describe() | worker.describe())
        return run

    # Back

    def ran(self, worker: Worker, ran: Ran, now: float) -> None:
        self._set_pace(worker, ran)
        loan = worker.closures[0].placement if worker.closures else None
        if isinstance(loan, Loan) and not loan.advance(ran.readings):
            loan.release()  # and the closure goes back, to try another shard
        else:
            self.take_values(worker, ran.values, now)
            if ran.ending != Ending.NOT_STARTED:
                self._ended(worker, ran, now)
        self.take_back(worker, 0, now)
        worker.is_busy, worker.timeout_at = False, math.inf
        if ran.is_poisoned:
            self._fleet.kill(worker, "was replaced because its CUDA context was poisoned")
        self._fleet.release(worker, now)

    def heard(self, worker: Worker, message: Message) -> None:
        """A running closure has spoken."""
        match message, worker.closures[0].placement if worker.closures else None:
            case Report() as report, _:
                self.talk.reported(worker, report)
            case Meet() as meet, Member() as member:
                self.gangs.meet(member, meet)
            case Awaiting(name), Exchange() as exchange:
                exchange.awaited = name
            case Give(name, value), Exchange() as exchange:
                exchange.given[name] = value

    def sealed(self, worker: Worker, claim: Claim, now: float) -> None:
        if not worker.is_busy or claim.batch != worker.batch:
            return
        self.take_values(worker, claim.values, now)
        self.take_back(worker, max(claim.started - worker.position, 0), now)
        timeout = worker.closures[0].options.timeout if worker.closures else None
        if timeout is not None and not claim.loading:
            worker.timeout_at = self._effects.tick_by(min(worker.timeout_at, now + timeout))

    def retime(self, worker: Worker, timing: Timing, now: float) -> None:
        if timing.batch != worker.batch or worker.timeout_at == math.inf or not worker.closures:
            return
        timeout = worker.closures[0].options.timeout if timing.is_running else None
        worker.timeout_at = math.inf if timeout is None else now + timeout

    def take_values(self, worker: Worker, values: Sequence[Payload], now: float) -> None:
        """`values` run from the start of the batch, so some may have been taken already."""
        if not (values := values[worker.position :]):
            return
        finished = worker.closures[: len(values)]
        del worker.closures[: len(values)]
        worker.position += len(values)
        if finished[0].failure is not None:  # it timed out, and then returned all the same
            self.outcomes.mark_cancelled(finished.pop(0), now)
            values = values[1:]
        self.outcomes.mark_finished(finished, values, now)
        worker.timeout_at = math.inf

    def take_back(self, worker: Worker, keep: int, now: float) -> None:
        if rest := worker.closures[keep:]:
            del worker.closures[keep:]
            self.outcomes.put_back(rest, now)
        if not (worker.is_doomed or any(map(self.must_stop, worker.closures))):
            worker.kill_at = math.inf

    def _ended(self, worker: Worker, ran: Ran, now: float) -> None:
        closure = worker.closures.pop(0)
        # With a failure, a StopIteration was not the dataset's, and an epoch must not pass over it.
        is_error = ran.ending == Ending.RAISED or closure.options.in_epoch
        if closure.failure is not None or ran.ending == Ending.INTERRUPTED:
            self.outcomes.mark_cancelled(closure, now)
        elif ran.failure is None or not is_error:
            self._end_of_data(closure, now)
        else:
            where = f"Raised by {closure}, attempt {closure.attempt}, on {worker}."
            ran.failure.origin = f"{ran.failure.origin} {where}".lstrip()
            self.outcomes.mark_failed(closure, ran.failure, now)

    def _end_of_data(self, closure: Closure, now: float) -> None:
        if closure.options.in_epoch:
            self._queue.mark_finished([closure], [None])
            return
        error = EndOfData(f"{closure} ran out of data. `next_epoch()` starts a dataset again.")
        self.outcomes.mark_failed(closure, failures.capture(error), now, gently=True)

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
        if isinstance(closure.placement, Member):
            self.gangs.cancel(closure.placement.gang, now)
        elif closure.number < 0:
            closure.is_stopping = True
        elif closure.state == QUEUED:
            self._queue.mark_cancelled(closure)
        elif not (closure.is_settled or self.must_stop(closure)):
            closure.is_stopping = True
            self._interrupt(closure, now)

    def stop_all(self, now: float) -> None:
        for worker in self._fleet.workers.values():
            if worker.closures:
                self._recall(worker, EVERY_POSITION, now)

    def tick(self, now: float) -> None:
        for worker in self._fleet.workers.values():
            if self._effects.is_due(worker.timeout_at, now):
                self._time_out(worker, now)

    def _time_out(self, worker: Worker, now: float) -> None:
        worker.timeout_at = math.inf
        if not worker.closures or self.must_stop(closure := worker.closures[0]):
            return
        limit = closure.options.timeout
        error = ClosureTimeout(f"{closure} ran for more than {limit:g} s on {worker}")
        closure.failure = failures.capture(error)
        self.cancel(closure, now)
        if not closure.options.isolate:
            self._queue.cancel_all(closure.failure)

    def _interrupt(self, closure: Closure, now: float) -> None:
        worker = self._fleet.workers.get(closure.worker)
        if worker is not None and closure in worker.closures:
            self._recall(worker, worker.position + worker.closures.index(closure), now)

    def _recall(self, worker: Worker, position: int, now: float) -> None:
        self._effects.send(worker.host.id, Recall(worker.id, worker.batch, position))
        if not worker.is_doomed:
            worker.kill_at = self._effects.tick_by(min(worker.kill_at, now + self._settings.grace))

    def must_stop(self, closure: Closure) -> bool:
        is_called_off = (
            isinstance(closure.placement, Member) and closure.placement.gang.is_called_off
        )
        return closure.is_stopping or is_called_off or self._queue.is_draining(closure)
