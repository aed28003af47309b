"""A worker's link to the coordinator, which a running closure may need to read too."""

from collections import deque
from collections.abc import Callable
from typing import Any

from workers.errors import Interrupted
from workers.system import REAL, System
from workers.wire.link import Link, LinkClosed
from workers.wire.messages import Message
from workers.worker.attempts import Attempt


class Mailbox:
    """Messages with a handler in `urgent` are acted on when read; the rest wait for `next`."""

    def __init__(self, link: Link, system: System = REAL) -> None:
        self.link = link
        self.urgent: dict[type[Message], Callable[[Any], object]] = {}
        self._waiting: deque[Message] = deque()
        self._reading, self._writing = system.lock(), system.lock()
        self._system = system

    def send(self, message: Message, sender: Attempt | None = None) -> None:
        with self._writing:
            # Checked under the lock, so that nothing of an attempt's follows its result.
            if sender is not None:
                sender.require_running("this context")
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
                if self._system.wait_for(self.link, seconds):
                    self._read()
            except LinkClosed:
                self.link.hang_up()  # The coordinator retries the closure, so it must hear no more.
                raise Interrupted("the worker has lost its coordinator") from None
            finally:
                self._reading.release()

    def _read(self) -> None:
        for message in self.link.receive() or ():
            self.urgent.get(type(message), self._waiting.append)(message)
