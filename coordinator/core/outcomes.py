"""Where an attempt's outcome goes: to the queue, unless a gang must first hear from the rest."""

from collections.abc import Sequence

from coordinator.core.closure import Closure
from coordinator.core.gangs import Gangs, Member
from coordinator.core.queue import ClosureQueue
from workers.wire.messages import Failure, Payload


class Outcomes:
    """The queue's methods of the same names. A member is always alone in its batch."""

    def __init__(self, queue: ClosureQueue, gangs: Gangs) -> None:
        self._queue = queue
        self._gangs = gangs

    def mark_finished(
        self, closures: Sequence[Closure], values: Sequence[Payload], now: float
    ) -> None:
        if closures and isinstance(member := closures[0].placement, Member):
            self._gangs.ended(member, values[0], now)
        else:
            self._queue.mark_finished(closures, values)

    def mark_failed(
        self,
        closure: Closure,
        failure: Failure,
        now: float,
        *,
        gently: bool = False,
        is_final: bool = False,
    ) -> None:
        if isinstance(member := closure.placement, Member):
            self._gangs.failed(member, failure, now, is_final=is_final)
        else:
            self._queue.mark_failed(closure, failure, gently=gently)

    def mark_cancelled(self, closure: Closure, now: float) -> None:
        if isinstance(member := closure.placement, Member):
            self._gangs.ended(member, None, now)
        else:
            self._queue.mark_cancelled(closure)

    def put_back(self, closures: Sequence[Closure], now: float, *, was_lost: bool = False) -> None:
        if isinstance(member := closures[0].placement, Member):
            self._gangs.put_back(member, now, was_lost=was_lost)
        else:
            self._queue.put_back(closures)
