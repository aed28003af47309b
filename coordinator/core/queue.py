"""The queue of closures, and the generations that make an error a clean break.

Each attempt is stamped with the generation in which it was taken, and `inflight` counts only
those of the current one. The first error, or `cancel_all`, starts a new generation:

1. Queued closures are cancelled, and so is the cancellation manager.
2. The attempts in flight become *draining*. When one comes back it settles its own closure and
   nothing else: it never touches `inflight`, starts another cancel-all or is retried.
3. When none is draining, `renew` installs a fresh manager, and the error can be reported.

Nothing new is accepted from the error until its report.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from logging import DEBUG, INFO, WARNING

from coordinator.core.closure import (
    CANCELLED,
    FAILED,
    QUEUED,
    RUNNING,
    STATE_NAMES,
    SUCCEEDED,
    Closure,
)
from coordinator.core.effects import Effects
from workers.cancellation import CancellationManager
from workers.wire.failures import summary
from workers.wire.messages import Failure, Payload

BATCH_BYTES = 2**20


@dataclass(eq=False)
class Barrier:
    """Counts the unsettled closures that were scheduled before it."""

    number: int
    remaining: int


class ClosureQueue:
    def __init__(
        self,
        effects: Effects,
        max_queued: float,
        max_queued_bytes: float,
        new_manager: Callable[[], CancellationManager] = CancellationManager,
    ) -> None:
        self.generation = 0
        self.cancellation_manager = new_manager()
        self.queued = self.queued_bytes = self.inflight = self.draining = 0
        self.scheduled = self.retried = 0
        self.totals = {SUCCEEDED: 0, FAILED: 0, CANCELLED: 0}

        self.error: Failure | None = None  # waiting to be reported
        self.reports = 0
        self.is_accepting = True
        self.is_recovering = False  # from an error or `cancel_all` until `renew`
        self.is_winding_down = False
        self.is_closed = False

        self.held_from: float = math.inf  # closures from this number on may not start
        self.barriers: list[Barrier] = []
        self.just_settled: list[int] | None = None  # kept while a server wants to know

        self._effects = effects
        self._max_queued, self._max_queued_bytes = max_queued, max_queued_bytes
        self._new_manager = new_manager
        self._last_reported: Failure | None = None
        # A cancelled closure stays in its lane until it reaches the front or is swept.
        self._main: deque[Closure] = deque()
        self._lanes: dict[Hashable, deque[Closure]] = {None: self._main}
        self._unswept = 0

    # In

    def has_room(self, size: int) -> bool:
        """A closure larger than the whole allowance gets in when the queue is empty."""
        fits = self.queued < self._max_queued and self.queued_bytes + size <= self._max_queued_bytes
        return fits or not self.queued

    def put(self, closure: Closure, needs_room: bool = True) -> bool:
        """False, with nothing queued, if there is no room or an error is unreported."""
        if not self.is_accepting or (needs_room and not self.has_room(closure.size)):
            return False
        closure.number, closure.generation = self.scheduled, self.generation
        self.scheduled += 1
        self.queued += 1
        self.queued_bytes += closure.size
        (self._main if closure.placement is None else self._lane(closure)).append(closure)
        if self._effects.wants_detail():
            self._effects.note("closure_queued", DEBUG, **closure.describe())
        if closure.is_stopping:  # cancelled while it waited for room
            self.mark_cancelled(closure)
        return True

    def put_all(self, closures: Sequence[Closure]) -> bool:
        """All or none. There need be room only for the first."""
        return all(self.put(closure, closure is closures[0]) for closure in closures)

    def put_back(self, closures: Sequence[Closure]) -> None:
        """Return attempts to the front, where they need no room, unless they are unwanted."""
        for closure in reversed(closures):
            is_surplus = self.is_winding_down and not closure.attempt
            if closure.is_stopping or self.is_draining(closure) or is_surplus:
                self.mark_cancelled(closure)
                continue
            self._leave(closure)
            closure.state = QUEUED
            self.queued += 1
            self.queued_bytes += closure.size
            self._lane(closure).appendleft(closure)

    # Out

    def heads(self) -> list[Closure]:
        """The closures that could be taken next, one from each lane, oldest first."""
        heads = []
        for key, lane in list(self._lanes.items()):
            while lane and lane[0].state != QUEUED:
                lane.popleft()
            if lane and lane[0].number < self.held_from:
                heads.append(lane[0])
            elif not lane and key is not None:
                del self._lanes[key]
        return heads if len(heads) < 2 else sorted(heads, key=lambda head: head.number)

    def get(self, head: Closure, worker: int, most: int = 1) -> list[Closure]:
        """Take `head` and, if they are known to be short, up to `most` with those behind it."""
        lane = self._main if head.placement is None else self._lane(head)
        assert lane[0] is head
        batch, size = [lane.popleft()], head.size
        if most > 1 and head.placement is None:
            room = 1.0001 - 1 / head.function.pace.batch
            while lane and len(batch) < most:
                closure = lane[0]
                if closure.state == QUEUED:
                    room -= 1 / closure.function.pace.batch
                    if room < 0 or size + closure.size > BATCH_BYTES:
                        break
                    if closure.placement is not None or closure.number >= self.held_from:
                        break
                    batch.append(closure)
                    size += closure.size
                lane.popleft()
        generation = self.generation
        for closure in batch:
            closure.state, closure.generation, closure.worker = RUNNING, generation, worker
        self.queued -= len(batch)
        self.queued_bytes -= size
        self.inflight += len(batch)
        return batch

    # Outcomes

    def mark_finished(self, closures: Sequence[Closure], values: Sequence[Payload | None]) -> None:
        for closure, value in zip(closures, values, strict=True):
            closure.value = value
        self._settle(closures, SUCCEEDED)

    def mark_failed(self, closure: Closure, failure: Failure, *, gently: bool = False) -> None:
        """`gently` is for the end of the data, which lets running closures finish."""
        is_news = self.would_cancel_all(closure)
        closure.failure = failure
        self._settle([closure], FAILED)
        if is_news:
            (self._wind_down if gently else self.cancel_all)(failure)

    def mark_cancelled(self, closure: Closure, cause: Failure | None = None) -> None:
        """Settle a closure that is not running. One that had timed out has failed."""
        timed_out = closure.failure is not None
        closure.failure = closure.failure or cause or self.error
        self._settle([closure], FAILED if timed_out else CANCELLED)

    def would_cancel_all(self, closure: Closure) -> bool:
        return not (closure.options.isolate or closure.is_stopping or self.is_draining(closure))

    def is_draining(self, closure: Closure) -> bool:
        return closure.generation != self.generation

    # Generations

    def cancel_all(self, error: Failure | None = None, *, settle_as: int = CANCELLED) -> None:
        if self.is_winding_down:
            self.error = error or self.error  # a real error matters more than the end of data
        else:
            # Nothing has been accepted since the last one, but the user may have spent its manager.
            is_done = self.error is not None and not self.cancellation_manager.is_cancelled
            self.error = self.error or error
            if self.is_recovering or is_done:
                return
        self.is_accepting, self.is_recovering, self.is_winding_down = False, True, False
        self.generation += 1
        request = "closing" if self.is_closed else "requested"
        self._effects.note(
            "cancel_all",
            WARNING if error else DEBUG if self.is_closed else INFO,
            generation=self.generation,
            cause=summary(self.error) if self.error else request,
            queued=self.queued,
            draining=self.inflight,
        )
        self.draining, self.inflight = self.inflight, 0
        self._drop_queued(lambda closure: True, settle_as)
        self._effects.calls.append(self.cancellation_manager.start_cancel)

    def renew(self) -> None:
        assert self.is_recovering and not (self.is_winding_down or self.draining)
        self.is_recovering = False
        if not self.is_closed:
            self.cancellation_manager = self._new_manager()
            self.is_accepting = self.error is None
            self._effects.note("generation_started", generation=self.generation)

    def report(self, since: int) -> Failure | None:
        """The error for a call that began waiting when `reports` was `since`, if there is one."""
        if self.error is not None and not self.is_recovering:
            self._last_reported, self.error = self.error, None
            self.reports += 1
            self.is_accepting = not self.is_closed
        return self._last_reported if self.reports != since else None

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed, self.is_accepting = True, False
            self.cancel_all()

    def barrier(self) -> Barrier:
        """The caller removes it from `barriers` when it has stopped waiting."""
        self.barriers.append(Barrier(self.scheduled, self.queued + self.inflight + self.draining))
        return self.barriers[-1]

    def withdraw(self, closure: Closure, attempts: Sequence[Closure]) -> None:
        """Undo a `put` or `get` of `closure` that was interrupted at an unknown point."""
        closure.state = CANCELLED
        waiting = self._waiting()
        self.queued, self.queued_bytes = len(waiting), sum(other.size for other in waiting)
        self.draining = sum(map(self.is_draining, attempts))
        self.inflight = len(attempts) - self.draining
        self.totals[CANCELLED] += (
            self.scheduled - sum(self.totals.values()) - self.queued - len(attempts)
        )

    def _wind_down(self, error: Failure) -> None:
        if not self.is_winding_down:
            self.error = error
            self.is_accepting, self.is_recovering, self.is_winding_down = False, True, True
            self._drop_queued(lambda closure: not closure.attempt, CANCELLED)

    def _drop_queued(self, is_unwanted: Callable[[Closure], bool], state: int) -> None:
        unwanted = [closure for closure in self._waiting() if is_unwanted(closure)]
        for closure in unwanted:
            closure.failure = self.error
        self._settle(unwanted, state)
        self._sweep()

    def _settle(self, closures: Sequence[Closure], state: int) -> None:
        for closure in closures:
            if closure.state == RUNNING and closure.generation == self.generation:
                self.inflight -= 1  # the common case, without a call
            else:
                self._leave(closure)
            closure.state, closure.arguments, closure.handles = state, b"", None
            if closure.placement is not None:
                closure.placement.release()
                closure.placement = None
            if closure.watchers is not None:
                self._effects.calls += closure.watchers
                closure.watchers = None
        assert self.inflight >= 0
        self.totals[state] += len(closures)
        for barrier in self.barriers:
            barrier.remaining -= sum([closure.number < barrier.number for closure in closures])
        if self.just_settled is not None:
            self.just_settled += [closure.number for closure in closures]
        if self._unswept > self.queued + 1024:
            self._sweep()
        if self._effects.wants_detail():
            for closure in closures:
                self._effects.note(f"closure_{STATE_NAMES[state]}", DEBUG, **closure.describe())

    def _leave(self, closure: Closure) -> None:
        assert not closure.is_settled, f"{closure} is already {STATE_NAMES[closure.state]}"
        if closure.state == QUEUED:
            self.queued -= 1
            self.queued_bytes -= closure.size
            self._unswept += 1
        elif self.is_draining(closure):
            self.draining -= 1
        else:
            self.inflight -= 1

    def _lane(self, closure: Closure) -> deque[Closure]:
        key = None if closure.placement is None else closure.placement.lane
        return self._lanes[key] if key in self._lanes else self._lanes.setdefault(key, deque())

    def _waiting(self) -> list[Closure]:
        lanes = self._lanes.values()
        return [closure for lane in lanes for closure in lane if closure.state == QUEUED]

    def _sweep(self) -> None:
        self._unswept = 0
        for lane in self._lanes.values():
            waiting = [closure for closure in lane if closure.state == QUEUED]
            lane.clear()
            lane.extend(waiting)
