"""Servers, the requests that are with them, and the fences that keep old writers out."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from logging import WARNING

from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Host
from coordinator.core.queue import ClosureQueue
from coordinator.core.settings import Settings
from workers.errors import ServerLost
from workers.wire import failures
from workers.wire.messages import Directory, Fence, Kill, Message, Reply, Request, Settled, Spawn

RELEASE_SECONDS = 0.005  # settled closures are gathered this long before servers hear of them


@dataclass(eq=False, slots=True)
class Pending:
    request: Request | None  # until it is sent
    reply: Reply | None = None


@dataclass(eq=False, slots=True)
class Server:
    id: int
    index: int
    deadline: float  # to start, and later to confirm a fence
    host: Host | None = None
    pid: int | None = None
    is_connected: bool = False
    address: str | None = None
    confirmed: int = 0
    requests: dict[int, Pending] = field(default_factory=dict)

    @property
    def state(self) -> str:
        return "starting" if self.address is None else "serving"


class Servers:
    """A server starts when it is first asked for something, and so does its replacement."""

    def __init__(
        self,
        effects: Effects,
        settings: Settings,
        ids: Iterator[int],
        fleet: Fleet,
        queue: ClosureQueue,
    ) -> None:
        self.by_id: dict[int, Server] = {}
        self.by_index: dict[int, Server] = {}
        self.fences = 1
        self._effects = effects
        self._settings = settings
        self._ids = ids
        self._fleet = fleet
        self._queue = queue
        self._banned: list[int] = []
        self._numbers = itertools.count()
        self._release_at = math.inf

    def ask(self, index: int, make: Callable[[int], Request], now: float) -> Pending:
        """Send the request that `make` builds around a number."""
        if (server := self.by_index.get(index)) is None:
            deadline = self._effects.tick_by(now + self._settings.start_timeout)
            server = Server(next(self._ids), index, deadline)
            self.by_id[server.id] = self.by_index[index] = server
            self.place()
        request = make(next(self._numbers))
        pending = server.requests[request.number] = Pending(request)
        if server.is_connected:
            self._send(server, pending)
        return pending

    def broadcast(self, message: Message) -> None:
        for server in self.by_id.values():
            if server.is_connected:
                self._effects.send(server.id, message)

    def place(self) -> None:
        """Prefer hosts that are there for servers alone, and then spread out."""
        hosts = [
            h for h in self._fleet.hosts.values() if h.offer.takes_servers and not h.is_leaving
        ]
        for server in self.by_id.values():
            if server.host is None and hosts:
                server.host = min(
                    hosts, key=lambda h: (h.offer.workers != 0, len(h.processes) - h.workers)
                )
                server.host.processes.add(server.id)
                self._effects.send(server.host.id, Spawn(server.id, True, {}, self._fleet.size))

    def connected(self, server: Server) -> None:
        server.is_connected = True
        if self._queue.just_settled is None:
            self._queue.just_settled = []
        self._effects.send(server.id, self._fence(self._banned.copy()))
        for pending in server.requests.values():
            self._send(server, pending)

    def listening(self, server: Server, address: str) -> None:
        server.address = address
        self._effects.note("server_ready", server=server.index, pid=server.pid)
        self._fleet.broadcast(self.directory())

    def directory(self) -> Directory:
        servers = self.by_id.values()
        return Directory({each.index: (each.id, each.address) for each in servers if each.address})

    def replied(self, server: Server, reply: Reply) -> None:
        server.requests.pop(reply.number).reply = reply

    def fence(self, now: float, ban: int | None = None) -> int:
        """Announce the current generation, and `ban`. Returns a number for `have_confirmed`."""
        banned = [] if ban is None else [ban]
        self._banned += banned
        self.fences += 1
        self.broadcast(self._fence(banned))
        for server in self.by_id.values():
            if server.is_connected and server.deadline == math.inf:
                server.deadline = self._effects.tick_by(now + self._settings.server_timeout)
        return self.fences

    def fenced(self, server: Server, number: int, now: float) -> None:
        server.confirmed = number
        is_current = number == self.fences
        server.deadline = math.inf if is_current else now + self._settings.server_timeout
        self._effects.tick_by(server.deadline)

    def have_confirmed(self, number: int) -> bool:
        # One that is not connected yet will start with the latest fence.
        return all(each.confirmed >= number for each in self.by_id.values() if each.is_connected)

    def release_settled(self, now: float) -> None:
        if not (settled := self._queue.just_settled):
            return
        if self._release_at == math.inf:
            self._release_at = now + RELEASE_SECONDS
        if self._effects.is_due(self._release_at, now):
            self.broadcast(Settled(settled))
            self._queue.just_settled, self._release_at = [], math.inf

    def lose(self, server: Server, cause: str, *, on_purpose: bool = False) -> None:
        del self.by_id[server.id], self.by_index[server.index]
        self._effects.hang_up(server.id)
        if server.host is not None:
            self._effects.send(server.host.id, Kill(server.id, cause))
        if not on_purpose:
            self._effects.note(
                "server_lost", WARNING, server=server.index, pid=server.pid, cause=cause
            )
        problem = f"server {server.index} {cause}. Restore a checkpoint to bring its objects back."
        for number, pending in server.requests.items():
            pending.reply = Reply(number, failure=failures.capture(ServerLost(problem)))
        self._fleet.broadcast(self.directory())

    def tick(self, now: float, lateness: float) -> None:
        for server in list(self.by_id.values()):
            server.deadline += lateness
            if not self._effects.is_due(server.deadline, now):
                continue
            if server.confirmed:
                limit = self._settings.server_timeout
                self.lose(server, f"did not answer within `server_timeout` ({limit:g} s)")
            else:
                limit = self._settings.start_timeout
                self.lose(server, f"found no host within `start_timeout` ({limit:g} s)")

    def _fence(self, banned: list[int]) -> Fence:
        return Fence(self.fences, self._settings.run, self._queue.generation, banned)

    def _send(self, server: Server, pending: Pending) -> None:
        assert pending.request is not None
        self._effects.send(server.id, pending.request)
        pending.request = None
