"""The queue of closures, and the generations that make an error a clean break.

A closure is *queued* until a worker takes it, and each run of it is an *attempt*. An attempt is
stamped with the generation in which it was taken. `inflight` counts the attempts of the current
generation, and `draining` counts older ones that have yet to stop.

This is what happens from an error to the next closure that is accepted:

1. `mark_failed` calls `cancel_all`, which keeps the error and starts a new generation. Queued
   closures are cancelled, and the attempts in flight become draining. The runtime is asked to
   cancel the cancellation manager, on which the user may have hung work of their own.
2. `CoordinatorState` sees the new generation. It interrupts the old attempts, and has the servers
   refuse their writes. An old attempt that comes back settles its own closure and does nothing
   else: it never touches `inflight`, starts another cancel-all, or is retried.
3. When no attempt is draining, the manager's callbacks have run (`manager_cancelled`) and the
   servers have confirmed, it calls `finish_draining`. That asks for a fresh manager.
4. The user's next call that waits on the queue gets the error from `report_error`, and raises it.
   Only then does `put` accept closures again.

A cancel-all that the user asks for has no error, and so skips the last step. The end of a dataset
is a gentler error: step 1 waits until the closures that have begun are done, retries included.

Of a closure's fields, `attempt` counts the attempts that were lost with their workers, and
`is_stopping` says that the user or a timeout has cancelled it alone. Its `placement` chooses its
worker, and is what calls `take` and the `mark_` methods.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from logging import DEBUG, INFO, WARNING

from coordinator.core.backlog import Backlog
from coordinator.core.barriers import Barriers
from coordinator.core.closure import (
    CANCELLED,
    FAILED,
    QUEUED,
    RUNNING,
    STATE_NAMES,
    SUCCEEDED,
    Closure,
)
from coordinator.core.effects import Effects, Topic
from workers.wire.protocol.base import Failure, Payload
from workers.wire.serialization.failures import summary


class Phase(Enum):
    ACCEPTING = "New closures are accepted. This is the only phase in which they are."
    WINDING_DOWN = "A dataset has ended. Closures that have begun may finish before the drain."
    DRAINING = "A cancel-all is waiting for the old generation to stop."
    REPORTING = "The old generation has stopped, and its error has yet to be raised to the user."
    CLOSING = "The last generation is draining."
    CLOSED = "Nothing is queued or running, and nothing will be again."


# For each phase, the events that can happen in it and the phases that they lead to. Every move
# into DRAINING starts a new generation, and so does a move into CLOSING from any phase but that.
TRANSITIONS = {
    Phase.ACCEPTING: {
        "cancel all": Phase.DRAINING,
        "end of data": Phase.WINDING_DOWN,
        "close": Phase.CLOSING,
    },
    Phase.WINDING_DOWN: {"cancel all": Phase.DRAINING, "close": Phase.CLOSING},
    Phase.DRAINING: {
        "drained": Phase.ACCEPTING,
        "drained with an error": Phase.REPORTING,
        "close": Phase.CLOSING,
    },
    Phase.REPORTING: {
        "reported": Phase.ACCEPTING,
        "cancel all": Phase.DRAINING,  # This happens only if the user cancels the fresh manager.
        "close": Phase.CLOSING,
    },
    Phase.CLOSING: {"drained": Phase.CLOSED, "drained with an error": Phase.CLOSED},
    Phase.CLOSED: {"reported": Phase.CLOSED},
}

_ACCEPTING = Phase.ACCEPTING  # `put` is hot, and a global is quicker than an enum's member.


@dataclass(slots=True)
class Totals:
    scheduled: int = 0
    retried: int = 0
    settled: Counter[int] = field(default_factory=Counter)  # The keys are the final states.
    errors_reported: int = 0


class ClosureQueue:
    """Owns the phase, the generation, and every change of a closure's state.

    The order of the queued closures is the backlog's business, and `join` is the barriers'.
    """

    def __init__(self, effects: Effects, backlog: Backlog, barriers: Barriers) -> None:
        self.phase = Phase.ACCEPTING
        self.generation = 0
        self.inflight = self.draining = 0
        self.error: Failure | None = None  # The first error, from its arrival until its report.
        self.totals = Totals()
        self._effects = effects
        self._backlog = backlog
        self._barriers = barriers
        self._awaits_manager = False
        self._last_reported: Failure | None = None
        self._history: deque[str] = deque(maxlen=16)

    # Closures on their way to a worker

    def put(self, closure: Closure, needs_room: bool = True) -> bool:
        """Returns false, with nothing queued, if there is no room or the queue is not accepting."""
        if self.phase is not _ACCEPTING or (
            needs_room and not self._backlog.has_room(closure.size)
        ):
            return False
        closure.number, closure.generation = self.totals.scheduled, self.generation
        self.totals.scheduled += 1
        self._backlog.add(closure)
        if self._effects.wants_detail():
            self._effects.log("closure_queued", DEBUG, **closure.describe())
        if closure.is_stopping:  # The user cancelled it while it waited for room.
            self.mark_cancelled(closure)
        return True

    def take(self, first: Closure, worker: int, most: int = 1) -> list[Closure]:
        """Begin an attempt of `first` on `worker`, in a batch of up to `most` closures."""
        batch, generation = self._backlog.take(first, most), self.generation
        for closure in batch:
            closure.state, closure.generation, closure.worker = RUNNING, generation, worker
        self.inflight += len(batch)
        return batch

    def put_back(self, closures: Sequence[Closure]) -> None:
        """Queue lost or unstarted attempts again, at the front, unless they are now unwanted."""
        for closure in reversed(closures):
            is_surplus = self.phase is Phase.WINDING_DOWN and not closure.attempt
            if closure.is_stopping or self.is_draining(closure) or is_surplus:
                self.mark_cancelled(closure)
            else:
                self._uncount(closure)
                closure.state = QUEUED
                self._backlog.add(closure, to_front=True)

    # How a closure settles

    def mark_finished(self, closures: Sequence[Closure], values: Sequence[Payload | None]) -> None:
        for closure, value in zip(closures, values, strict=True):
            closure.value = value
        self._settle(closures, SUCCEEDED)

    def mark_failed(
        self, closure: Closure, failure: Failure, *, is_end_of_data: bool = False
    ) -> None:
        fails_all = self.would_fail_all(closure)
        closure.failure = failure
        self._settle([closure], FAILED)
        if fails_all and not is_end_of_data:
            self.cancel_all(failure)
        elif fails_all and self.phase is Phase.ACCEPTING:
            self.error = failure
            self._move("end of data")
            self._drop([each for each in self._backlog.waiting() if not each.attempt], CANCELLED)

    def mark_cancelled(self, closure: Closure, cause: Failure | None = None) -> None:
        """Settle a closure that is no longer running. One that was stopped by its timeout fails."""
        has_timed_out = closure.failure is not None  # Only a timeout sets this before the end.
        closure.failure = closure.failure or cause or self.error
        self._settle([closure], FAILED if has_timed_out else CANCELLED)

    def would_fail_all(self, closure: Closure) -> bool:
        """Whether an error of this closure becomes the queue's error."""
        return not (closure.options.isolate or closure.is_stopping or self.is_draining(closure))

    def is_draining(self, closure: Closure) -> bool:
        return closure.generation != self.generation

    # From one generation to the next

    def cancel_all(self, error: Failure | None = None, *, queued_become: int = CANCELLED) -> None:
        """Queued closures become FAILED only if the error is that no worker could start."""
        # The first error is the one that is kept, but any error outranks the end of the data.
        is_outranked = self.phase is Phase.WINDING_DOWN and error is not None
        if self.error is None or is_outranked:
            self.error = error
            self._effects.changed.append(Topic.PHASE)
        # In the other phases nothing has been accepted since the last cancel-all.
        if self.phase in (Phase.ACCEPTING, Phase.WINDING_DOWN):
            self._move("cancel all")
            self._start_generation(WARNING if error else INFO, "requested", queued_become)

    def manager_cancelled(self) -> None:
        """The manager's callbacks have run. If we had not asked for that, the user cancelled it."""
        if "cancel all" in TRANSITIONS[self.phase]:
            self._move("cancel all")
            self._start_generation(INFO, "requested", CANCELLED)
        self._awaits_manager = False

    @property
    def has_drained(self) -> bool:
        return not (self.draining or self._awaits_manager)

    def finish_draining(self) -> None:
        assert self.has_drained
        self._move("drained" if self.error is None else "drained with an error")
        if self.phase is not Phase.CLOSED:
            self._effects.renew_manager = True
            self._effects.log("generation_started", generation=self.generation)

    def report_error(self, since: int) -> Failure | None:
        """The error for a call that began when `totals.errors_reported` was `since`, if any.

        Every call that was already waiting gets the error, and a later call does not.
        """
        if self.error is not None and "reported" in TRANSITIONS[self.phase]:
            self._last_reported, self.error = self.error, None
            self.totals.errors_reported += 1
            self._move("reported")
        return self._last_reported if self.totals.errors_reported != since else None

    def close(self) -> None:
        was_draining = self.phase is Phase.DRAINING
        self._move("close")
        if not was_draining:
            self._start_generation(DEBUG, "closing", CANCELLED)

    def recount(self, attempts: Sequence[Closure]) -> None:
        """Repair the counts after Ctrl-C has broken into `put` or `take`.

        The closure of that call is neither queued nor among `attempts`, and counts as cancelled.
        """
        self.draining = sum(map(self.is_draining, attempts))
        self.inflight = len(attempts) - self.draining
        known = self.totals.settled.total() + self._backlog.count + len(attempts)
        self.totals.settled[CANCELLED] += self.totals.scheduled - known

    def _move(self, event: str) -> None:
        self._history.append(f"{event!r} while {self.phase.name} in generation {self.generation}")
        if event not in TRANSITIONS[self.phase]:
            raise AssertionError(f"the last of these cannot happen: {'; '.join(self._history)}")
        self.phase = TRANSITIONS[self.phase][event]
        self._effects.changed.append(Topic.PHASE)

    def _start_generation(self, level: int, request: str, queued_become: int) -> None:
        self.generation += 1
        self._effects.log(
            "cancel_all",
            level,
            generation=self.generation,
            cause=summary(self.error) if self.error else request,
            queued=self._backlog.count,
            draining=self.inflight,
        )
        self.draining, self.inflight = self.inflight, 0
        self._drop(self._backlog.waiting(), queued_become)
        self._effects.cancel_manager = self._awaits_manager = True

    def _drop(self, queued: list[Closure], state: int) -> None:
        for closure in queued:
            closure.failure = self.error
        self._settle(queued, state)
        self._backlog.sweep()

    def _settle(self, closures: Sequence[Closure], state: int) -> None:
        for closure in closures:
            if closure.state == RUNNING and closure.generation == self.generation:
                self.inflight -= 1  # This is `_uncount`'s common case, without the cost of a call.
            else:
                self._uncount(closure)
            closure.state, closure.arguments, closure.handles = state, b"", None
            closure.placement.settled(closure)
        assert self.inflight >= 0
        self.totals.settled[state] += len(closures)
        self._barriers.settled(closures)
        self._effects.settled += closures
        if self._effects.wants_detail():
            for closure in closures:
                self._effects.log(f"closure_{STATE_NAMES[state]}", DEBUG, **closure.describe())

    def _uncount(self, closure: Closure) -> None:
        assert not closure.is_settled, f"{closure} is already {STATE_NAMES[closure.state]}"
        if closure.state == QUEUED:
            self._backlog.remove(closure)
        elif self.is_draining(closure):
            self.draining -= 1
        else:
            self.inflight -= 1
