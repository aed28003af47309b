"""Noticing queued work that nothing is going to start, so that it never waits in silence."""

import math
from functools import partial
from logging import WARNING

from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing

CHECK_SECONDS = 0.25
WARN_SECONDS = 10.0


class Watchdog:
    """Checks at a fixed interval, which also sets how often an idle core is woken.

    A pause of this process counts against others only until the next wake-up. So the interval is
    also kept well below the time that a host or a server has to answer.
    """

    def __init__(self, scheduler: Scheduler, settings: Settings, staffing: Staffing) -> None:
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._backlog, self._fleet = scheduler.backlog, scheduler.fleet
        self._staffing = staffing
        self._settings = settings
        self._interval = min(
            CHECK_SECONDS, settings.heartbeat_timeout / 5, settings.server_timeout / 5
        )
        self._no_workers, self._all_awaiting = _Stopwatch(), _Stopwatch()
        self._had_hosts = False
        self._timers.at(-math.inf, self._check)

    def _check(self) -> None:
        self._timers.after(self._interval, self._check)
        self._check_for_workers()
        self._check_partial_runs()

    def _check_for_workers(self) -> None:
        workers, queued = self._fleet.workers.values(), self._backlog.count
        settings, has_hosts = self._settings, bool(self._staffing.hosts)
        limit, within = settings.limit_for(has_hosts)
        if settings.host_timeout is not None and has_hosts and not self._had_hosts:
            self._no_workers.read(False, self._timers.now)  # Their workers get the whole limit.
        self._had_hosts = has_hosts
        has_none = queued > 0 and all(each.preparing and not each.is_busy for each in workers)
        if has_none and not workers:
            self._staffing.try_again()  # Any error has been reported, or nothing would be queued.
        waited = self._no_workers.read(has_none, self._timers.now)
        if waited >= limit:
            problem = f"no worker became ready within {within}"
            self._staffing.fail(f"{problem}. Check the cluster's hosts and `setup`.")
        elif not workers and waited >= min(WARN_SECONDS, limit / 2) and self._no_workers.warns():
            warn = partial(self._effects.log, "no_workers", WARNING, queued=queued, limit=limit)
            self._staffing.warn_unless_hosts_are_due(warn)

    def _check_partial_runs(self) -> None:
        """This gives only a warning, since another of the user's threads may yet feed them."""
        workers, queued = self._fleet.workers.values(), self._backlog.count
        busy = len(workers) - len(self._fleet.idle)
        is_held = queued > 0 and busy > 0 and all(map(_is_idle_or_awaits_caller, workers))
        waited = self._all_awaiting.read(is_held, self._timers.now)
        if waited >= WARN_SECONDS and self._all_awaiting.warns():
            self._effects.log("workers_held", WARNING, queued=queued, partial_runs=busy)


class _Stopwatch:
    """Measures for how long a condition has held without a break, which is worth one warning."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._has_warned = False

    def read(self, holds: bool, now: float) -> float:
        if not holds:
            self._since, self._has_warned = None, False
            return -math.inf
        self._since = now if self._since is None else self._since
        return now - self._since

    def warns(self) -> bool:
        has_warned, self._has_warned = self._has_warned, True
        return not has_warned


def _is_idle_or_awaits_caller(worker: Worker) -> bool:
    return worker.closures[0].placement.awaits_caller if worker.closures else worker.state == "idle"
