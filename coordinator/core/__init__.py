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
from coordinator.core.placements.partial_runs import PartialRunState
from coordinator.core.queue import Phase
from coordinator.core.servers.directory import Placing
from coordinator.core.settings import Settings
from coordinator.core.state import CoordinatorState
from coordinator.core.statistics import ProcessStatistics, Statistics
from coordinator.core.steps.loop import StepLoop, Stopped
from coordinator.core.steps.plan import StepPlan
from coordinator.core.steps.rounds import Round
from coordinator.core.training import Moment

__all__ = [
    "CANCELLED",
    "FAILED",
    "QUEUED",
    "STATE_NAMES",
    "SUCCEEDED",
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
    "Placing",
    "ProcessStatistics",
    "Round",
    "Settings",
    "Statistics",
    "StepLoop",
    "StepPlan",
    "Stopped",
    "Topic",
]
