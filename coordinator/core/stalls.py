"""Noticing queued work that nothing is going to start, so that it never waits in silence."""

import math
from collections.abc import Callable
from logging import WARNING

from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Worker, start_error
from coordinator.core.queue import ClosureQueue
from coordinator.core.settings import Settings
from coordinator.core.talk import Exchange
from workers.wire.messages import Failure

WARN_SECONDS = 10.0


class _Spell:
    """A stretch of time for which something has held, and which is worth one warning."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._has_warned = False

    def length(self, holds: bool, now: float) -> float:
        if not holds:
            self._since, self._has_warned = None, False
            return -math.inf
        self._since = now if self._since is None else self._since
        return now - self._since

    def warns(self) -> bool:
        has_warned, self._has_warned = self._has_warned, True
        return not has_warned


class Stalls:
    def __init__(
        self,
        effects: Effects,
        settings: Settings,
        queue: ClosureQueue,
        fleet: Fleet,
        on_start_error: Callable[[Failure], None],
    ) -> None:
        self._unstaffed, self._held = _Spell(), _Spell()
        self._limit = settings.start_timeout
        self._queue, self._fleet, self._effects = queue, fleet, effects
        self._on_start_error = on_start_error

    def tick(self, now: float) -> None:
        self._check_staffing(now)
        self._check_partial_runs(now)

    def _check_staffing(self, now: float) -> None:
        workers, queued, limit = self._fleet.workers.values(), self._queue.queued, self._limit
        is_unstaffed = queued > 0 and all(each.preparing and not each.is_busy for each in workers)
        if is_unstaffed and not workers:
            self._fleet.try_again()  # any error is reported by now, or nothing would be queued
        waited = self._unstaffed.length(is_unstaffed, now)
        if waited >= limit:
            problem = f"no worker became ready within `start_timeout` ({limit:g} s)"
            self._on_start_error(start_error(f"{problem}. Check the cluster's hosts and `setup`."))
        elif not workers and waited >= min(WARN_SECONDS, limit / 2) and self._unstaffed.warns():
            self._effects.note("no_workers", WARNING, queued=queued, limit=limit)

    def _check_partial_runs(self, now: float) -> None:
        """Only a warning: another of the user's threads may yet feed them."""
        queued = self._queue.queued
        busy = [each for each in self._fleet.workers.values() if each.is_busy or each.preparing]
        is_held = queued > 0 and bool(busy) and all(map(_awaits_a_feed, busy))
        if self._held.length(is_held, now) >= WARN_SECONDS and self._held.warns():
            self._effects.note("workers_held", WARNING, queued=queued, partial_runs=len(busy))


def _awaits_a_feed(worker: Worker) -> bool:
    placement = worker.closures[0].placement if worker.closures else None
    return isinstance(placement, Exchange) and placement.is_starved
