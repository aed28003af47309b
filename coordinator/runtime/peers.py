"""The open links, by the core's ids. Everything here runs under the runtime's lock."""

import os
import socket
from collections.abc import Callable
from functools import partial

from coordinator.core.machine import Machine
from coordinator.runtime.output import show
from workers.wire.link import Link
from workers.wire.messages import Configure, Exited, Message, Offer, Output, Reply, Spawned
from workers.wire.switchboard import Line, Switchboard


class Peers:
    def __init__(self, machine: Machine, board: Switchboard, configure: Configure) -> None:
        self.now = 0.0
        self.tap: Callable[[int, Message], object] | None = None  # sees the workers' traffic
        self.awaited: dict[int, dict[int, Reply]] = {}  # by request: where a host's reply goes
        self._machine = machine
        self._board = board
        self.configure = configure
        self._lines: dict[int, Line] = {}
        self._on_close: dict[int, Callable[[], object]] = {}

    def add_host(
        self,
        link: Link,
        on_close: Callable[[], object] = lambda: None,
        on_join: Callable[[], object] = lambda: None,
    ) -> int:
        """Returns its id. `on_close` runs before anything is retried, whichever side hangs up."""

        def receive(id: int, message: Message) -> None:
            self._from_host(id, message)
            if isinstance(message, Offer) and message.failure is None:
                on_join()

        id = next(self._machine.ids)
        self._on_close[id] = on_close
        self._attach(id, link, receive).send(self.configure)
        return id

    def add_process(self, id: int, link: Link) -> None:
        if self._machine.expects(id):
            self._attach(id, link, self._from_process)
            self._machine.connected(id)
        else:
            link.close()

    def send_all(self) -> None:
        effects = self._machine.effects
        sends, effects.sends = effects.sends, []
        for id, message in sends:
            if (line := self._lines.get(id)) is None:
                continue
            if message is None:
                self._drop(id)
                continue
            if self.tap is not None:
                self.tap(id, message)
            line.send(message)

    def close(self) -> None:
        self._on_close.clear()
        for id in list(self._lines):
            self._drop(id)

    def _attach(self, id: int, link: Link, receive: Callable[[int, Message], None]) -> Line:
        line = self._board.attach(link, partial(receive, id), partial(self._closed, id))
        self._lines[id] = line
        return line

    def _from_process(self, id: int, message: Message) -> None:
        if self.tap is not None:
            self.tap(id, message)
        self._machine.receive(id, message, self.now)

    def _from_host(self, id: int, message: Message) -> None:
        match message:
            case Output():
                self._machine.effects.calls.append(partial(show, self._label(message.id), message))
            case Reply(number) if number in self.awaited:
                self.awaited[number][id] = message
            case Exited(id=gone) if gone in self._lines:
                self._lines[gone].read_to_end()  # its last answer counts
        self._machine.receive(id, message, self.now)
        if isinstance(message, Spawned) and message.link is not None:
            self.add_process(message.id, Link(socket.socket(fileno=os.dup(message.link.fd))))

    def _label(self, id: int) -> str:
        if (worker := self._machine.fleet.workers.get(id)) is not None:
            return f"worker {worker.slot.index}"
        server = self._machine.servers.by_id.get(id)
        return "server" if server is None else f"server {server.index}"

    def _closed(self, id: int) -> None:
        self._drop(id)
        self._machine.disconnected(id, self.now)

    def _drop(self, id: int) -> None:
        self._lines.pop(id).close()
        if (on_close := self._on_close.pop(id, None)) is not None:
            on_close()
