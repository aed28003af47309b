"""What the core has decided, for the runtime to carry out."""

import math
from collections.abc import Callable
from logging import INFO, WARNING
from typing import Any, NamedTuple

from workers.wire.messages import Message


class Event(NamedTuple):
    name: str
    level: int
    fields: dict[str, Any]


class Effects:
    def __init__(self, wants_detail: Callable[[], bool] = lambda: False) -> None:
        self.sends: list[tuple[int, Message | None]] = []  # None: hang up
        self.calls: list[Callable[[], object]] = []  # to make outside the lock
        self.env_requests: list[tuple[int, int]] = []  # a worker's index and restarts
        self.events: list[Event] = []
        self.deadline = -math.inf  # when the core next needs a `tick`
        # Whether anyone listens for single closures. Their events would double a step's cost.
        self.wants_detail = wants_detail
        self._warned: set[str] = set()

    def send(self, peer: int, message: Message) -> None:
        self.sends.append((peer, message))

    def hang_up(self, peer: int) -> None:
        self.sends.append((peer, None))

    def note(self, name: str, level: int = INFO, **fields: Any) -> None:
        self.events.append(Event(name, level, fields))

    def warn(self, text: str) -> None:
        """Tell the user, who may not be reading the log. Each text is shown once."""
        if text not in self._warned:
            self._warned.add(text)
            self.note("warning", WARNING, text=text)

    def tick_by(self, deadline: float) -> float:
        self.deadline = min(self.deadline, deadline)
        return deadline

    def is_due(self, deadline: float, now: float) -> bool:
        """For use in a tick: a deadline that has not come yet asks for another."""
        if deadline > now:
            self.tick_by(deadline)
        return deadline <= now
