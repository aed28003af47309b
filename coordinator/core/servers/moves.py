"""Moving a server's objects to another host, when its own has had notice or has too many servers.

A successor is started there, and copies the objects straight from the old server. Meanwhile the
caller keeps closures and steps from running, and the script's requests are held back. If the move
fails, the old server carries on.
"""

from dataclasses import dataclass
from logging import WARNING

from coordinator.core.effects import Effects, Pending
from coordinator.core.records import Host
from coordinator.core.servers.directory import Directory
from coordinator.core.servers.requests import Server, Servers
from workers.wire.protocol.replicas import CopyState, ReleaseState, ShareState
from workers.wire.serialization import failures

MAX_FAILED_MOVES = 3  # After this many, a server stays even on a host that has had notice.


@dataclass(eq=False)
class _Move:
    old: Server
    new: Server
    copying: Pending

    @property
    def has_ended(self) -> bool:
        """A good copy also waits for word from its supervisor, whose host may be about to go."""
        new, reply = self.new, self.copying.reply
        is_heard = new.pid is not None and not (new.host and new.host.is_suspected)
        return bool(self.old.end or (reply and (reply.failure or new.end or is_heard)))


class Moves:
    def __init__(self, effects: Effects, servers: Servers, directory: Directory) -> None:
        self._effects = effects
        self._servers = servers
        self._directory = directory
        self._moves: list[_Move] = []

    @property
    def are_under_way(self) -> bool:
        return bool(self._moves)

    def are_due(self) -> bool:
        if self._servers.may_be_misplaced:
            self._servers.may_be_misplaced = any(map(self._better_host, self._servers.numbered))
        return self._servers.may_be_misplaced

    def start(self) -> None:
        servers = self._servers
        for old in servers.numbered:
            if (host := self._better_host(old)) is not None:
                new = servers.start(host, old.index, {})
                recipes = self._directory.recipes_on(old.index)
                share = ShareState(0, new.id, is_handover=True, must_be_whole=not _must_go(old))
                servers.send(old, share)
                copying = servers.send(new, CopyState(0, new.id, old.address, recipes))
                old.held_back = []
                self._moves.append(_Move(old, new, copying))

    def advance(self) -> None:
        for move in [each for each in self._moves if each.has_ended]:
            self._moves.remove(move)
            old, new, reply = move.old, move.new, move.copying.reply
            if reply is not None and reply.failure is None and not (new.end or old.end):
                self._servers.hand_over(old, new)
                continue
            if new.end is None:
                self._servers.lose(new, "could not take over")
            if old.end is None and reply is not None:
                self._servers.send(old, ReleaseState(0, new.id))
                self._servers.hand_over(old, old)
                why = failures.summary(reply.failure) if reply.failure else new.end
                self._effects.log("server_not_moved", WARNING, server=old.index, cause=why)
                old.failed_moves += _must_go(old)
                old.is_pinned = True
                if _must_go(old):
                    self._effects.warn(f"server {old.index} could not leave its host: {why}")

    def _better_host(self, server: Server) -> Host | None:
        if server.host is None or server.address is None or server.failed_moves >= MAX_FAILED_MOVES:
            return None
        if (best := self._servers.best_host()) is None:
            return None
        has_workers, count = self._servers.load_of(server.host)
        is_better = self._servers.load_of(best) < (has_workers, count - 1) and not best.is_suspected
        return best if _must_go(server) or (is_better and not server.is_pinned) else None


def _must_go(server: Server) -> bool:
    return server.host is not None and server.host.is_leaving
