"""What the placements and the servers share."""

from typing import NamedTuple

from coordinator.core.backlog import Backlog
from coordinator.core.barriers import Barriers
from coordinator.core.batches import Batches
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet
from coordinator.core.queue import ClosureQueue
from coordinator.core.timers import Timers


class Scheduler(NamedTuple):
    """The parts of the core that take a closure from the queue to a worker."""

    effects: Effects
    timers: Timers
    queue: ClosureQueue
    backlog: Backlog
    barriers: Barriers
    fleet: Fleet
    batches: Batches
