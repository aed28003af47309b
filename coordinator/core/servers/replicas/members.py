"""Which hosts have a replica, and how a new one catches up while the others train.

A replica is *admitted* when it has been told to copy another's state. From then on it gets every
entry of the log. It *lags* by whatever it needs from another replica: that copy, and the totals of
each step in which it took no part. Once it needs nothing it is *current*, and could carry on
alone. Only current replicas count as copies.

Whatever goes wrong with a replica has one remedy: its server ends, and its host starts another.
"""

import itertools
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from logging import WARNING
from typing import NamedTuple

from coordinator.core.effects import Pending
from coordinator.core.records import Host
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.directory import Directory
from coordinator.core.servers.requests import Server, Servers
from coordinator.core.staffing import FIRST_BACKOFF, START_TRIES, Staffing
from coordinator.core.timers import NO_TIMER, Timer
from workers.common.errors import MissingDevice
from workers.wire.protocol.base import Reply
from workers.wire.protocol.replicas import CopyState, ReleaseState, ShareState
from workers.wire.protocol.worker import REPLICATED
from workers.wire.serialization import failures

MAX_BEHIND = 10_000  # A replica with more unanswered requests than this starts again from a copy.


@dataclass(eq=False)
class ReplicaSeat:
    """One machine's place in the group. It outlives each replica that fills it."""

    index: int
    replica: "Replica | None" = None
    failures: int = 0  # Replicas in a row that have ended here before they applied an entry.
    dissents: int = 0
    backoff: Timer = NO_TIMER
    is_barred: bool = False
    is_cut_off: bool = False  # It stays empty while its machine cannot reach another replica.
    env: dict[str, str] = field(default_factory=dict)


class Lag(NamedTuple):
    entry: int  # The entry that it lacks, or the last one that the copy includes.
    source: "Replica"
    pending: Pending


@dataclass(eq=False)
class Replica:
    server: Server
    host: Host
    seat: ReplicaSeat
    admitted_at: int | None = None
    is_copy: bool = False  # Whether it got its objects from another, and did not build them.
    copy: int | None = None  # The number of the copy that it is still fetching.
    lags: deque[Lag] = field(default_factory=deque)

    @property
    def is_reachable(self) -> bool:
        is_up = self.server.is_connected and self.server.address is not None
        return is_up and not (self.is_gone or self.host.is_suspected)

    @property
    def is_gone(self) -> bool:
        return self.server.end is not None

    @property
    def is_current(self) -> bool:
        return self.admitted_at is not None and not (self.lags or self.is_gone)

    @property
    def is_ready(self) -> bool:
        return self.is_current and self.is_reachable

    @property
    def address(self) -> str:
        assert self.server.address is not None
        return self.server.address


def machine_of(host: Host) -> Hashable:
    return host.offer.machine or host.id


