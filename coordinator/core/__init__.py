"""Every decision, and nothing else: no I/O, clock, thread, lock or code of the user's.

Start reading at `queue`. `state` joins the parts. The rest of the library gives it commands and
carries out its effects, and may import only the names below.
"""

from coordinator.core.barriers import Barrier
from coordinator.core.closure import (
    CANCELLED,
    FAILED,
    QUEUED,
    STATE_NAMES,
    SUCCEEDED,
    BatchSize,
    Closure,
    Function,
    Options,
)
from coordinator.core.effects import Event, Pending, Topic
from coordinator.core.placements.micro_batches import Round
from coordinator.core.placements.partial_runs import PartialRunState
from coordinator.core.placements.steps import Moment, StepLoop, StepPlan, Stopped
from coordinator.core.queue import Phase
from coordinator.core.servers import Ask
from coordinator.core.settings import Settings
from coordinator.core.state import CoordinatorState
from coordinator.core.statistics import ProcessStatistics, Statistics

__all__ = [
    "CANCELLED",
    "FAILED",
    "QUEUED",
    "STATE_NAMES",
    "SUCCEEDED",
    "Ask",
    "Barrier",
    "BatchSize",
    "Closure",
    "CoordinatorState",
    "Event",
    "Function",
    "Moment",
    "Options",
    "PartialRunState",
    "Pending",
    "Phase",
    "ProcessStatistics",
    "Round",
    "Settings",
    "Statistics",
    "StepLoop",
    "StepPlan",
    "Stopped",
    "Topic",
]
