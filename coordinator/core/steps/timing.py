"""Where a step's time goes. It is reported once, and again when there are more workers than ever.

The parts follow each other: the script's turn, the micro-batches, adding up, and applying. So
traffic that overlaps computing costs no time, and does not count as the network's.
"""

from logging import INFO
from statistics import median
from typing import NamedTuple

from coordinator.core.scheduler import Scheduler
from coordinator.core.steps.rounds import Round

WARM_UP_STEPS, TIMED_STEPS = 2, 5


class Parts(NamedTuple):
    """Seconds of one step. What the workers do is averaged over all of them."""

    computing: float
    network: float
    optimizer: float
    idle: float
    script: float


class Timing:
    """Owns the latest steps' parts, since the number of workers last changed."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._parts: list[Parts] = []
        self._workers = self._most_reported = 0
        self._applied_at = 0.0

    def note_step(self, round: Round) -> None:
        workers, now = self._scheduler.fleet.usable, self._scheduler.timers.now
        began, self._applied_at = self._applied_at, now
        if workers != self._workers:
            self._workers, self._parts = workers, []
        if workers <= self._most_reported:
            return
        self._parts.append(_parts_of(round, workers, began, now))
        if len(self._parts) == WARM_UP_STEPS + TIMED_STEPS:
            self._most_reported = workers
            typical = Parts(*map(median, zip(*self._parts[WARM_UP_STEPS:], strict=True)))
            sizes = {"workers": workers, "threads": self._scheduler.batches.threads.worker}
            self._scheduler.effects.log("step_timed", INFO, **sizes, **typical._asdict())


def _parts_of(round: Round, workers: int, began: float, ended: float) -> Parts:
    busy, waiting = round.busy_seconds / workers, round.network_seconds / workers
    adding = round.applying_at - round.computed_at
    exchanging = adding if round.shares else 0.0  # A lone server adds without the network.
    return Parts(
        computing=busy - waiting,
        network=waiting + exchanging,
        optimizer=ended - round.computed_at - exchanging,
        idle=max(round.computed_at - round.planned_at - busy, 0.0),
        script=round.planned_at - began,
    )
