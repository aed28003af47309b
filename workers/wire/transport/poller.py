"""Serving many links on one thread. The coordinator, supervisors and servers each have a poller."""

import selectors
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

from workers.wire.protocol.base import Message
from workers.wire.transport.link import Link, LinkClosed

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Connection:
    """A link that a poller serves."""

    def __init__(
        self,
        link: Link,
        selector: selectors.BaseSelector,
        on_message: Callable[[Message], object],
        on_close: Callable[[], object],
    ) -> None:
        self.link = link
        self.is_open = True
        self._selector = selector
        self._on_message = on_message
        self._on_close = on_close
        self._events = _READ
        link.socket.setblocking(False)
        selector.register(link.socket, _READ, self._serve)

    def send(self, message: Message) -> None:
        if self.is_open:
            self.link.send(message)
            self._watch_backlog()

    def read_to_end(self) -> None:
        """Deliver all that has already arrived."""
        while self.is_open and self._read():
            pass

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._selector.unregister(self.link.socket)
            self.link.close()

    def detach(self) -> Link:
        """Give up the link, for another poller to serve. Call it between two reads."""
        self.is_open = False
        self._selector.unregister(self.link.socket)
        return self.link

    def _serve(self) -> None:
        if self.is_open and self._events & _WRITE:
            self.link.flush()
            self._watch_backlog()
        if self.is_open:
            self._read()

    def _read(self) -> bool:
        try:
            messages = self.link.receive()
        except LinkClosed:
            self.close()
            self._on_close()
            return False
        for message in messages or ():
            if self.is_open:
                self._on_message(message)
        return messages is not None

    def _watch_backlog(self) -> None:
        events = _READ | _WRITE if self.link.backlog_bytes else _READ
        if events != self._events:
            self._events = events
            self._selector.modify(self.link.socket, events, self._serve)


class Poller:
    """Owns a selector, and a queue of jobs that other threads can add to."""

    def __init__(
        self,
        selector: selectors.BaseSelector | None = None,
        wake_up: tuple[socket.socket, socket.socket] | None = None,
    ) -> None:
        self._selector = selector or selectors.DefaultSelector()
        self._pending: deque[Callable[[], object]] = deque()
        self._wake_up, self.wake_up_socket = wake_up or socket.socketpair()
        self._wake_up.setblocking(False)
        self.wake_up_socket.setblocking(False)
        self._selector.register(self._wake_up, _READ, self._on_wake_up)

    def fileno(self) -> int:
        """Readable when `wait` would return something."""
        return cast(selectors.DefaultSelector, self._selector).fileno()

    def attach(
        self, link: Link, on_message: Callable[[Message], object], on_close: Callable[[], object]
    ) -> Connection:
        return Connection(link, self._selector, on_message, on_close)

    def watch(self, source: int | socket.socket, on_readable: Callable[[], object]) -> None:
        self._selector.register(source, _READ, on_readable)

    def unwatch(self, source: int | socket.socket) -> None:
        self._selector.unregister(source)

    def call_soon(self, job: Callable[[], object]) -> None:
        """Have the serving thread run `job`. Safe from any thread, and from a finalizer."""
        self._pending.append(job)
        self.wake()

    def call_soon_with(self, job: Callable[..., object], *arguments: object) -> None:
        self.call_soon(partial(job, *arguments))

    def wake(self) -> None:
        with suppress(OSError):  # If the socket is full, a wake-up is already on its way.
            self.wake_up_socket.send(b"\0")

    def wait(self, timeout: float | None) -> list[Callable[[], object]]:
        """The jobs that are ready, for the caller to run."""
        return [key.data for key, _ in self._selector.select(timeout)]

    def serve(self, timeout: float | None) -> bool:
        """Run the jobs that are ready. False if there were none."""
        for job in (jobs := self.wait(timeout)):
            job()
        return bool(jobs)

    def run_pending(self) -> None:
        # Run only the jobs queued so far, so that a stream of new jobs cannot starve the links.
        for _ in range(len(self._pending)):
            self._pending.popleft()()

    def disown(self) -> None:
        """For a forked child, which must neither run its parent's jobs nor wake its parent."""
        self._pending.clear()
        self.wake_up_socket.close()

    def close(self) -> None:
        """Close every socket. Nothing is unregistered, so a forked child may call this too."""
        for key in list(self._selector.get_map().values()):
            if not isinstance(key.fileobj, int):
                cast(socket.socket, key.fileobj).close()
        self.wake_up_socket.close()
        self._selector.close()

    def _on_wake_up(self) -> None:
        with suppress(BlockingIOError):
            self._wake_up.recv(4096)
        self.run_pending()
