"""What a running closure and its caller tell each other: feeds, fetches and reports."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from coordinator.core.closure import RUNNING, Closure
from coordinator.core.fleet import Fleet, Worker
from workers.wire.messages import Deliver, Payload, Report

MAX_REPORTS = 1024  # unread, for one closure; the oldest are dropped


@dataclass(eq=False)
class Exchange:
    """The placement of a partial run."""

    feeds: list[str]
    fetches: list[str]
    fed: dict[str, Payload | None] = field(default_factory=dict)  # None: it never will be
    given: dict[str, Payload] = field(default_factory=dict)
    awaited: str | None = None  # the feed that the closure last had to wait for

    @property
    def lane(self) -> Hashable:
        return None

    @property
    def is_starved(self) -> bool:
        return self.awaited is not None and self.awaited not in self.fed

    def release(self) -> None:
        self.fed = dict.fromkeys(self.fed)


class Talk:
    def __init__(self, fleet: Fleet) -> None:
        self.reports = 0
        self._fleet = fleet

    def feed(self, closure: Closure, values: dict[str, Payload | None]) -> None:
        if isinstance(exchange := closure.placement, Exchange):
            exchange.fed |= values
            worker = self._fleet.workers.get(closure.worker)
            if closure.state == RUNNING and worker is not None:
                self.deliver(worker, values)

    def deliver(self, worker: Worker, values: dict[str, Payload | None]) -> None:
        for name, value in values.items():
            self._fleet.tell(worker, Deliver(worker.batch, name, value))

    def reported(self, worker: Worker, report: Report) -> None:
        for closure in worker.closures:
            if closure.number == report.closure:
                self.reports += 1
                closure.reports = closure.reports or deque(maxlen=MAX_REPORTS)
                closure.reports.append((self.reports, report.value))
                return
