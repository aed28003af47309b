"""The open links, by the core's ids. Everything here runs under the runtime's lock."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from coordinator.core.machine import Machine
from coordinator.runtime.output import show
from workers import limits
from workers.wire.lines import Lines
from workers.wire.link import Link
from workers.wire.messages import Configure, Exited, Message, Offer, Output, Reply, Spawned
from workers.wire.segments import LOST, Descriptor
from workers.wire.switchboard import Switchboard


class Peers:
    def __init__(self, machine: Machine, board: Switchboard, configure: Configure) -> None:
        self.now = 0.0
        self.tap: Callable[[int, Message], object] | None = None  # sees the workers' traffic
        self.awaited: dict[int, dict[int, Reply]] = {}  # by request: where a host's reply goes
        self._machine = machine
        self._board = board
        self.configure = configure
        self._lines: dict[int, Lines] = {}
        self._on_close: dict[int, Callable[[], object]] = {}

    def add_host(
        self,
        links: Sequence[Link],
        on_close: Callable[[], object] = lambda: None,
        on_join: Callable[[], object] = lambda: None,
    ) -> int:
        """Returns its id. `on_close` runs when it is given up, before anything is retried."""

        def receive(id: int, message: Message) -> None:
            self._from_host(id, message)
            if isinstance(message, Offer) and message.failure is None:
                on_join()

        id = next(self._machine.ids)
        self._on_close[id] = on_close
        self._attach(id, links, receive).send(self.configure)
        return id

    def reconnect_host(self, id: int, links: Sequence[Link]) -> None:
        if id in self._lines:  # The host saw the break first.
            self._closed(id)
        if self._machine.awaits_host(id):
            self._attach(id, links, self._from_host).send(self.configure)
        else:
            _close(links)

    def add_process(self, id: int, links: Sequence[Link], is_crowded: bool = False) -> None:
        """`is_crowded` says that few descriptors are left. Those are kept for servers."""
        machine = self._machine
        if id in self._lines:
            self._closed(id)
        if is_crowded and id in machine.fleet.workers:
            machine.refuse(id, _crowded())
        elif machine.expects(id):
            self._attach(id, links, self._from_process)
            machine.connected(id)
            return
        _close(links)

    def send_all(self) -> None:
        effects = self._machine.effects
        sends, effects.sends = effects.sends, []
        for id, message in sends:
            if message is None:
                self._drop(id)
            elif (lines := self._lines.get(id)) is not None:
                if self.tap is not None:
                    self.tap(id, message)
                lines.send(message)

    def close(self) -> None:
        self._on_close.clear()
        for id in list(self._lines):
            self._drop(id)

    def _attach(
        self, id: int, links: Sequence[Link], receive: Callable[[int, Message], None]
    ) -> Lines:
        # What was meant for the old connection must not reach the new one before its greeting.
        self.send_all()
        lines = Lines(self._board, links, partial(receive, id), partial(self._closed, id))
        self._lines[id] = lines
        return lines

    def _from_process(self, id: int, message: Message) -> None:
        if self.tap is not None:
            self.tap(id, message)
        self._machine.receive(id, message, self.now)

    def _from_host(self, id: int, message: Message) -> None:
        effects = self._machine.effects
        match message:
            case Output():
                effects.calls.append(partial(show, message))
            case Reply(number) if number in self.awaited:
                self.awaited[number][id] = message
            case Exited(id=gone) if gone in self._lines:
                self._lines[gone].read_to_end()  # its last answer counts
            case Offer(unforkable=str(module)):
                self.configure.defers_preload = True
                effects.warn(_UNFORKABLE.format(module))
                effects.hang_up(id)  # The host starts a fresh supervisor.
                return
        self._machine.receive(id, message, self.now)
        if isinstance(message, Spawned) and message.link is not None:
            self._inherit(message.id, message.link)

    def _inherit(self, id: int, descriptor: Descriptor) -> None:
        fd = LOST
        with suppress(OSError):
            fd = os.dup(descriptor.fd)
        if fd == LOST:
            self._machine.refuse(id, _crowded())
        else:
            self.add_process(id, [Link(socket.socket(fileno=fd))], limits.is_near_limit(fd))

    def _closed(self, id: int) -> None:
        self._lines.pop(id).close()
        self._machine.disconnected(id, self.now)
        if not self._machine.awaits_host(id):
            self._drop(id)

    def _drop(self, id: int) -> None:
        if (lines := self._lines.pop(id, None)) is not None:
            lines.close()
        if (on_close := self._on_close.pop(id, None)) is not None:
            on_close()


_UNFORKABLE = (
    "importing {!r} starts native threads, which would hang a forked worker. So each worker "
    "imports `preload` itself, and starts more slowly. Move that module's computing into a "
    "function, or into `setup`."
)


def _crowded() -> str:
    return f"was turned away by the coordinator: {limits.out_of_files()}"


def _close(links: Sequence[Link]) -> None:
    for link in links:
        link.close()
