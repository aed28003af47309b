"""The coordinator's open connections to supervisors, workers and servers, keyed by peer id."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from coordinator.core import CoordinatorState
from coordinator.runtime.output import show
from workers.common.machine import limits
from workers.wire.memory.segments import LOST, Descriptor
from workers.wire.protocol.base import Message, Stop
from workers.wire.protocol.supervisor import Configure, Exited, Offer, Output, Spawned
from workers.wire.transport.link import Link
from workers.wire.transport.pairs import ConnectionPair
from workers.wire.transport.poller import Poller


class Connections:
    """Owns the connections. It passes what arrives to the core, and sends what the core asks.

    Every method runs under the runtime's lock, so a cluster uses them through `Runtime.call`.
    """

    def __init__(self, core: CoordinatorState, poller: Poller, configure: Configure) -> None:
        self.configure = configure
        self.tap: Callable[[int, Message], object] | None = None  # Lets a trace see messages.
        self._peers, self._effects = core.peers, core.effects
        self._poller = poller
        self._open: dict[int, ConnectionPair] = {}
        self._on_close: dict[int, Callable[[], object]] = {}
        self._output: list[Callable[[], object]] = []

    def take_output(self) -> list[Callable[[], object]]:
        """Functions that print the workers' output. The caller runs them outside the lock."""
        output, self._output = self._output, []
        return output

    def add_host(
        self,
        links: Sequence[Link],
        on_close: Callable[[], object] = lambda: None,
        on_join: Callable[[], object] = lambda: None,
    ) -> int:
        """Returns the host's id. `on_close` runs when the host is given up, before any retry."""

        def receive(id: int, message: Message) -> None:
            self._from_host(id, message)
            if isinstance(message, Offer) and message.failure is None:
                on_join()

        id = self._peers.new_host_id()
        self._on_close[id] = on_close
        self._attach(id, links, receive).send(self.configure)
        return id

    def reconnect_host(self, id: int, links: Sequence[Link]) -> None:
        if id in self._open:  # The host saw the break first.
            self._closed(id)
        if self._peers.expects(id):
            self._attach(id, links, self._from_host).send(self.configure)
        else:
            links[0].send(Stop())
            _close(links)

    def add_process(self, id: int, links: Sequence[Link], is_crowded: bool = False) -> None:
        """`is_crowded` means few file descriptors are left, so only servers are let in."""
        if id in self._open:
            self._closed(id)
        if is_crowded and self._peers.is_worker(id):
            self._peers.refuse(id, _crowded())
        elif self._peers.expects(id):
            self._attach(id, links, self._from_process)
            self._peers.connected(id)
            return
        _close(links)

    def send_all(self) -> None:
        effects = self._effects
        sends, effects.sends = effects.sends, []
        for id, message in sends:
            if message is None:
                self._drop(id)
            elif (pair := self._open.get(id)) is not None:
                if self.tap is not None:
                    self.tap(id, message)
                pair.send(message)

    def close(self) -> None:
        self._on_close.clear()
        for id in list(self._open):
            self._drop(id)

    def _attach(
        self, id: int, links: Sequence[Link], receive: Callable[[int, Message], None]
    ) -> ConnectionPair:
        # Flush first, so that messages for an old connection do not precede the new one's greeting.
        self.send_all()
        pair = ConnectionPair(self._poller, links, partial(receive, id), partial(self._closed, id))
        self._open[id] = pair
        return pair

    def _from_process(self, id: int, message: Message) -> None:
        if self.tap is not None:
            self.tap(id, message)
        self._peers.receive(id, message)

    def _from_host(self, id: int, message: Message) -> None:
        match message:
            case Output():
                self._output.append(partial(show, message))
            case Exited(id=gone) if gone in self._open:
                self._open[gone].read_to_end()  # A result sent just before the exit still counts.
            case Offer(unforkable=str(module)):
                self.configure.defers_preload = True
                self._effects.warn(_UNFORKABLE.format(module))
                self._effects.hang_up(id)  # The host starts a fresh supervisor.
                return
        self._peers.receive(id, message)
        if isinstance(message, Spawned) and message.link is not None:
            self._inherit(message.id, message.link)

    def _inherit(self, id: int, descriptor: Descriptor) -> None:
        fd = LOST
        with suppress(OSError):
            fd = os.dup(descriptor.fd)
        if fd == LOST:
            self._peers.refuse(id, _crowded())
        else:
            self.add_process(id, [Link(socket.socket(fileno=fd))], limits.is_near_limit(fd))

    def _closed(self, id: int) -> None:
        self._open.pop(id).close()
        self._peers.disconnected(id)
        self._drop(id)

    def _drop(self, id: int) -> None:
        if (pair := self._open.pop(id, None)) is not None:
            pair.close()
        if not self._peers.expects(id) and (on_close := self._on_close.pop(id, None)):
            on_close()


_UNFORKABLE = (
    "importing {!r} starts CUDA or native threads, which a forked worker cannot use. So each "
    "worker imports `preload` itself, and starts more slowly. Move that module's computing into a "
    "function, or into `setup`."
)


def _crowded() -> str:
    return f"was turned away by the coordinator: {limits.out_of_files()}"


def _close(links: Sequence[Link]) -> None:
    for link in links:
        link.close()
