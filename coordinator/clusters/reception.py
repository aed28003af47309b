"""The coordinator's TCP port: who is let in, and when a host's stay is over.

Each caller is heard on a thread of the doorman's. Whatever touches the core is a job for the loop.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from coordinator.clusters import sources, versions
from coordinator.logs import log
from workers import limits
from workers.supervisor.route import FETCH_SECONDS
from workers.wire import admission, tcp
from workers.wire.admission import Attach, Fetch, Goodbye, Join, Note, Resume, Sources, Welcome
from workers.wire.credentials import Credentials
from workers.wire.handshake import Channel, Doorman, Refused
from workers.wire.link import Link
from workers.wire.messages import Leaving

if TYPE_CHECKING:
    from coordinator.runtime.loop import Runtime

NOTE_SECONDS = 1.0  # never waited for in practice: an idle lifeline has room for a note


@dataclass(eq=False)
class Stay:
    """A host, from its `Join` until the core gives it up."""

    ticket: bytes
    label: str
    lifeline: Channel | None = None  # None after a reset, until the host resumes
    host: int | None = None  # the core's id, once the supervisor has called
    has_started: bool = False
    # For each process that dials twice, the first connection while it waits for the second.
    halves: dict[int | None, tuple[Attach, Link]] = field(default_factory=dict)


class Reception:
    def __init__(self, address: tcp.Address, credentials: Credentials) -> None:
        try:
            self._listener = tcp.listen(address)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise OSError(
                error.errno,
                f"cannot listen on {address}: {cause}. Choose a port that is free (0 picks one) "
                "and an address of this machine.",
            ) from None
        self.address = tcp.Address(address.host, self._listener.getsockname()[1])
        self.stays: dict[bytes, Stay] = {}  # by ticket
        self.labels_seen: set[str] = set()
        self._credentials = credentials
        self._doorman = Doorman(self._listener, self._hear, lambda heard: self._answer(*heard))
        self._sent: dict[str, Sources] = {}  # so that all hosts get the same, whatever is edited
        self._warned: set[str] = set()
        self._lock = threading.Lock()  # against `close`
        self._in_transit: set[Channel] | None = set()  # on their way to the loop; None if closed

    def start(self, runtime: "Runtime") -> None:
        """A job for the loop."""
        self._runtime = runtime
        runtime.board.watch(self._listener, self._doorman.accept)

    def end(self, stay: Stay, goodbye: Goodbye | None) -> None:
        """A job for the loop. Without a goodbye, the host will call again."""
        if self.stays.pop(stay.ticket, None) is not None:
            self._cut(stay, goodbye)
            for _, link in stay.halves.values():
                link.close()

    def dismiss(self, labels: list[str], count: int) -> dict[str, bool]:
        """A job for the loop: let up to `count` of these hosts go, if they hold no process.

        Returns their labels, and whether each had joined and so has been told.
        """
        machine, stays = self._runtime.machine, {each.label: each for each in self.stays.values()}
        gone = dict.fromkeys([label for label in labels if label not in stays][:count], False)
        for stay in (stays[label] for label in labels if label in stays):
            host = machine.fleet.hosts.get(stay.host or 0)
            if len(gone) < count and host is not None and not host.processes:
                machine.receive(host.id, Leaving(), self._runtime.now)
                self.end(stay, Goodbye())
                gone[stay.label] = True
        return gone

    def close(self) -> None:
        self._listener.close()
        self._doorman.turn_away()
        with self._lock:
            in_transit, self._in_transit = self._in_transit, None
        for channel in in_transit or ():
            _hang_up(channel, Goodbye())
        while self.stays:
            stay = self.stays.popitem()[1]
            if stay.lifeline is not None:
                _hang_up(stay.lifeline, Goodbye())
            for _, link in stay.halves.values():
                link.close()

    # On the doorman's threads

    def _hear(self, sock: socket.socket) -> tuple[Channel, Note]:
        peer = sock.getpeername()[0]
        try:
            channel = tcp.hear(sock, self._credentials)
            return channel, admission.hear(channel, Join, Resume, Attach, Fetch)
        except Refused as error:
            log.warning("connection_refused", peer=peer, cause=str(error))
            raise

    def _answer(self, channel: Channel, note: Note) -> None:
        match note:
            case Attach():
                self._hand_over(channel, partial(self._attach, channel, note))
            case Fetch(ticket, module):
                found = self._sources(module) if ticket in self.stays else Sources()
                with channel.socket, suppress(OSError):
                    channel.allow(FETCH_SECONDS)
                    admission.say(channel, found)
            case Resume(ticket):
                self._hand_over(channel, partial(self._resume, channel, ticket))
            case Join() if limits.is_near_limit(channel.socket.fileno()):
                self._warn("files", f"Hosts are kept waiting: {limits.out_of_files()}.")
                _hang_up(channel, None)
            case Join():
                self._vet(channel, note)

    def _sources(self, module: str) -> Sources:
        found = self._sent.get(module) or sources.sources(module)
        return self._sent.setdefault(module, found) if found.files else found

    def _vet(self, channel: Channel, join: Join) -> None:
        ours = admission.versions()
        if problem := versions.conflict(ours, join):
            self._warn(problem, f"A host was turned away: {problem}")
            _hang_up(channel, Goodbye(problem))
            return
        if found := versions.differences(ours, join.versions):
            self._warn(found, f"Host {join.host} has {found}. Results and pickles may differ.")
        self._hand_over(channel, partial(self._welcome, channel, join, sources.own_modules()))

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._runtime.post(partial(self._runtime.effects.warn, text))

    def _hand_over(self, channel: Channel, job: Callable[[], object]) -> None:
        def take() -> None:
            if self._in_transit is not None and not self._runtime.machine.is_finished:
                self._in_transit.remove(channel)
                job()

        with self._lock:
            if self._in_transit is None:
                _hang_up(channel, Goodbye())
                return
            self._in_transit.add(channel)
        self._runtime.post(take)

    # Jobs for the loop

    def _welcome(self, lifeline: Channel, join: Join, own_modules: list[str]) -> None:
        if (previous := self.stays.get(join.previous)) is not None:
            self.end(previous, None)
            self._runtime.machine.give_up_host(previous.host or 0, self._runtime.now)
        stay = Stay(os.urandom(16), join.label)
        self.stays[stay.ticket] = stay
        self.labels_seen.add(stay.label)
        self._hold(stay, lifeline, own_modules)

    def _resume(self, lifeline: Channel, ticket: bytes) -> None:
        if (stay := self.stays.get(ticket)) is None:
            _hang_up(lifeline, Goodbye())
        else:
            self._cut(stay, None)
            self._hold(stay, lifeline, [])

    def _hold(self, stay: Stay, lifeline: Channel, own_modules: list[str]) -> None:
        def on_break() -> None:
            if stay.lifeline is lifeline:
                (self.end if stay.host is None else self._cut)(stay, None)

        stay.lifeline = lifeline
        # By its number, or the switchboard would close it before we could say goodbye.
        self._runtime.board.watch(lifeline.socket.fileno(), on_break)
        timeout = self._runtime.machine.settings.heartbeat_timeout
        try:
            lifeline.allow(NOTE_SECONDS)
            welcome = Welcome(stay.ticket, timeout, self.address.is_everywhere, own_modules)
            admission.say(lifeline, welcome)
        except OSError:
            on_break()

    def _cut(self, stay: Stay, goodbye: Goodbye | None) -> None:
        lifeline, stay.lifeline = stay.lifeline, None
        if lifeline is not None:
            self._runtime.board.unwatch(lifeline.socket)
            _hang_up(lifeline, goodbye)

    def _attach(self, channel: Channel, attach: Attach) -> None:
        # Ids start afresh in each run, and only the ticket shows that this one is of ours.
        stay, peers = self.stays.get(attach.ticket), self._runtime.peers
        if stay is None:
            channel.socket.close()
        elif not (links := _pair_up(stay, attach, channel.link())):
            return
        elif attach.id is not None:
            peers.add_process(attach.id, links, limits.is_near_limit(channel.socket.fileno()))
        elif stay.host is None:
            on_join = partial(setattr, stay, "has_started", True)
            stay.host = peers.add_host(links, partial(self._lost, stay), on_join)
        else:
            peers.reconnect_host(stay.host, links)

    def _lost(self, stay: Stay) -> None:
        if self._runtime.machine.queue.is_closed:
            self.end(stay, Goodbye())
        elif stay.has_started:
            self.end(stay, None)
        else:  # calling again would only fail the run again
            problem = "this host failed before it was ready, most likely in importing `preload`"
            self.end(stay, Goodbye(f"{problem}. See the coordinator's error, or the output above."))


def _pair_up(stay: Stay, attach: Attach, link: Link) -> list[Link]:
    """A process's links, control first, or none while its other connection has yet to come."""
    if not attach.pair:
        return [link]
    earlier, other = stay.halves.pop(attach.id, (None, None))
    if earlier is not None and other is not None:
        if earlier.pair == attach.pair:
            return [other, link] if attach.is_bulk else [link, other]
        other.close()
    stay.halves[attach.id] = attach, link
    return []


def _hang_up(channel: Channel, goodbye: Goodbye | None) -> None:
    with channel.socket, suppress(OSError):
        if goodbye is not None:
            channel.allow(NOTE_SECONDS)
            admission.say(channel, goodbye)
        channel.socket.shutdown(socket.SHUT_RDWR)  # a fork of the user's may hold it open
