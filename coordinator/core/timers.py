"""The core's time: what it has been told the time is, and what it means to do when."""

import heapq
import itertools
import math
from collections.abc import Callable

MIN_SWEPT = 1024  # A heap with fewer entries than this is never searched for stopped timers.


class Timer:
    __slots__ = ("action", "when")

    def __init__(self, when: float = math.inf, action: Callable[[], object] | None = None) -> None:
        self.when = when
        self.action = action

    @property
    def is_running(self) -> bool:
        return self.action is not None

    def stop(self) -> None:
        self.when, self.action = math.inf, None


NO_TIMER = Timer()


class Timers:
    """Owns a heap of timers. A stopped timer stays in it until it is on top, or is swept out."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sweep_at = MIN_SWEPT

    @property
    def next_deadline(self) -> float:
        heap = self._heap
        while heap and heap[0][2].action is None:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        return self.at(self.now + seconds, action)

    def at(self, when: float, action: Callable[[], object]) -> Timer:
        if len(self._heap) > self._sweep_at:
            self._heap = sorted(entry for entry in self._heap if entry[2].is_running)
            self._sweep_at = 2 * len(self._heap) + MIN_SWEPT
        timer = Timer(when, action)
        heapq.heappush(self._heap, (when, next(self._order), timer))
        return timer

    def clear(self) -> None:
        self._heap.clear()

    def fire(self) -> None:
        """Run the action of every timer that is due."""
        while self._heap and self._heap[0][0] <= self.now:
            timer = heapq.heappop(self._heap)[2]
            if (action := timer.action) is not None:
                timer.stop()
                action()
