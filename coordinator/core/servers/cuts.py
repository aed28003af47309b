"""Hosts that reach the coordinator, but not each other.

Workers and servers report each server that they dial in vain. A report may be a leftover of an
outage, or be about a server that has just died. So the core pings the servers at both ends, and
believes in a *cut* only when the reports go on after those have answered.

Of two replicas that are cut, the one that reaches fewer others goes. That keeps the largest group
when the hosts have split into groups. A host's workers use a replica that they reach, or else stop.
Nothing says when a cut has healed, so the host is tried again after a pause that doubles.
"""

from dataclasses import dataclass
from functools import partial
from logging import WARNING

from coordinator.core.records import Host
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.replicas.members import Replica
from coordinator.core.servers.requests import Server
from coordinator.core.servers.router import Router
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing
from workers.wire.protocol.base import Unreachable

PROOFS = 2  # The first report after the pings may be of a dial that began before them.
FIRST_PAUSE, MAX_PAUSE = 3, 360  # These are in units of `heartbeat_timeout`.
MAX_DETOURS = 1  # Workers that are cut from more replicas than this try no further one.
DIAL_SECONDS = 2.0  # A dial that gets no answer ends within this.


@dataclass
class _Doubt:
    """A host's reports about one server."""

    ping: int
    heard_at: float
    began_at: float
    proofs: int = 0


class Cuts:
    """Owns the reports, and each host's `cut_from`."""

    def __init__(
        self, scheduler: Scheduler, settings: Settings, staffing: Staffing, router: Router
    ) -> None:
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._fleet = scheduler.fleet
        self._settings = settings
        self._staffing = staffing
        self._servers, self._replicas = router.servers, router.replicas
        self._doubts: dict[tuple[Host, Server | None, Server], _Doubt] = {}

    def report(self, host: Host, caller: Server | None, report: Unreachable) -> None:
        """With no `caller`, one of the host's workers has dialled."""
        servers = self._servers.by_id.values()
        callee = next((each for each in servers if each.address == report.address), None)
        if callee is None or (other := callee.host) is None or other is host:
            return
        if not self._is_proven(host, caller, other, callee):
            return
        by_server = self._replicas.members.by_server
        if caller is None:
            if (remedy := self._move_workers(host, other, callee.is_replica)) is None:
                return
        elif caller.id in by_server and callee.id in by_server:
            remedy = self._drop_one(by_server[caller.id], by_server[callee.id])
        else:
            return  # A move has a deadline of its own.
        names = {"host": host.offer.host, "other": other.offer.host}
        self._effects.log("hosts_cut", WARNING, **names, address=report.address)
        self._effects.warn(
            f"host {host.offer.host} cannot reach host {other.offer.host} at {report.address} "
            f"({report.problem}). {remedy} Each host must reach every port of the others, so "
            "check the firewalls and routes between them."
        )

    def _is_proven(self, host: Host, caller: Server | None, other: Host, callee: Server) -> bool:
        now, ends = self._timers.now, [each for each in (caller, callee) if each]
        key = host, caller, callee
        doubt = self._doubts.get(key)
        is_fresh = doubt is not None and self._is_fresh(doubt)
        if doubt is None or not is_fresh or max(host.trusted_at, other.trusted_at) > doubt.began_at:
            self._doubts = {at: it for at, it in self._doubts.items() if self._is_fresh(it)}
            self._doubts[key] = _Doubt(self._servers.ping(ends), now, now)
            return False
        # Several workers, or several threads of a server, may report the same moment.
        if now - doubt.heard_at < self._settings.cut_seconds / 4:
            return False
        doubt.heard_at = now
        if host.is_suspected or other.is_suspected:
            return False
        doubt.proofs += all(each.is_connected and each.confirmed >= doubt.ping for each in ends)
        if doubt.proofs < PROOFS:
            return False
        doubt.ping, doubt.proofs = self._servers.ping(ends), 0
        return True

    def _is_fresh(self, doubt: _Doubt) -> bool:
        return self._timers.now - doubt.heard_at < self._settings.heartbeat_timeout + DIAL_SECONDS

    def _unreached(self, replica: Replica) -> set[Host]:
        """The hosts of the current replicas that are said to be cut from this one."""
        pairs = [{a, b} for (_, a, b), doubt in self._doubts.items() if self._is_fresh(doubt)]
        others = {end for pair in pairs if replica.server in pair for end in pair}
        ready = self._replicas.members.ready
        return {each.host for each in ready if each is not replica and each.server in others}

    def _drop_one(self, one: Replica, other: Replica) -> str:
        members = self._replicas.members

        def weakness(each: Replica) -> tuple[bool, int, int]:
            return not each.is_ready, len(self._unreached(each)), members.all.index(each)

        stays, goes = sorted((one, other), key=weakness)
        unreached = self._unreached(goes) | {stays.host}
        goes.seat.is_cut_off = True
        members.replace(goes, f"could not reach the replica on host {stays.host.offer.host}")
        pause = self._keep_apart(goes.host, unreached)
        self._timers.after(pause, partial(self._reopen_seat, goes))
        return f"Host {goes.host.offer.host} keeps no replica for now, and the others go on."

    def _move_workers(self, host: Host, other: Host, is_replica: bool) -> str | None:
        if host.is_set_aside:
            return None
        self._keep_apart(host, {other}, is_needed=not is_replica)
        if host.is_set_aside:
            return f"Host {host.offer.host} gets no work for now, and the others go on."
        if is_replica and any(each.host not in host.cut_from for each in self._replicas.counted):
            return "Its workers use another replica."
        return "No other host has workers, so they go on trying for `server_timeout`."

    def _keep_apart(self, host: Host, others: set[Host], is_needed: bool = False) -> float:
        """Returns how long that lasts. With `is_needed`, no other host can stand in for those."""
        pause = self._settings.heartbeat_timeout * min(FIRST_PAUSE * 2**host.cuts, MAX_PAUSE)
        host.cuts += not host.cut_from
        host.cut_from |= others
        self._timers.after(pause, partial(self._try_again, host, others))
        self._replicas.reroute(host)
        has_detour = len(host.cut_from) <= MAX_DETOURS and any(
            each.host not in host.cut_from for each in self._replicas.members.ready
        )
        has_company = any(
            each.takes_workers for each in self._staffing.hosts.values() if each is not host
        )
        if has_company and (is_needed or not has_detour):
            self._staffing.set_aside(host)
            for worker in host.workers.values():
                worker.is_excused = True
                self._fleet.kill(worker, "was stopped because its host cannot reach the servers")
        return float(pause)

    def _try_again(self, host: Host, others: set[Host]) -> None:
        host.cut_from -= others
        self._staffing.take_back(host)

    def _reopen_seat(self, replica: Replica) -> None:
        replica.seat.is_cut_off = False
        self._servers.note_news()
