"""The coordinator's TCP port: who is let in, and when a host's session is over.

Each new connection is authenticated on a thread of its own. Whatever touches the core is then
passed to the runtime's loop as a job.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from coordinator.clusters import sources, versions
from coordinator.clusters.gpus import GpuRule
from coordinator.logs import log
from coordinator.runtime.loop import Runtime
from workers.common.machine import limits
from workers.supervisor.route import FETCH_SECONDS
from workers.wire.transport import admission, tcp
from workers.wire.transport.admission import (
    Attach,
    Fetch,
    Goodbye,
    Join,
    Note,
    Resume,
    Sources,
    Welcome,
)
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.handshake import Acceptor, Channel, Refused
from workers.wire.transport.link import Link

# The time limit for sending a note. An idle connection has buffer room, so sends do not wait.
NOTE_SECONDS = 1.0


@dataclass(eq=False)
class HostSession:
    """A host, from its `Join` until the core gives it up."""

    ticket: bytes
    label: str
    keep_alive: Channel | None = None  # None after a connection reset, until the host resumes.
    host: int | None = None  # The core's id for the host, once its supervisor has connected.
    has_started: bool = False
    # Servers and supervisors open two connections. The first waits here for the second.
    halves: dict[int | None, tuple[Attach, Link]] = field(default_factory=dict)


def listen(address: tcp.Address) -> socket.socket:
    try:
        return tcp.listen(address)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(
            error.errno,
            f"cannot listen on {address}: {cause}. Choose a port that is free (0 picks one) "
            "and an address of this machine.",
        ) from None


class Listener:
    """Owns the listening socket and the hosts' sessions."""

    def __init__(
        self, address: tcp.Address, credentials: Credentials, sock: socket.socket | None = None
    ) -> None:
        self._socket = sock or listen(address)
        self.gpu_rule = GpuRule(follows_first_host=False)
        # What the host that has a ticket is told when the coordinator closes.
        self.goodbye: Callable[[bytes], Goodbye] = self._goodbye
        self.address = tcp.Address(address.host, self._socket.getsockname()[1])
        self.sessions: dict[bytes, HostSession] = {}  # Keyed by ticket.
        self.labels_seen: set[str] = set()
        self._credentials = credentials
        self._acceptor = Acceptor(
            self._socket, self._authenticate, lambda accepted: self._answer(*accepted)
        )
        # Every host gets the same sources, even if the files are edited meanwhile.
        self._sent: dict[str, Sources] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()  # Stops `close` from missing a channel in `_in_transit`.
        # Authenticated channels that the loop has yet to take. None once the listener has closed.
        self._in_transit: set[Channel] | None = set()

    def start(self, runtime: Runtime) -> None:
        """Start accepting connections. Call this on the runtime's loop."""
        self._runtime = runtime
        runtime.poller.watch(self._socket, self._acceptor.accept)

    def end(self, session: HostSession, goodbye: Goodbye | None) -> None:
        """End a session, on the runtime's loop. Without a goodbye, the host will dial again."""
        if self.sessions.pop(session.ticket, None) is not None:
            self._close_keep_alive(session, goodbye)
            for _, link in session.halves.values():
                link.close()

    def dismiss(self, labels: list[str], count: int) -> dict[str, bool]:
        """On the runtime's loop, dismiss up to `count` of these hosts that run no process.

        Maps each dismissed label to whether that host had joined, and so was sent a goodbye.
        """
        sessions = {each.label: each for each in self.sessions.values()}
        gone = dict.fromkeys([label for label in labels if label not in sessions][:count], False)
        for session in (sessions[label] for label in labels if label in sessions):
            if len(gone) < count and self._runtime.core.peers.dismiss_host(session.host or 0):
                self.end(session, Goodbye())
                gone[session.label] = True
        return gone

    def close(self) -> None:
        self._socket.close()
        self._acceptor.close_pending()
        with self._lock:
            in_transit, self._in_transit = self._in_transit, None
        for channel in in_transit or ():
            hang_up(channel, self.goodbye(b""))
        while self.sessions:
            session = self.sessions.popitem()[1]
            if session.keep_alive is not None:
                hang_up(session.keep_alive, self.goodbye(session.ticket))
            for _, link in session.halves.values():
                link.close()

    def _goodbye(self, _: bytes) -> Goodbye:
        return Goodbye(has_script_failed=self._runtime.has_script_failed)

    # On the acceptor's threads

    def _authenticate(self, sock: socket.socket) -> tuple[Channel, Note]:
        peer = sock.getpeername()[0]
        try:
            channel = tcp.accept(sock, self._credentials)
            return channel, admission.receive(channel, Join, Resume, Attach, Fetch)
        except Refused as error:
            log.warning("connection_refused", peer=peer, cause=str(error))
            raise

    def _answer(self, channel: Channel, note: Note) -> None:
        match note:
            case Attach():
                self._hand_over(channel, partial(self._attach, channel, note))
            case Fetch(ticket, module):
                found = self._sources(module) if ticket in self.sessions else Sources()
                with channel.socket, suppress(OSError):
                    channel.allow(FETCH_SECONDS)
                    admission.send(channel, found)
            case Resume(ticket):
                self._hand_over(channel, partial(self._resume, channel, ticket))
            case Join() if limits.is_near_limit(channel.socket.fileno()):
                self._warn("files", f"Hosts are kept waiting: {limits.out_of_files()}.")
                hang_up(channel, None)
            case Join():
                self._consider(channel, note)

    def _sources(self, module: str) -> Sources:
        found = self._sent.get(module) or sources.sources(module)
        return self._sent.setdefault(module, found) if found.files else found

    def _consider(self, channel: Channel, join: Join) -> None:
        ours, config = admission.versions(), self._runtime.connections.configure
        if problem := versions.conflict(ours, join) or self.gpu_rule.objection(join, config):
            self._warn(problem, f"A host was turned away: {problem}")
            hang_up(channel, Goodbye(problem))
            return
        if found := versions.differences(ours, join.versions):
            self._warn(found, f"Host {join.host} has {found}. Results and pickles may differ.")
        self._hand_over(channel, partial(self._welcome, channel, join, sources.own_modules()))

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._runtime.call_soon(self._runtime.core.warn, text)

    def _hand_over(self, channel: Channel, job: Callable[[], object]) -> None:
        def take() -> None:
            if self._in_transit is not None and not self._runtime.core.is_finished:
                self._in_transit.remove(channel)
                job()

        with self._lock:
            if self._in_transit is None:
                hang_up(channel, self.goodbye(b""))
                return
            self._in_transit.add(channel)
        self._runtime.call_soon(take)

    # Jobs for the loop

    def _welcome(self, keep_alive: Channel, join: Join, own_modules: list[str]) -> None:
        if (previous := self.sessions.get(join.previous)) is not None:
            self.end(previous, None)
            self._runtime.core.peers.give_up_host(previous.host or 0)
        session = HostSession(os.urandom(16), join.label)
        self.sessions[session.ticket] = session
        self.labels_seen.add(session.label)
        self._keep_open(session, keep_alive, own_modules)

    def _resume(self, keep_alive: Channel, ticket: bytes) -> None:
        if (session := self.sessions.get(ticket)) is None:
            hang_up(keep_alive, Goodbye())
        else:
            self._runtime.core.peers.note_hang_up(session.host or 0, has_hung_up=False)
            self._close_keep_alive(session, None)
            self._keep_open(session, keep_alive, [])

    def _keep_open(self, session: HostSession, keep_alive: Channel, own_modules: list[str]) -> None:
        def on_break() -> None:
            if session.keep_alive is keep_alive:
                if session.host is not None and _has_hung_up(keep_alive):
                    self._runtime.core.peers.note_hang_up(session.host)
                (self.end if session.host is None else self._close_keep_alive)(session, None)

        session.keep_alive = keep_alive
        # Watch the descriptor: the poller closes socket objects, maybe before we say goodbye.
        self._runtime.poller.watch(keep_alive.socket.fileno(), on_break)
        timeout = self._runtime.core.settings.heartbeat_timeout
        try:
            keep_alive.allow(NOTE_SECONDS)
            welcome = Welcome(session.ticket, timeout, self.address.is_everywhere, own_modules)
            admission.send(keep_alive, welcome)
        except OSError:
            on_break()

    def _close_keep_alive(self, session: HostSession, goodbye: Goodbye | None) -> None:
        keep_alive, session.keep_alive = session.keep_alive, None
        if keep_alive is not None:
            self._runtime.poller.unwatch(keep_alive.socket)
            hang_up(keep_alive, goodbye)

    def _attach(self, channel: Channel, attach: Attach) -> None:
        # Peer ids start afresh in each run, so only the ticket shows that the caller is ours.
        session, connections = self.sessions.get(attach.ticket), self._runtime.connections
        if session is None:
            channel.socket.close()
        elif not (links := _pair_up(session, attach, channel.link())):
            return
        elif attach.id is not None:
            connections.add_process(attach.id, links, limits.is_near_limit(channel.socket.fileno()))
        elif session.host is None:
            on_join = partial(setattr, session, "has_started", True)
            session.host = connections.add_host(links, partial(self._lost, session), on_join)
        else:
            connections.reconnect_host(session.host, links)

    def _lost(self, session: HostSession) -> None:
        if self._runtime.core.is_closed:
            self.end(session, self.goodbye(session.ticket))
        elif session.has_started:
            self.end(session, None)
        else:  # If the host dialled again, it would only fail again.
            problem = "this host failed before it was ready, most likely in importing `preload`"
            self.end(
                session, Goodbye(f"{problem}. See the coordinator's error, or the output above.")
            )


def _pair_up(session: HostSession, attach: Attach, link: Link) -> list[Link]:
    """A process's links, control link first. Empty until both of a pair have arrived."""
    if not attach.pair:
        return [link]
    earlier, other = session.halves.pop(attach.id, (None, None))
    if earlier is not None and other is not None:
        if earlier.pair == attach.pair:
            return [other, link] if attach.is_bulk else [link, other]
        other.close()
    session.halves[attach.id] = attach, link
    return []


def _has_hung_up(keep_alive: Channel) -> bool:
    """A host closes this connection only by ending. A network's fault shows as an error."""
    with suppress(OSError):
        keep_alive.socket.setblocking(False)
        return not keep_alive.socket.recv(1)
    return False


def hang_up(channel: Channel, goodbye: Goodbye | None) -> None:
    with channel.socket, suppress(OSError):
        if goodbye is not None:
            channel.allow(NOTE_SECONDS)
            admission.send(channel, goodbye)
        # A fork of the user's process may hold the socket open.
        channel.socket.shutdown(socket.SHUT_RDWR)
