"""A worker's link to the coordinator, which a running closure may need to read too."""

import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from workers.wire.link import Link
from workers.wire.messages import Message


class Mailbox:
    """Messages with a handler in `urgent` are acted on when read; the rest wait for `next`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.urgent: dict[type[Message], Callable[[Any], object]] = {}
        self._waiting: deque[Message] = deque()
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._readable = select.poll()
        self._readable.register(link.socket, select.POLLIN)

    def send(self, message: Message) -> None:
        with self._writing:
            self.link.send(message)

    def next(self) -> Message:
        with self._reading:
            while not self._waiting:
                self._read()
            return self._waiting.popleft()

    def poll(self, seconds: float = 0) -> None:
        """Read what arrives within `seconds`, or leave that to a thread that is reading."""
        if self._reading.acquire(timeout=seconds):
            try:
                if self._readable.poll(seconds * 1000):
                    self._read()
            finally:
                self._reading.release()

    def _read(self) -> None:
        for message in self.link.receive() or ():
            self.urgent.get(type(message), self._waiting.append)(message)
