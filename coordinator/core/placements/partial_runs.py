"""A partial run: one closure that the user feeds, and fetches from, while it runs."""

from collections.abc import Mapping
from typing import Self

from coordinator.core.closure import Closure, Dispatch
from coordinator.core.placements.any_worker import AnyWorker
from coordinator.core.scheduler import Scheduler
from workers.wire.protocol.base import Message, Payload
from workers.wire.protocol.worker import AwaitingFeed, Give, Signature


class PartialRunState(AnyWorker):
    """Owns the values on their way in and out. It is a topic, which changes with each of them.

    An open run waits for its caller, who may be the one that calls `join`. So it is exempt from
    barriers until it is closed.
    """

    is_repeatable = runs_alone = False

    def __init__(
        self, scheduler: Scheduler, closure: Closure, signature: Signature, open_runs: set[Self]
    ) -> None:
        super().__init__(scheduler)
        self.given: dict[str, Payload] = {}
        self.awaited_feed: str | None = None  # The feed that the closure is blocked on, if any.
        self._closure: Closure | None = closure
        self._signature = signature
        self._open_runs = open_runs
        self._fed: dict[str, Payload | None] = {}  # None means that it never will be.

    def feed(self, values: Mapping[str, Payload | None]) -> None:
        if self._closure is None:
            return
        self._fed |= values
        if self.awaited_feed in values:
            self.awaited_feed, self.awaits_caller = None, False
        self._deliver(self._closure, values)

    def close(self) -> None:
        """The caller has no more to feed. The closure is stopped if it asks for more."""
        if self in self._open_runs and self._closure is not None:
            self._open_runs.remove(self)
            self._scheduler.barriers.include(self._closure)
            self.feed({name: None for name in self._signature.feeds if name not in self._fed})

    def start(self, head: Closure) -> Dispatch:
        self._batches.send(self._warmest_worker(), head).role = self._signature
        self._deliver(head, self._fed)
        return Dispatch.TAKEN

    def receive(self, message: Message) -> None:
        match message:
            case AwaitingFeed(name) if name not in self._fed:
                self.awaited_feed, self.awaits_caller = name, True
            case Give(name, value):
                self.given[name] = value
        self._scheduler.effects.changed.append(self)

    def settled(self, closure: Closure) -> None:
        self._open_runs.discard(self)
        self._closure, self._fed = None, {}

    def _deliver(self, closure: Closure, values: Mapping[str, Payload | None]) -> None:
        for name, value in values.items():
            self._batches.deliver(closure, name, value)
