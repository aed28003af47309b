"""Gangs: closures that start together, meet in collectives, and settle or are retried together.

A member's outcome is held back from the queue until all the members have ended.
"""

import itertools
import math
from collections.abc import Sequence

from coordinator.core.closure import QUEUED, Closure, Dispatch
from coordinator.core.placements.any_worker import AnyWorker, end_of_data
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.staffing import Staffing
from coordinator.core.timers import Timer
from workers.common.errors import CoordinatorError
from workers.wire.protocol.base import Failure, Message, Payload
from workers.wire.protocol.worker import EVERY_RANK, CollectiveCall, Membership
from workers.wire.serialization import failures

FIRST_PATIENCE = 0.5  # For this long a gang keeps idle workers to itself. It doubles each time.

Outcome = Payload | Failure | None  # None means that the member was stopped, or never began.


class Gang:
    """Owns the members' outcomes and their current collective."""

    def __init__(
        self,
        scheduler: Scheduler,
        staffing: Staffing,
        members: Sequence[Closure],
        has_rendezvous: bool,
        start_timeout: float,
        held_back: dict[Closure, None],
    ) -> None:
        self.size = len(members)
        self.is_called_off = False  # Whether the current attempt has been told to stop.
        self._scheduler = scheduler
        self._queue, self._fleet = scheduler.queue, scheduler.fleet
        self._staffing = staffing
        self._members = members
        self._has_rendezvous = has_rendezvous
        self._start_timeout = start_timeout
        self._held_back = held_back  # The members of any gang that have ended before the rest.
        self._is_cancelled = self._needs_retry = self._is_hopeless = False
        self._outcomes: dict[int, Outcome] = {}  # The keys are ranks, here and in `_calls`.
        self._calls: dict[int, CollectiveCall] = {}

        self._patience = FIRST_PATIENCE
        self._reservation: Timer | None = None
        self._long_batches: list[tuple[Worker, int]] = []  # These outlasted its last reservation.
        self._short_since = math.inf

        for rank, closure in enumerate(members):
            closure.placement = Member(scheduler, self, rank)

    # Starting

    def start(self) -> Dispatch:
        if len(self._fleet.idle) < self.size:
            if self._fail_if_too_large():
                return Dispatch.TAKEN
            return Dispatch.RESERVES if self._reserves() else Dispatch.WAITS
        idle = itertools.islice(self._fleet.idle.values(), self.size)
        for rank, worker in enumerate(sorted(idle, key=lambda worker: worker.seat.index)):
            message = self._scheduler.batches.send(worker, self._members[rank])
            message.role = Membership(rank, self.size, self._has_rendezvous)
        return Dispatch.TAKEN

    def _fail_if_too_large(self) -> bool:
        now, target = self._scheduler.timers.now, self._staffing.target
        workers = self._fleet.usable
        self._short_since = min(self._short_since, now) if self.size > workers else math.inf
        may_fit = target is None or self.size <= target
        if may_fit and now < self._short_since + self._start_timeout:
            return False
        problem = (
            f"a gang of {self.size} cannot start on {workers if may_fit else target} worker(s)"
        )
        failure = failures.capture(CoordinatorError(f"{problem}; add workers, or make it smaller"))
        first, *others = self._members
        for other in others:
            self._queue.mark_cancelled(other, failure)
        self._queue.mark_failed(first, failure)
        return True

    def _reserves(self) -> bool:
        """Whether younger work must leave the idle workers to this gang, which cannot start yet.

        The gang keeps them for a while. If that is not enough, others may use them until enough of
        the long batches that it was waiting for have ended. Then it keeps them for twice as long.
        """
        workers = self._fleet.workers
        self._long_batches = [
            (worker, batch)
            for worker, batch in self._long_batches
            if worker.is_busy and worker.batch == batch and worker.id in workers
        ]
        if self._fleet.usable - len(self._long_batches) < self.size:
            return False
        if self._reservation is None:
            # The timer has nothing to do but wake the core, which then asks again.
            self._reservation = self._scheduler.timers.after(self._patience, lambda: None)
            self._patience, self._long_batches = 2 * self._patience, []
        if self._reservation.is_running:
            return True
        self._reservation = None
        self._long_batches = [(each, each.batch) for each in workers.values() if each.is_busy]
        return False

    # Collectives

    def arrive(self, rank: int, call: CollectiveCall) -> None:
        self._calls[rank] = call
        self._complete_collective()

    def _complete_collective(self) -> None:
        if self.is_called_off or not self._calls:
            return
        if len(self._calls) < self.size and not self._outcomes:
            return
        calls, self._calls = dict(sorted(self._calls.items())), {}
        problem = self._mismatch({rank: each.call for rank, each in calls.items()})
        deliver = self._scheduler.batches.deliver
        for offer in () if problem else calls.values():
            if offer.value is not None:
                for rank in calls if offer.audience == EVERY_RANK else [offer.audience]:
                    deliver(self._members[rank], None, offer.value)
        for rank in calls:
            deliver(self._members[rank], None, None, problem)

    def _mismatch(self, calls: dict[int, str]) -> str | None:
        if self._outcomes:
            return f"member {min(self._outcomes)} returned without calling {min(calls.values())}"
        if other := next((rank for rank in calls if calls[rank] != calls[0]), None):
            return f"member 0 called {calls[0]}, but member {other} called {calls[other]}"
        return None

    # Ending

    def ended(self, rank: int, outcome: Outcome) -> None:
        self._outcomes[rank] = outcome
        self._held_back[self._members[rank]] = None
        if len(self._outcomes) == self.size:
            self._conclude()
        elif outcome is None or isinstance(outcome, Failure):
            self._call_off()
        else:
            self._complete_collective()

    def failed(self, rank: int, failure: Failure, is_final: bool) -> None:
        # Members that talk to each other may raise only because a peer died, before we hear of it.
        is_final = is_final or not (self._has_rendezvous or self.is_called_off)
        self._is_hopeless |= is_final
        if is_final and self._queue.would_fail_all(self._members[rank]):
            self._queue.cancel_all(failure)
        self.ended(rank, failure)

    def put_back(self, rank: int, was_lost: bool) -> None:
        self._needs_retry |= was_lost or not self.is_called_off
        self.ended(rank, None)

    def cancel(self) -> None:
        self._is_cancelled = True
        for closure in self._members:
            closure.is_stopping = True
            if closure.state == QUEUED:
                self._queue.mark_cancelled(closure)
        self._call_off()

    def forget_members(self) -> None:
        """Break the cycle through the closures, which the garbage collector cannot see."""
        self._members = ()

    def _call_off(self) -> None:
        if not self.is_called_off:
            self.is_called_off = True
            for closure in self._members:
                self._scheduler.batches.interrupt(closure)

    def _conclude(self) -> None:
        members, queue = self._members, self._queue
        outcomes = {members[rank]: outcome for rank, outcome in self._outcomes.items()}
        for closure in members:
            del self._held_back[closure]
        self._outcomes, self._calls, self.is_called_off = {}, {}, False
        is_wanted = not (self._is_cancelled or queue.is_draining(members[0]))
        if self._needs_retry and is_wanted and not self._is_hopeless:
            self._retry()
            return
        failed = [(each, what) for each, what in outcomes.items() if isinstance(what, Failure)]
        timed_out = [each.failure for each in members if each.failure is not None]
        cause = next(iter([*timed_out, *(failure for _, failure in failed)]), None)
        for closure, outcome in outcomes.items():
            if outcome is None or closure.failure is not None:
                queue.mark_cancelled(closure, cause)
            elif not isinstance(outcome, Failure):
                queue.mark_finished([closure], [outcome])
        for closure, failure in failed:
            if not closure.is_settled:
                queue.mark_failed(closure, failure)

    def _retry(self) -> None:
        self._needs_retry, self._reservation = False, None
        attempt = min(closure.attempt for closure in self._members) + 1
        crashes = max(closure.crashes for closure in self._members)
        for closure in self._members:
            closure.attempt, closure.crashes = attempt, crashes
        self._queue.put_back(self._members)


