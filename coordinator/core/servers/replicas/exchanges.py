"""Which replica holds each rank's contributions, and having the replicas add up a step.

The *roster* has the replicas within reach that are current, or that lag by one step and so will
be by the time it matters. They are told of it ahead of time, so that they can begin an exchange
during the backward pass. If one drops out, the rest get a new roster and start again. If it held
ranks, those are *missing*, and the loop of steps first runs them again.
"""

import itertools
from dataclasses import dataclass, field

from coordinator.core.effects import Pending
from coordinator.core.servers.replicas.members import Members, Replica
from coordinator.core.servers.requests import Servers
from workers.wire.protocol.base import Reply
from workers.wire.protocol.replicas import Forfeit, Reduce, Roster
from workers.wire.protocol.steps import Accept


@dataclass(eq=False)
class Reduction:
    round: int
    members: dict[Replica, Pending] = field(default_factory=dict)


class Exchanges:
    def __init__(self, servers: Servers, members: Members) -> None:
        self.open: Reduction | None = None  # It lasts until its step is applied or dropped.
        self._servers = servers
        self._members = members
        # For each round, the ranks that each replica holds. Those under None have been lost.
        self._held: dict[int, dict[Replica | None, list[int]]] = {}
        self._checked: set[int] = set()  # The rounds that are known to miss no rank.
        self._roster: list[Replica] | None = None  # There is none until steps are expected.
        self._versions = itertools.count()
        self._last_reduced = -1  # The last round that this roster has been asked for.

    def expect_steps(self) -> None:
        if self._roster is None:
            self._roster, self._servers.has_news = [], True

    def review(self) -> None:
        """Something has happened to the replicas."""
        self._checked.clear()
        if self._roster is not None and self.open is None and self._members.has_ready:
            self._call_up(is_afresh=False)

    def accept(self, accept: Accept, rank: int, holder: int) -> None:
        round, replica = accept.round, self._members.by_server.get(holder)
        self._held.setdefault(round, {}).setdefault(replica, []).append(rank)
        if not (replica and self._can_take_part(replica)):
            self._checked.discard(round)
        if replica is not None and not replica.is_gone:
            self._servers.send(replica.server, accept)

    def take_missing(self, round: int) -> list[int]:
        """The ranks that must run again. While no replica is within reach, one may yet return."""
        if round in self._checked:
            return []
        self._checked.add(round)
        held, missing = self._held.get(round, {}), []
        unusable = [each for each in held if not (each and self._can_take_part(each))]
        for replica in unusable if unusable and self._members.has_ready else ():
            missing += held.pop(replica)
            if replica is not None and not replica.is_gone:
                self._servers.send(replica.server, Forfeit(0, round))
        return sorted(missing)

    def discard(self, below: int) -> None:
        self._held = {round: each for round, each in self._held.items() if round >= below}
        self.open = None

    def advance(self, exchange: Reduction) -> Reply | None:
        """The reply to `PrepareStep`, once there is one. It is empty if ranks are missing."""
        if not self._members.has_ready:
            return None
        holders = self._held.get(exchange.round, {})
        if not all(each and self._can_take_part(each) for each in holders):
            return Reply(0)
        if not (exchange.members and all(map(self._can_take_part, exchange.members))):
            self._start(exchange)
        replies = [each.reply for each in exchange.members.values()]
        # A member that has failed offers no total, so the others would wait for ever.
        failed = next((each for each in replies if each and each.failure), None)
        self._servers.awaited.append({each for each in exchange.members.values() if not each.reply})
        return failed or (replies[0] if all(replies) else None)

    def _can_take_part(self, replica: Replica) -> bool:
        is_near = (
            replica.admitted_at is not None and replica.copy is None and len(replica.lags) <= 1
        )
        return is_near and replica.is_reachable

    def _start(self, exchange: Reduction) -> None:
        roster = self._call_up(is_afresh=exchange.round <= self._last_reduced)
        self._last_reduced = exchange.round
        exchange.members = {
            each: self._servers.send(each.server, Reduce(0, exchange.round)) for each in roster
        }

    def _call_up(self, is_afresh: bool) -> list[Replica]:
        roster = [*filter(self._can_take_part, self._members.all)]
        if is_afresh or roster != self._roster:
            self._roster, self._last_reduced, version = roster, -1, next(self._versions)
            addresses = [each.address for each in roster]
            shares = shares_of([each.host.offer.workers == 0 for each in roster])
            for place, each in enumerate(roster):
                self._servers.send(each.server, Roster(0, version, addresses, shares, place))
        return roster


def shares_of(are_spare: list[bool]) -> list[float]:
    """How much of the adding each member does, so that the busiest link carries the least.

    A *spare* host has no workers, and so no gradient of its own to send. But it is a replica, and
    must get every total. So it takes over only as much as brings its link level with the others.
    """
    members, spare = len(are_spare), sum(are_spare)
    if not (busy := members - spare) or not spare:
        return [1.0] * members
    # In gradients, a busy host with the share b sends 1 + b (members - 2). A spare one with the
    # share s sends s (members - 1), and receives 1 + s (busy - 1).
    others = spare * (members - 2)
    by_sending = (busy + members - 2) / (busy * (members - 1) + others)
    by_receiving = (members - 2) / (busy * (busy - 1) + others) if members > 2 else 1.0
    share = min(by_sending, by_receiving)
    return [share if each else max(1 - spare * share, 0.0) / busy for each in are_spare]
