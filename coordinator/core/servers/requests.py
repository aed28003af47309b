"""Servers, the requests that are with them, and the fences that keep old writers out.

A *numbered* server has the only copy of the objects that live at its index. The others are
replicas, which `replicas` looks after, or are about to take over from a numbered one.

A *fence* tells every server the current generation, and perhaps a worker that is now banned. Once
a server has confirmed it, no write of an older generation or of that worker will be applied there.
Closures never write to a replica, so nothing waits for one to confirm a fence.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from logging import WARNING

from coordinator.core.closure import Closure
from coordinator.core.effects import Pending
from coordinator.core.records import Host
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.directory import Directory
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing
from coordinator.core.timers import NO_TIMER, Timer
from coordinator.core.watchdog import WARN_SECONDS
from workers.common.errors import ServerLost
from workers.wire.protocol.base import Message, Reply, Request, Stop
from workers.wire.protocol.replicas import Forfeit, Roster
from workers.wire.protocol.server import Fence, Invoke, Received, Settled
from workers.wire.protocol.steps import Accept
from workers.wire.protocol.supervisor import Kill, Spawn
from workers.wire.protocol.worker import Address, ServerAddresses
from workers.wire.serialization import failures

RELEASE_SECONDS = 0.005  # Settled closures are gathered for this long before servers are told.

_ROUTINE = Accept, Forfeit, Roster  # Nothing waits for the replies to these.


@dataclass(eq=False, slots=True)
class Server:
    id: int
    index: int
    is_replica: bool = False
    lineage: int = 0  # The id of the first server that had its objects.
    end: str | None = None  # What has become of it, once it is gone.
    failed_moves: int = 0
    is_pinned: bool = False  # Once a move has failed, only its host's notice brings another.
    held_back: list[Pending] | None = None  # The requests that wait while it is being moved.
    deadline: Timer = NO_TIMER  # It must start, confirm a fence or dial again by this.
    host: Host | None = None
    pid: int | None = None
    is_connected: bool = False
    has_connected: bool = False  # From then on it may hold state, and may let workers in.
    is_admitted: bool = False  # A replica that may be the last copy has no deadline of its own.
    address: str | None = None
    confirmed: int = 0  # The last fence that it has confirmed.
    early_replies: list[Reply] = field(default_factory=list)  # They came before `Listening` did.
    requests: OrderedDict[int, Pending] = field(default_factory=OrderedDict)

    @property
    def is_remote(self) -> bool:
        return self.host is not None and self.host.offer.is_remote

    @property
    def label(self) -> str:
        return f"{'replica' if self.is_replica else 'server'} {self.index}"

    @property
    def state(self) -> str:
        return "starting" if self.address is None else "serving"


class Servers:
    """Owns the servers. Each starts when it is first asked for something, as does a replacement."""

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        ids: Iterator[int],
        staffing: Staffing,
        directory: Directory,
    ) -> None:
        self.by_id: dict[int, Server] = {}
        self.edits = 0  # It rises with each change to the state that a checkpoint would undo.
        self.lacks_hosts = False  # Whether a server has waited in vain, and no host has come since.
        self.has_news = False  # Whether anything has happened that may concern the replicas.
        # Of each of these groups of requests to replicas, only a failure or the last reply is news.
        # Otherwise every host would be looked at for every host's reply.
        self.awaited: list[set[Pending]] = []
        self.may_be_misplaced = False  # Whether a numbered server may have a better host.
        self._by_index: dict[int, Server] = {}
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._fleet, self._queue = scheduler.fleet, scheduler.queue
        self._settings, self._threads = settings, scheduler.batches.threads
        self._ids = ids
        self._staffing = staffing
        self._directory = directory
        self._fences = self._awaited_fence = 1
        self._banned: list[int] = []
        self._numbers = itertools.count()
        self._settled: list[int] = []

    @property
    def numbered(self) -> list[Server]:
        return [*self._by_index.values()]

    def note_news(self) -> None:
        self.has_news = True

    # Requests

    def ask(self, index: int, request: Request) -> Pending:
        if (server := self._by_index.get(index)) is None:
            server = Server(next(self._ids), index)
            self.by_id[server.id] = self._by_index[index] = server
            server.lineage = server.id
            self._set_deadline(server)
            patience = min(WARN_SECONDS, self._settings.start_timeout / 2)
            self._timers.after(patience, partial(self._warn_of_wait, server))
            self.place()
        self._directory.follow(request)
        if server.held_back is None:
            return self.send(server, request)
        server.held_back.append(pending := Pending(request))
        return pending

    def send(self, server: Server, request: Request, pending: Pending | None = None) -> Pending:
        request.number = next(self._numbers)
        pending = server.requests[request.number] = pending or Pending(request)
        if server.is_connected and server.end is None:
            self._effects.send(server.id, request)
        return pending

    def has_started(self, index: int) -> bool:
        return index in self._by_index and self._by_index[index].has_connected

    def notify(self, index: int | None, request: Request) -> None:
        """Send a request whose answer nobody needs. No server is started for it."""
        self._directory.follow(request)
        if index is not None and index in self._by_index:
            self.ask(index, request)

    def replied(self, server: Server, reply: Reply) -> None:
        if server.address is None:  # Workers must know the address before they get the handle.
            server.early_replies.append(reply)
            return
        pending = server.requests.pop(reply.number, None)
        if pending is not None and server.is_replica:
            group = next((each for each in self.awaited if pending in each), set())
            group.discard(pending)
            is_routine = bool(group) or isinstance(pending.request, _ROUTINE)
            self.has_news |= reply.failure is not None or not is_routine
            pending.request, pending.reply = None, reply
        elif pending is not None and not isinstance(pending.request, _ROUTINE):
            is_edit = isinstance(pending.request, Invoke) and pending.request.is_edit
            self.edits += is_edit and reply.failure is None
            self._effects.answer(pending, reply)
        if server.is_remote:
            self._effects.send(server.id, Received(next(iter(server.requests), reply.number + 1)))

    def release(self, settled: Sequence[Closure]) -> None:
        """Soon tell the servers that they need not remember these closures' writes."""
        if not self._settled:
            self._timers.after(RELEASE_SECONDS, self._send_settled)
        self._settled += [closure.number for closure in settled]

    # A server's life

    def place(self) -> None:
        """A host has come or has had notice, or a server needs a host."""
        self.has_news = self.may_be_misplaced = True
        self.lacks_hosts = self.lacks_hosts and self.best_host() is None
        for server in [each for each in self.numbered if each.host is None]:
            if (host := self.best_host()) is not None:
                self._spawn(server, host, {})
            if self._settings.host_timeout is not None:
                self._set_deadline(server)

    def best_host(self) -> Host | None:
        willing = (host for host in self._staffing.hosts.values() if host.takes_servers)
        return min(willing, key=lambda host: (host.is_suspected, self.load_of(host)), default=None)

    def load_of(self, host: Host) -> tuple[bool, int]:
        """Hosts that are there for servers alone come first, and then servers spread out."""
        servers = [self.by_id[id] for id in host.processes if id in self.by_id]
        count = sum(not each.is_replica and each.held_back is None for each in servers)
        return host.offer.workers != 0, count

    def start(
        self, host: Host, index: int, env: dict[str, str], is_replica: bool = False
    ) -> Server:
        """Start a replica, or the successor of a numbered server."""
        server = Server(next(self._ids), index, is_replica)
        self.by_id[server.id] = server
        limit = self._settings.start_timeout
        cause = f"did not start within `start_timeout` ({limit:g} s)"
        server.deadline = self._timers.after(limit, partial(self.lose, server, cause))
        self._spawn(server, host, env)
        return server

    def hand_over(self, old: Server, new: Server) -> None:
        """A move has ended. If it has failed, the two are the same."""
        held_back, old.held_back = old.held_back or [], None
        if new is not old:
            self._by_index[old.index], new.lineage = new, old.lineage
            host = new.host and new.host.offer.host
            self._effects.log("server_moved", server=old.index, host=host)
            self._stop(old, "has handed its objects to another server")
            self._fleet.broadcast(self.addresses())
        for pending in held_back:
            assert pending.request is not None
            self.send(new, pending.request, pending)

    def _spawn(self, server: Server, host: Host, env: dict[str, str]) -> None:
        server.host = host
        hosts = self._staffing.hosts.values() if server.is_replica else [host]
        self._threads.fix_for_servers(hosts, self._staffing.size)
        host.processes.add(server.id)
        self._effects.send(
            host.id, Spawn(server.id, True, env, self._staffing.size, label=server.label)
        )

    def _set_deadline(self, server: Server) -> None:
        server.deadline.stop()
        limit, _ = self._settings.limit_for(server.host is not None)
        server.deadline = self._timers.after(limit, partial(self._give_up_start, server))

    def _warn_of_wait(self, server: Server) -> None:
        if server.host is None and server.id in self.by_id:
            warning = (
                f"server {server.index} is waiting for a host that takes servers, and will fail "
                f"after {self._settings.limit_for(has_host=False)[1]}. Start one with "
                "`coordinator server`."
            )
            self._staffing.warn_unless_hosts_are_due(partial(self._effects.warn, warning))

    def _give_up_start(self, server: Server) -> None:
        self.lacks_hosts = server.host is None
        _, within = self._settings.limit_for(server.host is not None)
        self.lose(server, f"found no host within {within}")

    def place_again(self, server: Server) -> None:
        """Its host has gone before it could start, so it has nothing to lose."""
        if self._by_index.get(server.index) is not server:
            self.lose(server, "lost its host before it had started")
            return
        del self.by_id[server.id]
        server.id, server.host, server.pid = next(self._ids), None, None
        self.by_id[server.id] = server
        self.place()

    def connected(self, server: Server) -> None:
        server.is_connected = server.has_connected = True
        greeting, self.has_news = self._fence(self._banned.copy()), True
        greeting.is_greeting, greeting.patience = True, self._settings.server_timeout
        greeting.cut_seconds = self._settings.cut_seconds
        self._effects.send(server.id, greeting)
        for pending in server.requests.values():
            assert pending.request is not None
            self._effects.send(server.id, pending.request)

    def disconnected(self, server: Server) -> None:
        """A server on another machine will dial again, unless its supervisor says it has died."""
        server.is_connected, self.has_news = False, True
        if not server.is_remote:
            self.lose(server, "died, or its connection broke")
        elif not server.is_admitted:
            self._expect_answer(server)

    def listening(self, server: Server, address: str) -> None:
        if server.address is None:
            server.address, self.has_news = address, True
            if self._by_index.get(server.index) is server:
                self.may_be_misplaced = True
                self._effects.log("server_ready", server=server.index, pid=server.pid)
                self._fleet.broadcast(self.addresses())
            for reply in server.early_replies:
                self.replied(server, reply)
            server.early_replies = []

    def addresses(self) -> ServerAddresses:
        servers = self._by_index.items()
        return ServerAddresses(
            {
                at: Address(each.id, each.address, each.lineage)
                for at, each in servers
                if each.address
            }
        )

    def lose(self, server: Server, cause: str) -> None:
        kind = "replica" if server.is_replica else "server"
        fields = {kind: server.index, "pid": server.pid, "cause": cause}
        self._effects.log(f"{kind}_lost", WARNING, **fields)
        self._kill(server, cause)
        self._remove(server, cause)

    def close(self) -> None:
        for server in list(self.by_id.values()):
            self._stop(server, "was closed with the coordinator")

    def _stop(self, server: Server, cause: str) -> None:
        """Tell the server to stop. If it has not ended after `grace`, it is killed."""
        if server.is_connected:
            self._effects.send(server.id, Stop())
            self._timers.after(self._settings.grace, partial(self._kill, server, cause))
        else:
            self._kill(server, cause)
        self._remove(server, cause)

    def _kill(self, server: Server, cause: str) -> None:
        if server.host is not None:
            self._effects.send(server.host.id, Kill(server.id, cause))

    def _remove(self, server: Server, cause: str) -> None:
        del self.by_id[server.id]
        server.end, self.has_news = cause, True
        server.deadline.stop()
        self._effects.hang_up(server.id)
        problem = f"{server.label} {cause}. Restore a checkpoint to bring its objects back."
        failure = failures.capture(ServerLost(problem))
        for pending in [*server.requests.values(), *(server.held_back or ())]:
            self._effects.answer(pending, Reply(0, failure=copy.copy(failure)))
        if self._by_index.get(server.index) is server:
            del self._by_index[server.index]
            self._directory.lose(server.index)
            self._fleet.broadcast(self.addresses())

    # Fences

    def fence(self, ban: int | None = None, *, is_awaited: bool = True) -> int:
        """Announce the current generation, and `ban`. Returns a number for `have_confirmed`.

        A server gets a deadline only if something waits for its answer. A resize does not.
        """
        banned = [] if ban is None else [ban]
        self._banned += banned
        self._fences += 1
        self._broadcast(self._fence(banned))
        if is_awaited:
            self._awaited_fence = self._fences
            for server in self._by_index.values():
                if server.has_connected:
                    self._expect_answer(server)
        return self._fences

    def ping(self, servers: Iterable[Server]) -> int:
        """Returns the number that each of them will confirm, between two of its requests."""
        self._fences += 1
        for server in servers:
            if server.is_connected:
                self._effects.send(server.id, self._fence([]))
        return self._fences

    def fenced(self, server: Server, number: int) -> None:
        server.confirmed = number
        server.deadline.stop()
        if number < self._awaited_fence and not server.is_replica:
            self._expect_answer(server)

    def have_confirmed(self, number: int) -> bool:
        # A server that has yet to connect will start with the latest fence.
        servers = self._by_index.values()
        return all(each.confirmed >= number for each in servers if each.has_connected)

    def _fence(self, banned: list[int]) -> Fence:
        fence = Fence(self._fences, self._settings.run_id, self._queue.generation, banned)
        fence.threads = self._threads.server
        return fence

    def _expect_answer(self, server: Server) -> None:
        if not server.deadline.is_running:
            limit = self._settings.server_timeout
            cause = f"did not answer within `server_timeout` ({limit:g} s)"
            server.deadline = self._timers.after(limit, partial(self.lose, server, cause))

    def _send_settled(self) -> None:
        self._broadcast(Settled(self._settled))
        self._settled = []

    def _broadcast(self, message: Message) -> None:
        for server in self.by_id.values():
            if server.is_connected and not server.is_replica:
                self._effects.send(server.id, message)
