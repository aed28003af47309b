"""What `join` waits for: every closure that was accepted before it was called."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from coordinator.core.closure import Closure
from coordinator.core.effects import Effects

_END = attrgetter("end")


@dataclass(eq=False, slots=True)
class Barrier:
    end: int  # It waits for the closures whose numbers are below this.
    remaining: int  # How many of those are unsettled, and are not counted by an earlier barrier.
    has_passed: bool = False


class Barriers:
    """Owns the barriers that have yet to pass, which they do in order.

    Each unsettled closure is counted by one barrier only. So a closure costs the same however many
    callers are waiting, and a caller that gives up has nothing to clean away.
    """

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._barriers: list[Barrier] = []
        self._counted = 0
        self._exempt: set[Closure] = set()

    def add(self, end: int, unsettled: int) -> Barrier:
        if remaining := unsettled - len(self._exempt) - self._counted:
            self._barriers.append(Barrier(end, remaining))
            self._counted += remaining
        return self._barriers[-1] if self._barriers else Barrier(end, 0, has_passed=True)

    def exempt(self, closure: Closure) -> None:
        """Have no barrier wait for this closure, which has just been accepted."""
        if not closure.is_settled:
            self._exempt.add(closure)

    def include(self, closure: Closure) -> None:
        """End a closure's exemption."""
        if closure in self._exempt:
            self._exempt.remove(closure)
            self._count(closure, +1)

    def settled(self, closures: Sequence[Closure]) -> None:
        if not (self._barriers or self._exempt):
            return
        for closure in closures:
            if closure in self._exempt:
                self._exempt.remove(closure)
            else:
                self._count(closure, -1)
        while self._barriers and not self._barriers[0].remaining:
            self._barriers[0].has_passed = True
            self._effects.changed.append(self._barriers.pop(0))

    def _count(self, closure: Closure, change: int) -> None:
        barriers = self._barriers
        at = (
            0
            if not barriers or closure.number < barriers[0].end
            else bisect_right(barriers, closure.number, key=_END)
        )
        if at < len(barriers):
            barriers[at].remaining += change
            self._counted += change
