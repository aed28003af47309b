"""Waiting for the network, while no current replica is within reach and some may be alive.

Their hosts keep them and go on dialling, so waiting loses nothing but time. It lasts for
`start_timeout`, unless the loop of steps could go back to a checkpoint on another host. Then it
lasts only as long as redoing the steps since that checkpoint would take. So the run never loses
much more than twice the time that the better choice would have cost.
"""

from functools import partial

from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.replicas.members import Members
from coordinator.core.settings import Settings
from coordinator.core.timers import NO_TIMER


class Outages:
    """Owns the deadlines of that wait."""

    def __init__(self, scheduler: Scheduler, settings: Settings, members: Members) -> None:
        self.saved_at: float | None = None  # It is set while a loop could go back to a checkpoint.
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._settings = settings
        self._members = members
        self._began = 0.0
        self._warning = self._deadline = self._fallback = NO_TIMER

    def review(self) -> None:
        replicas, settings = self._members.all, self._settings
        if self._members.has_ready or not any(each.is_current for each in replicas):
            for timer in (self._warning, self._deadline, self._fallback):
                timer.stop()
            return
        if not self._deadline.is_running:
            self._began, limit = self._timers.now, settings.start_timeout
            cause = f"was out of reach for `start_timeout` ({limit:g} s)"
            self._deadline = self._timers.after(limit, partial(self._give_up, cause))
            self._warning = self._timers.after(
                min(settings.heartbeat_timeout, limit / 2), self._warn
            )
        if self.saved_at is None or not any(each.is_reachable for each in replicas):
            self._fallback.stop()
        elif not self._fallback.is_running:
            # That host may only be the first to come back, so the others get time to follow it.
            redone_at = 2 * self._began - self.saved_at
            when = max(redone_at, self._timers.now + settings.heartbeat_timeout)
            self._fallback = self._timers.at(when, self._fall_back)

    def _warn(self) -> None:
        kept = [each.host for each in self._members.all if each.is_current]
        if not (hosts := sorted({each.offer.host for each in kept if not each.has_hung_up})):
            return  # They are about to be given up.
        self._effects.warn(
            f"no current replica is within reach. The run waits for {', '.join(hosts)} to dial "
            f"again, for up to `start_timeout` ({self._settings.start_timeout:g} s). Check the "
            "network.",
            each_time=True,
        )

    def _fall_back(self) -> None:
        if self.saved_at is not None:
            self._give_up("was out of reach for longer than going back to a checkpoint takes")

    def _give_up(self, cause: str) -> None:
        if not self._members.has_ready:  # One may have come back in this very turn.
            for replica in self._members.all:
                if replica.is_current:
                    self._members.replace(replica, cause)
