"""Which failed micro-batches a loop leaves out of their steps, and when that has become too many.

A skipped micro-batch uses up its records and contributes nothing. If that is in doubt, because its
host went silent, the whole step is run again.
"""

from coordinator.core.steps.rounds import Round
from workers.common.errors import ClosureTimeout, CoordinatorError
from workers.wire.protocol.base import Failure
from workers.wire.serialization.failures import name_of

MAX_IN_A_ROW = 32
MAX_DOUBTS = 10  # This many tries at one step may end in doubt.


def is_timeout(failure: Failure) -> bool:
    return name_of(ClosureTimeout) in failure.kinds


def is_among(failure: Failure, kinds: frozenset[str]) -> bool:
    """Our other errors come from faults, which must not decide what is trained on."""
    is_fault = name_of(CoordinatorError) in failure.kinds and not is_timeout(failure)
    return not (is_fault or kinds.isdisjoint(failure.kinds))


def noted(failure: Failure, note: str) -> Failure:
    failure.origin = f"{failure.origin} {note}".strip()
    return failure


class Skips:
    """Owns one loop's counts. Its checks return the failure that should end the loop, if any."""

    def __init__(self) -> None:
        self._in_a_row = self._doubts = 0

    def check(self, round: Round) -> Failure | None:
        in_a_row = self._in_a_row
        for rank in range(len(round.closures)) if round.skipped else ():
            in_a_row = in_a_row + 1 if rank in round.skipped else 0
            if in_a_row > MAX_IN_A_ROW:
                note = f"The {MAX_IN_A_ROW} micro-batches before it were skipped, and that is the"
                return noted(round.skipped[rank], f"{note} most in a row. Mend the cause.")
        return None

    def doubt(self, round: Round) -> Failure | None:
        self._doubts += bool(round.skipped)
        if self._doubts < MAX_DOUBTS or not round.skipped:
            return None
        note = f"It was not skipped, since in {MAX_DOUBTS} tries its host was lost meanwhile."
        return noted(round.skipped[min(round.skipped)], note)

    def count(self, round: Round) -> None:
        self._doubts = 0
        if not round.skipped:
            self._in_a_row = 0 if round.closures else self._in_a_row
            return
        for rank in range(len(round.closures)):
            self._in_a_row = self._in_a_row + 1 if rank in round.skipped else 0
