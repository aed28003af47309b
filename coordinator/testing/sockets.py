"""Sockets in memory: as much of them as `Link` and `Poller` use.

Bytes arrive in order and late, as over TCP, and take their turn on each host's link. Buffers have
no limit, so a send never waits. What the network drops is sent again, after pauses that double.
"""

import errno
import math
import selectors
import socket
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from coordinator.testing.processes import SimulatedProcess, wait
from coordinator.testing.world import Faults, path_between
from workers.wire.protocol.base import Message, Reply
from workers.wire.transport.link import Link


class Socket:
    family = socket.AF_INET  # With this family, no shared block is passed.
    peer: "Socket"

    def __init__(self, owner: SimulatedProcess, *, is_local: bool) -> None:
        self.path: tuple[Faults, ...] = ()
        self.owner = owner
        self.selector: Selector | None = None
        self._world = owner.world
        self.is_local = is_local
        self.descriptors: dict[int, list[Any]] = {}  # For the replies that are on their way.
        self._arrived = bytearray()
        self._on_the_way: deque[Callable[[], object]] = deque()
        self._last_arrival = 0.0
        self._dropped_at = math.inf  # When the first of the messages that await a retry was sent.
        self._dropped = 0
        self._is_blocking = True
        self._is_closed = self._is_at_end = False
        owner.sockets[self] = None

    def hand_to(self, owner: SimulatedProcess) -> None:
        del self.owner.sockets[self]
        self.owner, owner.sockets[self] = owner, None

    def is_readable(self) -> bool:
        return bool(self._arrived) or self._is_at_end

    def carry(self, arrival: Callable[[], object], size: int = 0) -> None:
        """Run `arrival` when a message that is sent now would reach the peer."""
        if self.is_local:
            arrival()
            return
        world = self._world
        ends = self.owner.host_faults, self.peer.owner.host_faults
        when = world.transmit(*ends, size) + world.delay(self.path)
        self._last_arrival = max(self._last_arrival, when)
        self._on_the_way.append(arrival)
        world.at(self._last_arrival, self._deliver)

    def follow(self, arrival: Callable[[], object]) -> None:
        """Run `arrival` just after all that has been sent so far has arrived."""
        self._on_the_way.append(arrival)
        self._world.at(max(self._last_arrival, self._world.now()), self._deliver)

    def silence(self) -> float:
        if self._is_closed or not self._world.drops:
            return 0.0
        parted = self._world.parted_since(self.owner.host_faults, self.peer.owner.host_faults)
        return max(self._world.now() - min(parted, self._dropped_at), 0.0)

    def setblocking(self, flag: bool) -> None:
        self._is_blocking = flag

    def send(self, data: bytes | memoryview, flags: int = 0) -> int:
        self._check_open()
        self.carry(partial(self.peer.arrive, bytes(data)), len(data))
        return len(data)

    def recv(self, size: int) -> bytes:
        self._check_open()
        if not self.is_readable():
            if not self._is_blocking:
                raise BlockingIOError
            wait(self.is_readable)
        data = bytes(self._arrived[:size])
        del self._arrived[:size]
        if self.selector is not None and not self.is_readable():
            self.selector.readable.pop(self, None)
        return data

    def recv_into(self, buffer: memoryview) -> int:
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def shutdown(self, how: int) -> None:
        self.send(b"")

    def close(self) -> None:
        if not self._is_closed:
            self.shutdown(socket.SHUT_WR)
            self._is_closed = True
            del self.owner.sockets[self]

    def reset_if_through(self, target: Faults) -> None:
        """Each end finds out in its own time, and loses whatever has not arrived by then."""
        if not self.is_local and target in self.path:
            self._world.after(self._world.latency(), partial(self.arrive, b""))

    def _check_open(self) -> None:
        if self._is_closed:
            raise OSError(errno.EBADF, "the socket is closed")

    def _deliver(self) -> None:
        if self._world.is_cut(self.path):
            self._world.held.append(self._deliver)
        elif self._dropped:
            self._dropped += 1
        elif self._is_dropping():
            self._dropped, self._dropped_at = 1, self._world.now()
            self._retry_after(self._world.first_retry)
        else:
            self._on_the_way.popleft()()

    def _is_dropping(self) -> bool:
        return self._world.is_dropping(self.owner.host_faults, self.peer.owner.host_faults)

    def _retry_after(self, seconds: float) -> None:
        def retry() -> None:
            if self._is_dropping():
                self._retry_after(2 * seconds)
                return
            count, self._dropped, self._dropped_at = self._dropped, 0, math.inf
            for _ in range(count):
                self._deliver()

        self._world.after(seconds, retry)

    def arrive(self, data: bytes) -> None:
        if self._is_closed or self._is_at_end:
            return
        self._arrived += data
        self._is_at_end |= not data
        if self.selector is not None:
            self.selector.readable[self] = None
        if self.is_local:  # The sender is running, and one thread cannot resume another.
            self.owner.stir()
        else:
            self.owner.run()


class SimulatedLink(Link):
    """Within a host, a reply's descriptors arrive with it. So workers map their server's arenas."""

    socket: Any

    def silence(self) -> float:
        return float(self.socket.silence())

    def send(self, message: Message) -> None:
        is_near = self.socket.owner.host is self.socket.peer.owner.host
        if is_near and type(message) is Reply and message.descriptors:
            self.socket.peer.descriptors[message.number] = message.descriptors
        super().send(message)

    def receive(self) -> list[Message] | None:
        for message in (messages := super().receive()) or ():
            if type(message) is Reply and message.number in self.socket.descriptors:
                message.descriptors = self.socket.descriptors.pop(message.number)
        return messages


def connect(one: SimulatedProcess, other: SimulatedProcess) -> tuple[Any, Any]:
    """The two ends of a connection. Within a process it takes no time, and cannot be cut."""
    near, far = (Socket(owner, is_local=one is other) for owner in (one, other))
    near.peer, far.peer = far, near
    near.path = far.path = path_between(one, other)
    return near, far


class Selector(selectors.BaseSelector):
    def __init__(self) -> None:
        self.readable: dict[Socket, None] = {}
        self._keys: dict[Any, selectors.SelectorKey] = {}

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = self._keys[fileobj] = selectors.SelectorKey(fileobj, -1, events, data)
        fileobj.selector = self
        if fileobj.is_readable():
            self.readable[fileobj] = None
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        fileobj.selector = None
        self.readable.pop(fileobj, None)
        return self._keys.pop(fileobj)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            wait(self.readable.__len__, timeout)
        return [(self._keys[each], selectors.EVENT_READ) for each in self.readable]

    def get_map(self) -> Mapping[Any, selectors.SelectorKey]:
        return self._keys
