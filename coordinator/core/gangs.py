"""Gangs: closures that start together, meet in collectives, and settle or are retried together.

A member's outcome is held back from the queue until all the members have ended.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from coordinator.core.closure import QUEUED, Closure
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet
from coordinator.core.queue import ClosureQueue
from coordinator.core.settings import Settings
from workers.errors import CoordinatorError
from workers.wire import failures
from workers.wire.messages import EVERY_RANK, Deliver, Failure, Meet, Payload

FIRST_PATIENCE = 0.5  # seconds for which a gang keeps idle workers to itself; doubled each time


@dataclass(eq=False)
class Gang:
    has_rendezvous: bool
    members: list[Closure] = field(default_factory=list)
    is_cancelled: bool = False

    # While it waits
    patience: float = FIRST_PATIENCE
    reserved_until: float | None = None
    hogs: set[tuple[int, int]] = field(default_factory=set)  # workers and their batches
    short_since: float = math.inf

    # The current attempt
    outcomes: dict[int, Payload | Failure | None] = field(default_factory=dict)  # by rank
    meeting: dict[int, Meet] = field(default_factory=dict)
    is_called_off: bool = False
    needs_retry: bool = False
    is_hopeless: bool = False


@dataclass(eq=False)
class Member:
    gang: Gang
    rank: int

    @property
    def lane(self) -> Hashable:
        return self.gang

    def release(self) -> None:
        pass


class Gangs:
    def __init__(
        self,
        effects: Effects,
        settings: Settings,
        queue: ClosureQueue,
        fleet: Fleet,
        interrupt: Callable[[Closure, float], None],
    ) -> None:
        self.waiting: dict[Closure, None] = {}  # members that have ended before the rest
        self._effects = effects
        self._start_timeout = settings.start_timeout
        self._queue = queue
        self._fleet = fleet
        self._interrupt = interrupt

    # Starting

    def refuse(self, gang: Gang, now: float) -> bool:
        """Fail a waiting gang that the cluster will never be large enough for."""
        size, target = len(gang.members), self._fleet.target
        is_short = size > len(self._fleet.workers)
        gang.short_since = min(gang.short_since, now) if is_short else math.inf
        may_fit = target is None or size <= target
        if may_fit and now < gang.short_since + self._start_timeout:
            return False
        workers = len(self._fleet.workers) if may_fit else target
        problem = f"a gang of {size} cannot start on {workers} worker(s)"
        failure = failures.capture(CoordinatorError(f"{problem}; add workers, or make it smaller"))
        for other in gang.members[1:]:
            self._queue.mark_cancelled(other, failure)
        self._queue.mark_failed(gang.members[0], failure)
        return True

    def reserves(self, gang: Gang, now: float) -> bool:
        """Whether younger work must leave the idle workers to a gang that cannot start yet.

        It keeps them for a while. If that is not enough, others may use them until one of the
        long closures that it was waiting for has ended, and then it keeps them for twice as long.
        """
        busy = {(each.id, each.batch) for each in self._fleet.workers.values() if each.is_busy}
        if len(self._fleet.workers) - len(gang.hogs & busy) < len(gang.members):
            return False
        if gang.reserved_until is None:
            gang.reserved_until, gang.hogs = now + gang.patience, set()
            gang.patience *= 2
        if not self._effects.is_due(gang.reserved_until, now):
            return True
        gang.reserved_until, gang.hogs = None, busy
        return False

    # Collectives

    def meet(self, member: Member, meet: Meet) -> None:
        member.gang.meeting[member.rank] = meet
        self._conclude_meeting(member.gang)

    def _conclude_meeting(self, gang: Gang) -> None:
        if not gang.meeting or gang.is_called_off:
            return
        calls = {rank: meet.call for rank, meet in sorted(gang.meeting.items())}
        problem = None
        if gang.outcomes:
            problem = f"member {min(gang.outcomes)} returned without calling {min(calls.values())}"
        elif len(calls) < len(gang.members):
            return
        elif other := next((rank for rank in calls if calls[rank] != calls[0]), None):
            problem = f"member 0 called {calls[0]}, but member {other} called {calls[other]}"
        meeting, gang.meeting = gang.meeting, {}
        offers = [] if problem else [meeting[rank] for rank in calls if meeting[rank].value]
        for rank in calls:
            if (worker := self._fleet.workers.get(gang.members[rank].worker)) is not None:
                for offer in offers:
                    if offer.audience in (EVERY_RANK, rank):
                        self._fleet.tell(worker, Deliver(worker.batch, None, offer.value))
                self._fleet.tell(worker, Deliver(worker.batch, None, None, problem))

    # Ending

    def ended(self, member: Member, outcome: Payload | Failure | None, now: float) -> None:
        """With no `outcome`, it was stopped or never started."""
        gang = member.gang
        gang.outcomes[member.rank] = outcome
        self.waiting[gang.members[member.rank]] = None
        if len(gang.outcomes) == len(gang.members):
            self._conclude(gang)
        elif outcome is None or isinstance(outcome, Failure):
            self._call_off(gang, now)
        else:
            self._conclude_meeting(gang)

    def failed(self, member: Member, failure: Failure, now: float, *, is_final: bool) -> None:
        gang = member.gang
        # Members that talk directly may fail only because a peer died, before we hear of that.
        is_final = is_final or not (gang.has_rendezvous or gang.is_called_off)
        gang.is_hopeless |= is_final
        if is_final and self._queue.would_cancel_all(gang.members[member.rank]):
            self._queue.cancel_all(failure)
        self.ended(member, failure, now)

    def put_back(self, member: Member, now: float, *, was_lost: bool) -> None:
        member.gang.needs_retry |= was_lost or not member.gang.is_called_off
        self.ended(member, None, now)

    def cancel(self, gang: Gang, now: float) -> None:
        gang.is_cancelled = True
        for closure in gang.members:
            closure.is_stopping = True
            if closure.state == QUEUED and closure.number >= 0:
                self._queue.mark_cancelled(closure)
        self._call_off(gang, now)

    def _call_off(self, gang: Gang, now: float) -> None:
        if not gang.is_called_off:
            gang.is_called_off = True
            for closure in gang.members:
                self._interrupt(closure, now)

    def _conclude(self, gang: Gang) -> None:
        members = gang.members
        outcomes = {members[rank]: outcome for rank, outcome in gang.outcomes.items()}
        for closure in members:
            del self.waiting[closure]
        gang.outcomes, gang.meeting, gang.is_called_off = {}, {}, False
        is_wanted = not (gang.is_cancelled or self._queue.is_draining(members[0]))
        if gang.needs_retry and is_wanted and not gang.is_hopeless:
            self._retry(gang)
            return
        failed = [(each, what) for each, what in outcomes.items() if isinstance(what, Failure)]
        timed_out = [each.failure for each in members if each.failure is not None]
        cause = next(iter([*timed_out, *(failure for _, failure in failed)]), None)
        for closure, outcome in outcomes.items():
            if outcome is None or closure.failure is not None:
                self._queue.mark_cancelled(closure, cause)
            elif not isinstance(outcome, Failure):
                self._queue.mark_finished([closure], [outcome])
        for closure, failure in failed:
            if not closure.is_settled:
                self._queue.mark_failed(closure, failure)

    def _retry(self, gang: Gang) -> None:
        gang.needs_retry, gang.reserved_until = False, None
        attempt = min(closure.attempt for closure in gang.members) + 1
        crashes = max(closure.crashes for closure in gang.members)
        for closure in gang.members:
            closure.attempt, closure.crashes = attempt, crashes
        self._queue.put_back(gang.members)
