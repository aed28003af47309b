"""Servers, the requests that are with them, and the fences that keep old writers out."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from logging import WARNING

from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Host
from coordinator.core.queue import ClosureQueue
from coordinator.core.settings import Settings
from workers.errors import ServerLost
from workers.wire import failures
from workers.wire.messages import (
    Directory,
    Drop,
    Fence,
    Kill,
    Message,
    Received,
    Reply,
    Request,
    Settled,
    Spawn,
)

RELEASE_SECONDS = 0.005  # settled closures are gathered this long before servers hear of them


@dataclass(eq=False, slots=True)
class Pending:
    request: Request | None  # until it is answered, since a reset may lose it
    reply: Reply | None = None


@dataclass(eq=False, slots=True)
class Server:
    id: int
    index: int
    deadline: float  # to start, and later to confirm a fence or to dial again
    host: Host | None = None
    pid: int | None = None
    is_connected: bool = False
    has_connected: bool = False  # from then on it may hold state, and admit writers
    address: str | None = None
    confirmed: int = 0
    early_replies: list[Reply] = field(default_factory=list)  # that have overtaken its address
    requests: dict[int, Pending] = field(default_factory=dict)

    @property
    def is_remote(self) -> bool:
        return self.host is not None and self.host.offer.is_remote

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
        self.fences = self._awaited_fence = 1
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
            self._effects.send(server.id, request)
        return pending

    def drop(self, index: int, handle: int, now: float) -> None:
        if index in self.by_index:
            self.ask(index, partial(Drop, handle=handle), now)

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
                spawn = Spawn(server.id, True, {}, self._fleet.size, label=f"server {server.index}")
                self._effects.send(server.host.id, spawn)

    def place_again(self, server: Server) -> None:
        """Its host has gone before it could start, so it has nothing to lose."""
        del self.by_id[server.id]
        server.id, server.host, server.pid = next(self._ids), None, None
        self.by_id[server.id] = server
        self.place()

    def connected(self, server: Server) -> None:
        server.is_connected = server.has_connected = True
        if self._queue.just_settled is None:
            self._queue.just_settled = []
        self._effects.send(server.id, self._fence(self._banned.copy(), is_greeting=True))
        for pending in server.requests.values():
            assert pending.request is not None
            self._effects.send(server.id, pending.request)

    def disconnected(self, server: Server, now: float) -> None:
        """One on another machine will dial again, unless its supervisor says that it has died."""
        server.is_connected = False
        if server.is_remote:
            self._expect_answer(server, now)
        else:
            self.lose(server, "died, or its connection broke")

    def listening(self, server: Server, address: str) -> None:
        if server.address is None:
            server.address = address
            self._effects.note("server_ready", server=server.index, pid=server.pid)
            self._fleet.broadcast(self.directory())
            for reply in server.early_replies:
                self.replied(server, reply)
            server.early_replies = []

    def directory(self) -> Directory:
        servers = self.by_id.values()
        return Directory({each.index: (each.id, each.address) for each in servers if each.address})

    def replied(self, server: Server, reply: Reply) -> None:
        if server.address is None:  # Workers must know the address before they get the handle.
            server.early_replies.append(reply)
            return
        if (pending := server.requests.pop(reply.number, None)) is not None:
            pending.request, pending.reply = None, reply
        if server.is_remote:
            self._effects.send(server.id, Received(next(iter(server.requests), reply.number + 1)))

    def fence(self, now: float, ban: int | None = None, *, is_awaited: bool = True) -> int:
        """Announce the current generation, and `ban`. Returns a number for `have_confirmed`.

        A server is hurried only if something waits for it, which a resize does not.
        """
        banned = [] if ban is None else [ban]
        self._banned += banned
        self.fences += 1
        self.broadcast(self._fence(banned))
        if is_awaited:
            self._awaited_fence = self.fences
            for server in self.by_id.values():
                if server.has_connected:
                    self._expect_answer(server, now)
        return self.fences

    def fenced(self, server: Server, number: int, now: float) -> None:
        server.confirmed, server.deadline = number, math.inf
        if number < self._awaited_fence:
            self._expect_answer(server, now)

    def have_confirmed(self, number: int) -> bool:
        # One that has yet to connect will start with the latest fence.
        return all(each.confirmed >= number for each in self.by_id.values() if each.has_connected)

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

    def tick(self, now: float) -> None:
        for server in list(self.by_id.values()):
            if not self._effects.is_due(server.deadline, now):
                continue
            if server.has_connected:
                limit = self._settings.server_timeout
                self.lose(server, f"did not answer within `server_timeout` ({limit:g} s)")
            else:
                limit = self._settings.start_timeout
                self.lose(server, f"found no host within `start_timeout` ({limit:g} s)")

    def _expect_answer(self, server: Server, now: float) -> None:
        if server.deadline == math.inf:
            server.deadline = self._effects.tick_by(now + self._settings.server_timeout)

    def _fence(self, banned: list[int], *, is_greeting: bool = False) -> Fence:
        return Fence(self.fences, self._settings.run, self._queue.generation, banned, is_greeting)
