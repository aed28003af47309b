"""The numbered changes that every replica applies, and the check that they all end up the same.

The coordinator is the one sequencer, and one entry is open at a time. It is *decided* when all
replicas that are current and within reach have answered. Their answers carry digests of the state.
The commonest one stands, and any replica that has another is replaced, then or when it catches up.
A copy may lack what no digest shows, so young copies cannot outvote the replicas before them.

A write by the script goes to all replicas at once, since each can apply it alone. A step goes first
to those that have its totals, and to the rest only when it is decided. So if all of the first are
lost meanwhile, the rest are still current, and the step can be done again.
"""

from collections import Counter, deque
from dataclasses import dataclass
from logging import WARNING

import msgspec

from coordinator.core.effects import Pending
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.directory import Directory
from coordinator.core.servers.replicas.members import Lag, Members, Replica
from coordinator.core.servers.requests import Servers
from workers.common.errors import CoordinatorError
from workers.wire.protocol.base import Reply
from workers.wire.protocol.replicas import Change, Entry
from workers.wire.serialization import failures

# A host's replicas may differ this often, each within this many entries of its start.
MAX_DISSENTS, SOON_ENTRIES = 3, 100

_CAUSES = (
    "Its methods must not read the clock, the host or unseeded random numbers, nor keep state in "
    "closures or globals, and a @read_only method must change nothing."
)
_KERNELS = ["default", "avx2", "avx512"]  # A CPU that can run one of these can run those before it.


@dataclass(eq=False)
class _Open:
    entry: Entry
    sent: dict[Replica, Pending]
    awaited: list[Replica]


class Log:
    def __init__(
        self, scheduler: Scheduler, servers: Servers, members: Members, directory: Directory
    ) -> None:
        self.last = 0
        self._effects, self._queue = scheduler.effects, scheduler.queue
        self._servers = servers
        self._members = members
        self._directory = directory
        self._open: _Open | None = None
        # For each replica that was not waited for: the entries, its answers and the right answers.
        self._unchecked: dict[Replica, deque[tuple[int, Pending, Reply]]] = {}

    def append(self, change: Change, prepared: list[Replica] | None = None) -> None:
        """For a step, `prepared` are the replicas that have its totals."""
        admitted, self.last = self._members.admitted, self.last + 1
        entry = Entry(0, self.last, change, wants_digests=len(admitted) > 1)
        behind = [each.lags[0].entry for each in admitted if each.lags]
        if prepared is not None and (behind or len(prepared) < len(admitted)):
            entry.keep_from = min(behind, default=self.last)
        sent = {
            each: self._send(each, entry) for each in (admitted if prepared is None else prepared)
        }
        self._open = _Open(entry, sent, prepared or self._members.ready)

    def decide(self) -> Reply | None:
        """The open entry's outcome, if it has one. It is empty if nobody who had it is left."""
        assert self._open is not None
        entry, sent = self._open.entry, self._open.sent
        alive = {replica: each for replica, each in sent.items() if not replica.is_gone}
        votes = {replica: each.reply for replica, each in alive.items() if each.reply}
        silent = {
            sent[each] for each in self._open.awaited if each.is_reachable and each not in votes
        }
        if alive and (silent or not votes):
            self._servers.awaited.append(silent)
            return None
        self._open = None
        if not votes:
            return Reply(0)
        counts = Counter(map(_outcome, votes.values()))
        proven = Counter(_outcome(reply) for each, reply in votes.items() if self._is_proven(each))

        def standing(replica: Replica) -> tuple[bool, int, int, bool]:
            outcome = _outcome(votes[replica])
            has_succeeded = not votes[replica].failure
            return has_succeeded, proven[outcome], counts[outcome], replica.is_reachable

        winner = max(votes, key=standing)
        for replica in self._members.admitted:
            if replica not in sent:
                late = msgspec.structs.replace(entry, source=winner.address)
                sent[replica] = self._send(replica, late)
                replica.lags.append(Lag(entry.index, winner, sent[replica]))
            right = msgspec.structs.replace(votes[winner], value=None)
            self._unchecked.setdefault(replica, deque()).append((entry.index, sent[replica], right))
        self.check()
        return votes[winner]

    def check(self) -> None:
        """Replace each replica whose answer to a decided entry is not the one that stands."""
        for replica, unchecked in list(self._unchecked.items()):
            while unchecked and not replica.is_gone and (reply := unchecked[0][1].reply):
                index, _, right = unchecked.popleft()
                if _outcome(reply) == _outcome(right):
                    replica.seat.failures = 0
                elif reply.failure is not None and right.failure is None:
                    self._members.fail(replica, reply)
                else:
                    self._dissent(replica, index, reply, right)
            if replica.is_gone or not unchecked:
                del self._unchecked[replica]

    def forget(self) -> None:
        self._open = None

    def _is_proven(self, replica: Replica) -> bool:
        return not replica.is_copy or self.last - (replica.admitted_at or 0) > SOON_ENTRIES

    def _send(self, replica: Replica, entry: Entry) -> Pending:
        return self._servers.send(replica.server, msgspec.structs.replace(entry))

    def _dissent(self, replica: Replica, index: int, reply: Reply, right: Reply) -> None:
        seat, host = replica.seat, replica.host.offer.host
        differing = {each for each, _ in reply.digests.items() ^ right.digests.items()}
        names = ", ".join(repr(self._directory.name_of(each)) for each in sorted(differing))
        is_again = index - (replica.admitted_at or 0) <= SOON_ENTRIES
        seat.dissents = seat.dissents * is_again + 1
        self._effects.log("replica_differed", WARNING, host=host, objects=names)
        self._members.replace(replica, "differed from the other replicas")
        causes, has_other_kernels = _CAUSES, reply.kernels != right.kernels
        if has_other_kernels and {reply.kernels, right.kernels} <= {*_KERNELS}:
            lowest = min(str(reply.kernels), str(right.kernels), key=_KERNELS.index)
            seat.env = {"ATEN_CPU_CAPABILITY": lowest}
            causes = f"The hosts' CPUs differ, so open the coordinator with `env={seat.env}`."
        problem = f"the replica of {names or 'an object'} on host {host} differed from the others"
        if seat.dissents < MAX_DISSENTS:
            self._effects.warn(f"{problem}, and starts again from one of them. {causes}")
            return
        seat.is_barred = True
        if has_other_kernels:  # The objects' methods are not to blame, so the run goes on.
            self._effects.warn(f"{problem}, so that host keeps none from now on. {causes}")
            return
        error = CoordinatorError(f"{problem} {MAX_DISSENTS} times in a row. {causes}")
        self._queue.cancel_all(failures.capture(error))


def _outcome(reply: Reply) -> tuple[object, ...]:
    return reply.failure and reply.failure.kind, *sorted(reply.digests.items())
