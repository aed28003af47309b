"""One try at a step, and the shards as its micro-batches leave them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.core.closure import Closure
from coordinator.core.datasets import DatasetGroup, Positions, have_ended
from coordinator.core.steps.shares import Shares
from workers.wire.protocol.base import Failure
from workers.wire.protocol.worker import Lease, StepRank


@dataclass(eq=False)
class RunningShard:
    """The shards of one index in a loop's datasets, as far as its micro-batches have read them."""

    group: DatasetGroup
    index: int
    positions: Positions
    is_busy: bool = False
    is_known: bool = False  # Whether a worker has looked to see if there is another record.
    move_seconds: float = 0.0  # Another worker would take about this long to reach its position.
    # For this long it has waited for the worker that has it open, while other workers were idle.
    waited_seconds: float = 0.0

    @property
    def needs_a_look(self) -> bool:
        return not (self.is_known or self.is_busy or have_ended(self.positions))


class Held(NamedTuple):
    """A micro-batch that has left contributions with a replica, and what it takes to redo them."""

    holder: int
    place: StepRank
    leases: list[Lease]
    start: RunningShard | None  # Its shard as it found it.
    end: Positions


@dataclass(eq=False)
class Round:
    """One try at a step. It is also the servers' name for the step's contributions."""

    id: int
    step: int
    epoch: int
    skip: frozenset[str] = frozenset()  # The kinds of error that leave a micro-batch out of it.
    skipped: dict[int, Failure] = field(default_factory=dict)  # The keys are ranks.
    closures: list[Closure] = field(default_factory=list)  # Its micro-batches, by rank.
    unsettled: dict[Closure, None] = field(default_factory=dict)
    is_planned: bool = False  # Whether it has all the micro-batches that it will get.
    is_cancelled: bool = False
    failure: Failure | None = None
    servers: set[int] = field(default_factory=set)  # Those that have contributions to it.
    # Where it leaves each shard that it has read or passed over, and which shard comes next.
    positions: dict[int, Positions] = field(default_factory=dict)
    turn: int | None = None
    held: dict[int, Held] = field(default_factory=dict)  # The keys are ranks.
    # The ranks whose servers have yet to be told which attempt counts, each with those servers.
    unaccepted: dict[int, list[int]] = field(default_factory=dict)
    # Whether a rank that ran again has taken other records, or a skip is in doubt.
    is_misplanned: bool = False
    shares: Shares | None = None  # It has them if several replicas are to add it up.
    # When it began, when its micro-batches had all ended, and when its sums had been made.
    planned_at: float = 0.0
    computed_at: float = 0.0
    applying_at: float = 0.0
    # What its micro-batches took together, and how much of that they waited for other machines.
    busy_seconds: float = 0.0
    network_seconds: float = 0.0

    @property
    def has_records(self) -> bool:
        return any(each.records for each in self.closures)


class Work(NamedTuple):
    """What all attempts of one micro-batch do. With no `place`, it is a look ahead in a shard."""

    template: Closure
    round: Round
    place: StepRank | None
    shard: RunningShard | None
    leases: list[Lease]
