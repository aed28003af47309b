"""The closures that are waiting for a worker: their order, their bound, and their batches."""

import itertools
import math
from collections import deque
from collections.abc import Hashable

from coordinator.core.closure import QUEUED, Closure

BATCH_BYTES = 2**20
MIN_SWEPT = 1024  # Fewer stale entries than this are never searched for.


class Backlog:
    """Owns one first-in, first-out lane for each thing that closures wait for.

    A closure that leaves from the middle of a lane leaves a stale entry, which is known by the
    closure's state. It is dropped when it reaches the front, or when there are too many.
    """

    def __init__(self, max_count: float, max_bytes: float) -> None:
        self.count = self.bytes = 0
        self._max_count, self._max_bytes = max_count, max_bytes
        self._lanes: dict[Hashable, deque[Closure]] = {}
        self._stale = 0
        self._held_from = math.inf

    @property
    def free_places(self) -> float:
        return self._max_count - self.count

    def has_room(self, size: int) -> bool:
        """A closure that is larger than the whole bound gets in when nothing else is waiting."""
        fits = self.count < self._max_count and self.bytes + size <= self._max_bytes
        return fits or not self.count

    def hold_from(self, number: float) -> None:
        """Let no closure of this number or a later one start, until this is called again."""
        self._held_from = number

    def add(self, closure: Closure, *, to_front: bool = False) -> None:
        if (lane := self._lanes.get(key := closure.placement.lane)) is None:
            lane = self._lanes[key] = deque()
        self.count += 1
        self.bytes += closure.size
        if to_front:
            lane.appendleft(closure)
        else:
            lane.append(closure)

    def remove(self, closure: Closure) -> None:
        """The caller changes the closure's state next."""
        self.count -= 1
        self.bytes -= closure.size
        self._stale += 1
        if self._stale > self.count + MIN_SWEPT:
            self.sweep()

    def heads(self) -> list[Closure]:
        """The closures that could start next, one from each lane, oldest first."""
        heads = []
        for key, lane in list(self._lanes.items()):
            while lane and lane[0].state != QUEUED:
                lane.popleft()
            if not lane:
                del self._lanes[key]
            elif lane[0].number < self._held_from:
                heads.append(lane[0])
        return heads if len(heads) < 2 else sorted(heads, key=lambda head: head.number)

    def take(self, first: Closure, most: int) -> list[Closure]:
        """Remove `first` and, if they are known to be short, up to `most` with those behind it."""
        placement, batch, size = first.placement, [first], first.size
        lane = self._lanes.get(placement.lane)
        if not lane or lane[0] is not first:
            self.remove(first)
            return batch
        lane.popleft()
        # Each closure uses the share of a batch that its function's batch size allows it.
        room = 1.0001 - 1 / first.function.batch_size.count
        while lane and len(batch) < most:
            closure = lane[0]
            if closure.state == QUEUED:
                room -= 1 / closure.function.batch_size.count
                if room < 0 or size + closure.size > BATCH_BYTES:
                    break
                if closure.placement is not placement or closure.number >= self._held_from:
                    break
                batch.append(closure)
                size += closure.size
            lane.popleft()
        self.count -= len(batch)
        self.bytes -= size
        return batch

    def waiting(self) -> list[Closure]:
        entries = itertools.chain.from_iterable(self._lanes.values())
        return [closure for closure in dict.fromkeys(entries) if closure.state == QUEUED]

    def sweep(self) -> None:
        self._stale = 0
        for key, lane in self._lanes.items():
            self._lanes[key] = deque(closure for closure in lane if closure.state == QUEUED)

    def recount(self) -> None:
        """Repair the totals after an `add` or `take` that was interrupted."""
        waiting = self.waiting()
        self.count, self.bytes = len(waiting), sum(closure.size for closure in waiting)
