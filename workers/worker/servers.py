"""A worker's connections to the servers.

A broken connection says nothing about the server. So the worker dials again and sends the same
request, which the server's ledger recognizes by its number. Only the coordinator says that a server
is lost, or that another one has its objects now. The coordinator hears of dials that fail, and
may then give this worker another replica, or its closure another worker.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from workers.common.errors import Interrupted, ServerLost
from workers.common.machine import limits
from workers.common.remote.methods import Sharing
from workers.common.waiting.cancellation import raise_if_cancelled
from workers.process.interrupts import InterruptGuard
from workers.process.system import System
from workers.wire.memory.segments import LOST
from workers.wire.protocol.base import REPORTS, Reply, Request, Unreachable
from workers.wire.protocol.server import Invoke, Stamp
from workers.wire.protocol.worker import REPLICATED, Address, Start, Warn
from workers.wire.serialization.failures import rebuild
from workers.wire.serialization.payloads import unpack
from workers.wire.transport.link import Link, LinkClosed
from workers.wire.transport.network import Network
from workers.worker.attempts import Attempt, Attempts
from workers.worker.link import CoordinatorLink
from workers.worker.waiting import POLL_SECONDS

# One try counts for at most this long against `server_timeout`. Any more was a pause of our own.
MAX_SECONDS_A_TRY = 10.0


class Outgoing(NamedTuple):
    """A request for a hosted object. It is numbered when it is sent."""

    handle: int
    name: str
    request: Request


class _Moved(Exception):
    """The objects that a request is for are now to be found on another server."""


class ServerConnections:
    """One exchange runs at a time. A cancel may give up on a read, but a write is seen through,
    so that nothing is still writing when the closure counts as stopped.
    """

    def __init__(
        self,
        start: Start,
        worker_id: int,
        link: CoordinatorLink,
        attempts: Attempts,
        guard: InterruptGuard,
        network: Network,
        system: System,
    ) -> None:
        self.are_remote = not link.is_local
        self._start, self._worker_id = start, worker_id
        self._coordinator = link
        self._attempts = attempts
        self._guard = guard
        self._network = network
        self._system = system
        self.holder = 0  # The id of the replica that has taken the last contributions.
        self._links: dict[int, Link] = {}  # The keys are the servers' ids.
        self._numbers = itertools.count()
        self._lock = system.lock()
        self._is_writing = self._is_disowned = False
        self._report_at = 0.0
        self.network_seconds = 0.0  # The running micro-batch's wait for other hosts' servers.

    def home(self, handle: int) -> int:
        return self._coordinator.homes[handle]

    def stamp(self, owner: Attempt | None) -> Stamp:
        generation, closure = (
            (0, None) if owner is None else (owner.batch.generation, owner.closure)
        )
        return Stamp(self._start.run_id, self._worker_id, generation, closure, 0)

    def exchange(
        self, outgoing: list[Outgoing], owner: Attempt | None, is_write: bool
    ) -> list[Any]:
        """Send the requests, and return their results or raise the first error."""
        if self._is_disowned:
            raise RuntimeError("a handle does not work in a process that a closure has forked")
        with self._guard:
            with self._lock:
                # This is set before the check, so `finish_write` either sees it or has come first.
                self._is_writing = is_write and bool(outgoing)
                try:
                    if self._is_writing and owner is not None:
                        owner.require_running(f"this call to {outgoing[0].name!r}")
                    replies = self._exchange(outgoing, owner)
                finally:
                    self._is_writing = False
            values = [_value_of(reply) for reply in replies if reply.value is not None]
        if len(values) == len(outgoing):
            return values
        for reply in replies:
            if reply.failure is not None:
                raise rebuild(reply.failure)
        if owner is not None and not owner.has_ended:
            self._guard.consume()
        raise Interrupted("the closure was cancelled during a call to a server")

    def post(self, outgoing: Outgoing) -> None:
        """Send a request that has no reply. It is dropped if there is no connection for it yet."""
        with self._lock:
            server = self._coordinator.servers.get(self.home(outgoing.handle))
            if server is not None and (link := self._links.get(server.id)) is not None:
                outgoing.request.number = next(self._numbers)
                link.send(outgoing.request)

    def finish_write(self) -> None:
        """Wait for a write that another thread of an ended attempt has on its way."""
        if self._is_writing:
            with self._lock:
                pass

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def disown(self) -> None:
        self.close()
        self._is_disowned = True

    def _exchange(self, outgoing: list[Outgoing], owner: Attempt | None) -> list[Reply]:
        """A reply is missing or empty if the closure has been cancelled."""
        by_index: dict[int, list[Outgoing]] = {}
        for each in outgoing:
            by_index.setdefault(self._coordinator.homes[each.handle], []).append(each)
        if REPLICATED in by_index:
            self._coordinator.poll()  # There may be news that our replica has fallen behind.
        servers, began = {}, self._system.now()
        for index, its_own in by_index.items():
            servers[index] = self._server_of(its_own[0])
        for index, its_own in by_index.items():
            self._begin(servers[index], index, its_own, owner)
        replies: dict[int, Reply] = {}  # Replies to abandoned reads land here too.
        for index, its_own in by_index.items():
            while True:
                try:
                    self._collect(servers[index], its_own, owner, replies)
                    break
                except _Moved:
                    self._attempts.restart_timeout(owner)
                    servers[index] = self._server_of(its_own[0])
                    self._begin(servers[index], index, its_own, owner)
        if self._network.is_remote and self._is_any_far(servers.values()):
            self.network_seconds += self._system.now() - began
        if REPLICATED in servers and self._is_writing:
            self.holder = servers[REPLICATED].id
        return [replies[each.request.number] for each in outgoing if each.request.number in replies]

    def _is_any_far(self, servers: Iterable[Address]) -> bool:
        return any(not self._links[each.id].is_local for each in servers if each.id in self._links)

    def _begin(
        self, server: Address, index: int, outgoing: list[Outgoing], owner: Attempt | None
    ) -> None:
        for _, _, request in outgoing:
            request.number = next(self._numbers)
            if index == REPLICATED and isinstance(request, Invoke):
                request.after = self._coordinator.version
        try:
            self._send(server, outgoing, owner)
        except _Moved:  # Collecting finds that out again.
            return

    def _send(self, server: Address, outgoing: list[Outgoing], owner: Attempt | None) -> None:
        link = self._links.get(server.id) or self._dial(server, outgoing[0], owner)
        if link is not None:
            for each in outgoing:
                link.send(each.request)

    def _collect(
        self,
        server: Address,
        outgoing: list[Outgoing],
        owner: Attempt | None,
        replies: dict[int, Reply],
    ) -> None:
        remote, broke_at, waited = outgoing[-1], None, 0.0
        numbers = {each.request.number for each in outgoing}
        while not replies.keys() >= numbers:
            if (link := self._links.get(server.id)) is None:
                if not self._gives_up():
                    raise _Moved  # Or else dialling would have gone on.
                return
            is_silent = False
            if not self._system.wait_for(link, POLL_SECONDS):
                self._coordinator.poll()
                self._require_alive(server, remote)
                if self._gives_up():
                    return
                if link.silence() <= self._start.cut_seconds:
                    continue
                is_silent = True
            try:
                if is_silent:
                    raise LinkClosed("its machine does not answer")
                link.flush()
                for reply in link.receive() or ():
                    assert isinstance(reply, Reply)
                    replies[reply.number] = reply
                    for text in reply.warnings:
                        self._coordinator.send(Warn(text))
                    for text in reply.logs:
                        self._coordinator.send(Warn(text, is_for_log=True))
            except LinkClosed as error:
                self._links.pop(server.id).close()
                before, broke_at = broke_at, self._system.now()
                if before is not None:
                    waited += min(broke_at - before, MAX_SECONDS_A_TRY)
                    self._pause(server, remote, waited, str(error), owner)
                unanswered = [each for each in outgoing if each.request.number not in replies]
                self._send(server, unanswered, owner)

    def _dial(self, server: Address, remote: Outgoing, owner: Attempt | None) -> Link | None:
        """None if the closure is cancelled meanwhile, and was only going to read."""
        for gone in self._links.keys() - {each.id for each in self._coordinator.servers.values()}:
            self._links.pop(gone).close()
        waited = 0.0
        while True:
            self._require_alive(server, remote)
            began = self._system.now()
            try:
                link = self._network.dial(server.address)
            except TimeoutError:  # It is there, but busy in a long method.
                self._coordinator.poll()
            except OSError as error:
                self._pause(server, remote, waited, limits.explain(error), owner)
                waited += min(self._system.now() - began, MAX_SECONDS_A_TRY)
            else:
                link.socket.setblocking(False)
                self._links[server.id] = link
                return link
            if self._gives_up():
                return None

    def _pause(
        self, server: Address, remote: Outgoing, waited: float, problem: str, owner: Attempt | None
    ) -> None:
        """Listen to the coordinator for a moment before the next try, if there is to be one."""
        if waited > (limit := self._start.server_timeout):
            raise ServerLost(
                f"worker {self._start.index} could not reach {remote.name!r} on "
                f"{self._name(remote, 'a')} within `server_timeout` ({limit:g} s): {problem}"
            )
        if (now := self._system.now()) >= self._report_at:
            self._report_at = now + self._start.cut_seconds / REPORTS
            self._coordinator.send(Unreachable(server.address, problem))
        self._attempts.restart_timeout(owner)
        self._coordinator.poll(POLL_SECONDS)

    def _gives_up(self) -> bool:
        if self._is_writing:
            return False
        raise_if_cancelled()
        return self._guard.is_pending()

    def _server_of(self, remote: Outgoing) -> Address:
        if (
            server := self._coordinator.servers.get(self._coordinator.homes[remote.handle])
        ) is None:
            raise self._lost(remote)
        return server

    def _require_alive(self, server: Address, remote: Outgoing) -> None:
        if (now := self._server_of(remote)).lineage != server.lineage:
            raise self._lost(remote)
        if now.id != server.id:
            raise _Moved

    def _name(self, remote: Outgoing, which: str) -> str:
        index = self.home(remote.handle)
        return f"{which} replica" if index == REPLICATED else f"server {index}"

    def _lost(self, remote: Outgoing) -> ServerLost:
        return ServerLost(
            f"{self._name(remote, 'the last')} was lost, and {remote.name!r} with it. Restore a "
            "checkpoint to bring every object back."
        )


def _value_of(reply: Reply) -> Any:
    value = unpack(reply.value or b"")
    if not reply.descriptors:
        return value
    return Sharing(value, [it if it and it.fd != LOST else None for it in reply.descriptors])
