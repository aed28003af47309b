"""Many links on one thread. The coordinator, each supervisor and each server has one."""

import selectors
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from workers.wire.link import Link, LinkClosed
from workers.wire.messages import Message

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Line:
    """A link that a switchboard serves."""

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


class Switchboard:
    def __init__(
        self,
        selector: selectors.BaseSelector | None = None,
        bell: tuple[socket.socket, socket.socket] | None = None,
    ) -> None:
        self._selector = selector or selectors.DefaultSelector()
        self._posted: deque[Callable[[], object]] = deque()
        self._bell, self.bell_push = bell or socket.socketpair()
        self._bell.setblocking(False)
        self.bell_push.setblocking(False)
        self._selector.register(self._bell, _READ, self._answer_bell)

    def fileno(self) -> int:
        """Readable when `wait` would return something."""
        return cast(selectors.DefaultSelector, self._selector).fileno()

    def attach(
        self, link: Link, on_message: Callable[[Message], object], on_close: Callable[[], object]
    ) -> Line:
        return Line(link, self._selector, on_message, on_close)

    def watch(self, source: int | socket.socket, on_readable: Callable[[], object]) -> None:
        self._selector.register(source, _READ, on_readable)

    def unwatch(self, source: int | socket.socket) -> None:
        self._selector.unregister(source)

    def post(self, job: Callable[[], object]) -> None:
        """Have the serving thread run `job`. Safe from any thread, and from a finalizer."""
        self._posted.append(job)
        self.ring()

    def ring(self) -> None:
        with suppress(OSError):  # full means that it is ringing already
            self.bell_push.send(b"\0")

    def wait(self, timeout: float | None) -> list[Callable[[], object]]:
        """The jobs that are ready, for the caller to run."""
        return [key.data for key, _ in self._selector.select(timeout)]

    def serve(self, timeout: float | None) -> bool:
        """Run the jobs that are ready. False if there were none."""
        for job in (jobs := self.wait(timeout)):
            job()
        return bool(jobs)

    def run_posted(self) -> None:
        # Only those here now, so that a busy poster cannot starve the links.
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def close(self) -> None:
        """Close every socket. Nothing is unregistered, so a forked child may call this too."""
        for key in list(self._selector.get_map().values()):
            if not isinstance(key.fileobj, int):
                cast(socket.socket, key.fileobj).close()
        self.bell_push.close()
        self._selector.close()

    def _answer_bell(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        self.run_posted()
