"""A server's connections to other servers, which are of the same kind as those that workers use.

Asking twice does no harm. So after a broken connection, the asker simply dials and asks again.
A connection that has fallen silent counts as broken. The coordinator hears of dials that fail,
and decides which of the two servers goes.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from workers.common.machine import limits
from workers.process.system import System
from workers.process.uplink import REDIAL_SECONDS
from workers.wire.protocol.base import REPORTS, Message, Reply, Request, Unreachable
from workers.wire.protocol.replicas import Posted
from workers.wire.serialization import failures
from workers.wire.transport.link import Link
from workers.wire.transport.network import Network
from workers.wire.transport.poller import Connection, Poller

Send = Callable[[Any], object]


@dataclass
class Deadlines:
    """The coordinator's greeting fills these in, for all of a server's connections."""

    report: Callable[[Unreachable], object]  # Any thread may call it.
    cut_seconds: float = 0.0
    patience: float = 0.0


@dataclass(eq=False)
class Question:
    """It stays open until it is withdrawn, so it may get many answers."""

    address: str
    request: Request
    on_answer: Send
    on_unreachable: Send | None = None  # It gets a failed `Reply` once our patience has run out.


@dataclass(eq=False)
class _Peer:
    address: str
    connection: Connection | None = None
    is_dialling: bool = False
    tried_seconds: float = 0.0  # For this long it has been dialled in vain, since its last answer.
    reported_seconds: float = 0.0  # That time, as it was at the last report.
    asked: list[Question] = field(default_factory=list)


class Peers:
    """Owns a connection to each server that has an open question from this one."""

    def __init__(
        self, poller: Poller, network: Network, system: System, deadlines: Deadlines
    ) -> None:
        self._deadlines = deadlines
        self._poller = poller
        self._network = network
        self._system = system
        self._peers: dict[str, _Peer] = {}
        self._numbers = itertools.count()

    def ask(self, question: Question) -> None:
        peer = self._peers.setdefault(question.address, _Peer(question.address))
        peer.asked.append(question)
        self._send(peer, question)
        self._dial(peer)

    def withdraw(self, question: Question) -> None:
        (peer := self._peers[question.address]).asked.remove(question)
        if not peer.asked:
            if peer.connection is not None:
                peer.connection.close()
            self._on_close(peer)

    def break_silent(self) -> None:
        for peer in list(self._peers.values()):
            if peer.connection and peer.connection.link.silence() > self._deadlines.cut_seconds:
                peer.connection.close()
                self._on_close(peer)

    def _send(self, peer: _Peer, question: Question) -> None:
        question.request.number = next(self._numbers)
        if peer.connection is not None:
            peer.connection.send(question.request)

    def _on_answer(self, peer: _Peer, answer: Message) -> None:
        assert isinstance(answer, Reply | Posted)
        peer.tried_seconds = peer.reported_seconds = 0.0
        for question in [each for each in peer.asked if each.request.number == answer.number]:
            question.on_answer(answer)

    def _on_close(self, peer: _Peer) -> None:
        peer.connection = None
        if peer.asked:
            self._on_dial(peer, None, REDIAL_SECONDS, "the connection broke")
        elif not peer.is_dialling:
            del self._peers[peer.address]

    def _dial(self, peer: _Peer, pause: float = 0.0) -> None:
        """It takes a thread, as a dial can wait for seconds."""

        def dial() -> None:
            began, link, problem = self._system.now(), None, ""
            time.sleep(pause)
            try:
                link = self._network.dial(peer.address)
            except TimeoutError:  # It is there, but busy in a long method.
                began = self._system.now()
            except OSError as error:
                problem = limits.explain(error)
            # Any more than a dial can take was a pause of this process.
            seconds = min(self._system.now() - began, self._deadlines.patience / 4)
            self._poller.call_soon(partial(dialled, link, seconds, problem))

        def dialled(link: Link | None, seconds: float, problem: str) -> None:
            peer.is_dialling = False
            self._on_dial(peer, link, seconds, problem)

        if peer.connection is None and not peer.is_dialling:
            peer.is_dialling = True
            self._system.start_thread(dial)

    def _on_dial(self, peer: _Peer, link: Link | None, seconds: float, problem: str) -> None:
        if link is not None:
            on_answer, on_close = partial(self._on_answer, peer), partial(self._on_close, peer)
            peer.connection = self._poller.attach(link, on_answer, on_close)
            for question in peer.asked:
                self._send(peer, question)
            if not peer.asked:
                peer.connection.close()
                self._on_close(peer)
            return
        peer.tried_seconds += seconds
        if not peer.asked:
            self._on_close(peer)
            return
        self._dial(peer, REDIAL_SECONDS)
        if peer.tried_seconds - peer.reported_seconds > self._deadlines.cut_seconds / REPORTS:
            peer.reported_seconds = peer.tried_seconds
            self._deadlines.report(Unreachable(peer.address, problem))
        if peer.tried_seconds > self._deadlines.patience:
            error = ConnectionError(f"the server at {peer.address} could not be reached: {problem}")
            for question in list(peer.asked):
                if question.on_unreachable is not None:
                    question.on_unreachable(Reply(0, failure=failures.capture(error)))
