"""What the core has decided, for the runtime to carry out."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from logging import INFO, WARNING
from typing import Any, NamedTuple

from coordinator.core.closure import Closure
from workers.wire.protocol.base import Message, Reply, Request


class Topic(Enum):
    """Something whose change a caller can wait for. A closure or a request is a topic too."""

    PHASE = "The queue has moved to another phase, or has got an error."
    ROOM = "The queue has room."
    FLEET = "A host or worker has come or gone, or a host has received a shared value."
    HOLD = "A save or restore has ended."
    STEP = "The servers have finished applying a step, or the loop of steps has an outcome."
    REPORT = "Paired with a closure: that closure has sent a report."


class Event(NamedTuple):
    """An entry for the log, the trace and the other views."""

    name: str
    level: int
    fields: dict[str, Any]


@dataclass(eq=False, slots=True)
class Pending:
    """A request to a server or a host, and in time its reply."""

    request: Request | None  # It is kept until the reply, since a reset may lose it.
    reply: Reply | None = None


class Effects:
    """Collects effects in the order of their causes. The runtime empties it after each turn."""

    def __init__(self, wants_detail: Callable[[], bool] = lambda: False) -> None:
        self.sends: list[tuple[int, Message | None]] = []  # None means hanging up.
        self.events: list[Event] = []
        self.settled: list[Closure] = []
        self.changed: list[Hashable] = []  # Topics whose waiters should look again.
        self.env_requests: list[tuple[int, int]] = []  # Each is a worker's index and restarts.
        self.cancel_manager = self.renew_manager = False
        # Whether anyone listens for single closures. Their events would double a closure's cost.
        self.wants_detail = wants_detail
        self._warned: set[str] = set()

    def send(self, peer: int, message: Message) -> None:
        self.sends.append((peer, message))

    def hang_up(self, peer: int) -> None:
        self.sends.append((peer, None))

    def answer(self, pending: Pending, reply: Reply) -> None:
        for text in reply.warnings:
            self.warn(text)
        for text in reply.logs:
            self.notice(text)
        pending.request, pending.reply = None, reply
        self.changed.append(pending)

    def log(self, name: str, level: int = INFO, **fields: Any) -> None:
        self.events.append(Event(name, level, fields))

    def notice(self, text: str) -> None:
        """Log what a hosted object has to say."""
        self.log("server_notice", WARNING, text=text)

    def warn(self, text: str, *, each_time: bool = False) -> None:
        """Tell the user, who may not be reading the log. By default each text is shown once."""
        if each_time or text not in self._warned:
            self._warned.add(text)
            self.log("warning", WARNING, text=text)
