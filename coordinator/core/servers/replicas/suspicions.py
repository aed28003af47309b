"""Working around a host that has fallen silent, long before it is given up.

A preempted machine sends no reset. Giving a host up too early would lose its servers, so that waits
for `heartbeat_timeout`. But moving its ranks and its share of the adding is always safe. So after
about a second it is *suspected*, until it is heard from again.
"""

from functools import partial

from coordinator.core.records import Host
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.requests import Servers
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing
from workers.wire.protocol.supervisor import BeatFaster

SUSPECT_SECONDS, BEATS = 1.0, 4  # A host is asked to beat this often in that time.


class Suspicions:
    """Hosts are watched only once there is a replicated object, as more heartbeats have a cost."""

    def __init__(
        self, scheduler: Scheduler, settings: Settings, servers: Servers, staffing: Staffing
    ) -> None:
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._fleet = scheduler.fleet
        self._limit = min(SUSPECT_SECONDS, settings.heartbeat_timeout / 2)
        self._servers = servers
        self._staffing = staffing
        self._is_watching = False

    def begin(self) -> None:
        self._is_watching = True
        for host in self._staffing.hosts.values():
            self.welcome(host)

    def welcome(self, host: Host) -> None:
        if self._is_watching and host.offer.is_remote:
            self._effects.send(host.id, BeatFaster(self._limit / BEATS))
            self.trust(host)

    def trust(self, host: Host) -> None:
        host.suspicion.stop()
        host.suspicion = self._timers.after(self._limit, partial(self._check, host))
        if host.is_suspected:
            host.is_suspected, self._servers.has_news = False, True
            host.trusted_at = self._timers.now
            self._servers.may_be_misplaced = True
            self._effects.log("host_trusted", host=host.offer.host)
            for worker in host.workers.values():
                self._fleet.release(worker)

    def _check(self, host: Host) -> None:
        if (deadline := host.last_heard + self._limit) > self._timers.now:
            host.suspicion = self._timers.at(deadline, partial(self._check, host))
        elif host.id in self._staffing.hosts or host.processes & self._servers.by_id.keys():
            host.is_suspected = self._servers.has_news = True
            self._effects.log("host_suspected", host=host.offer.host)
            self._fleet.suspects += host.workers.values()
            for id in host.workers:
                self._fleet.idle.pop(id, None)
