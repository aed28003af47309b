"""Which replicas take part in a save or a restore.

A job's replicas are those that were ready when it began. In a save they all capture the state, and
the first writes the files. If it is lost, the save can start over with the next. In a restore they
all load the files, and one that drops out starts again afterwards from a copy.
"""

import msgspec

from coordinator.core.effects import Pending
from coordinator.core.servers.replicas.members import Members, Replica
from coordinator.core.servers.requests import Servers
from workers.wire.protocol.base import Reply
from workers.wire.protocol.server import AddPiece, Capture, Commit, LoadFile, Rebuild, Stage
from workers.wire.serialization.payloads import pack

Loading = Rebuild | LoadFile | AddPiece | Stage


class Jobs:
    def __init__(self, servers: Servers, members: Members) -> None:
        self._servers = servers
        self._members = members
        self._replicas: dict[int, list[Replica]] = {}

    def replicas(self, job: int) -> list[Replica]:
        return self._replicas.get(job, [])

    def send(self, request: Capture | Loading) -> dict[Replica, Pending]:
        return {
            each: self._servers.send(each.server, msgspec.structs.replace(request))
            for each in self._replicas.setdefault(request.job, self._members.ready)
            if not each.is_gone
        }

    def merge(self, job: int, sent: dict[Replica, Pending]) -> Reply | None:
        """One reply to a request of a restore, once there is one. It is empty if nobody is left."""
        replicas = [each for each in self.replicas(job) if not each.is_gone]
        replicas = [each for each in replicas if each.is_reachable or sent[each].reply] or replicas
        replies = {each: reply for each in replicas if (reply := sent[each].reply)}
        if len(replies) < len(replicas):
            return None
        loaded = {each: reply for each, reply in replies.items() if reply.failure is None}
        if not loaded:
            return next(iter(replies.values()), Reply(0))
        self._replicas[job] = [*loaded]
        first, *others = loaded.values()
        # Only some may see the folder. All are then sent the file, as if none did.
        return first if all(each.value == first.value for each in others) else Reply(0, pack(None))

    def fail_over(self, job: int) -> bool:
        """If the replica that writes a save's files has been lost, let the next one do so."""
        if not ((replicas := self.replicas(job)) and replicas[0].is_gone):
            return False
        self._replicas[job] = [each for each in replicas if not each.is_gone]
        return bool(self._replicas[job])

    def end(self, job: int) -> None:
        if self._replicas.pop(job, None) is not None:
            for replica in self._members.admitted:
                self._servers.send(replica.server, Commit(0, job, []))