class Members:
    """Owns the seats and the replicas in them. The oldest replica comes first in `all`."""

    def __init__(
        self, scheduler: Scheduler, servers: Servers, staffing: Staffing, directory: Directory
    ) -> None:
        self.all: list[Replica] = []
        self.by_server: dict[int, Replica] = {}
        self.seats: dict[Hashable, ReplicaSeat] = {}
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._servers = servers
        self._staffing = staffing
        self._directory = directory
        self._indexes = itertools.count()

    @property
    def admitted(self) -> list[Replica]:
        return [each for each in self.all if each.admitted_at is not None and not each.is_gone]

    @property
    def ready(self) -> list[Replica]:
        return [each for each in self.all if each.is_ready]

    @property
    def has_ready(self) -> bool:
        return any(each.is_ready for each in self.all)

    def update(self) -> None:
        """Take in what the replicas have answered, and replace those that have ended."""
        has_ready = self.has_ready
        for replica in self.all:
            self._catch_up(replica)
            sources = [lag.source for lag in replica.lags]
            if any(each.is_gone or (has_ready and not each.is_reachable) for each in sources):
                self.replace(replica, "has lost the replica that it was copying from")
            elif len(replica.server.requests) > MAX_BEHIND and has_ready and not replica.is_ready:
                self.replace(replica, "fell too far behind the other replicas")
        for replica in [each for each in self.all if each.is_gone]:
            self._vacate(replica)
        self._fill_seats()

    def admit(self, last_entry: int, has_objects: bool) -> None:
        """The caller makes sure that no entry is undecided, and that no step is being added up."""
        busy = Counter(each.lags[0].source for each in self.all if each.copy is not None)
        for replica in self.all:
            if replica.admitted_at is not None or not replica.is_reachable:
                continue
            if not has_objects:
                self._servers.send(replica.server, CopyState(0, 0, None, {}, last_entry))
            elif source := next((each for each in reversed(self.ready) if not busy[each]), None):
                busy[source], replica.is_copy = 1, True
                replica.copy, recipes = replica.server.id, self._directory.recipes_on(REPLICATED)
                self._servers.send(source.server, ShareState(0, replica.copy))
                copy = CopyState(0, replica.copy, source.address, recipes, last_entry)
                replica.lags.append(
                    Lag(last_entry, source, self._servers.send(replica.server, copy))
                )
            else:
                continue
            replica.admitted_at, replica.server.is_admitted = last_entry, True

    def let_go_of_leaving(self) -> None:
        """A host that has had notice can end once its replica has, if that is not needed."""
        leaving = [each for each in self.all if each.host.is_leaving and not each.host.workers]
        if leaving and any(not each.host.is_leaving for each in self.ready):
            is_copied = {lag.source for each in self.all for lag in each.lags}
            for replica in leaving:
                if replica not in is_copied:
                    self.replace(replica, "has left with its host")

    def replace(self, replica: Replica, cause: str, *, is_its_fault: bool = False) -> None:
        if not replica.is_gone:
            replica.seat.failures -= not is_its_fault  # `_vacate` counts every end.
            self._servers.lose(replica.server, cause)

    def fail(self, replica: Replica, reply: Reply) -> None:
        """It has failed at something that is possible, as the others show."""
        assert reply.failure is not None
        if reply.failure.kind in (MemoryError.__name__, MissingDevice.__name__):
            replica.seat.failures = START_TRIES
        self.replace(replica, f"failed with {failures.summary(reply.failure)}", is_its_fault=True)

    def start_afresh(self) -> None:
        """The state is lost, so nothing that any replica has is of use."""
        for replica in self.all:
            self.replace(replica, "had not caught up when the last current replica was lost")
        for seat in self.seats.values():
            seat.is_barred, seat.is_cut_off, seat.failures = False, False, 0

    def _catch_up(self, replica: Replica) -> None:
        while replica.lags and not replica.is_gone and (reply := replica.lags[0].pending.reply):
            if reply.failure is not None and not reply.is_partial:
                self.fail(replica, reply)
                return
            self._release_copy(replica)
            replica.lags.popleft()
            if not replica.lags:
                self._effects.log("replica_caught_up", host=replica.host.offer.host)

    def _release_copy(self, replica: Replica) -> None:
        if replica.copy is not None and not (source := replica.lags[0].source).is_gone:
            self._servers.send(source.server, ReleaseState(0, replica.copy))
        replica.copy = None

    def _vacate(self, replica: Replica) -> None:
        self._release_copy(replica)
        self.all.remove(replica)
        del self.by_server[replica.server.id]
        seat, host = replica.seat, replica.host
        seat.replica, seat.failures = None, seat.failures + 1
        is_spare = self.has_ready or seat.is_barred
        if seat.failures >= START_TRIES and is_spare and host.id in self._staffing.hosts:
            seat.is_barred = True
            self._effects.log("replica_given_up", WARNING, host=host.offer.host)
            self._effects.warn(
                f"host {host.offer.host} keeps no replica from now on, and its workers use another "
                f"host's. Its last one {replica.server.end}"
            )
        elif seat.failures > 1:
            pause = FIRST_BACKOFF * 2 ** min(seat.failures - 2, START_TRIES)
            seat.backoff = self._timers.after(pause, self._servers.note_news)

    def _fill_seats(self) -> None:
        hosts = {
            machine_of(each): each for each in self._staffing.hosts.values() if each.takes_replica
        }
        for machine in [
            key for key, seat in self.seats.items() if not (seat.replica or key in hosts)
        ]:
            del self.seats[machine]
        for machine, host in hosts.items():
            if machine not in self.seats:
                self.seats[machine] = ReplicaSeat(next(self._indexes))
            seat = self.seats[machine]
            if not (seat.replica or seat.is_barred or seat.is_cut_off or seat.backoff.is_running):
                server = self._servers.start(host, seat.index, seat.env, is_replica=True)
                seat.replica = self.by_server[server.id] = Replica(server, host, seat)
                self.all.append(seat.replica)