class Member(AnyWorker):
    """The placement of one member, which passes everything on to its gang."""

    runs_alone = False

    def __init__(self, scheduler: Scheduler, gang: Gang, rank: int) -> None:
        super().__init__(scheduler)
        self.lane = Gang, gang.size  # A gang cannot start before an older one of its size.
        self._gang = gang
        self._rank = rank

    @property
    def is_called_off(self) -> bool:  # type: ignore[override]
        return self._gang.is_called_off

    def start(self, head: Closure) -> Dispatch:
        return self._gang.start()

    def receive(self, message: Message) -> None:
        assert isinstance(message, CollectiveCall)
        self._gang.arrive(self._rank, message)

    def finished(self, closures: Sequence[Closure], values: Sequence[Payload]) -> None:
        self._gang.ended(self._rank, values[0])

    def failed(self, closure: Closure, failure: Failure, *, is_final: bool) -> None:
        self._gang.failed(self._rank, failure, is_final)

    def ran_out_of_data(self, closure: Closure, failure: Failure | None) -> None:
        self._gang.failed(self._rank, end_of_data(closure), is_final=False)

    def stopped(self, closure: Closure) -> None:
        self._gang.ended(self._rank, None)

    def put_back(self, closures: Sequence[Closure], *, was_lost: bool) -> None:
        self._gang.put_back(self._rank, was_lost)

    def cancel(self, closure: Closure) -> None:
        self._gang.cancel()

    def settled(self, closure: Closure) -> None:
        self._gang.forget_members()
