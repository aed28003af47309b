"""What the core knows about one host, one seat and one worker."""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import Any

from coordinator.core.closure import Closure
from coordinator.core.effects import Pending
from coordinator.core.timers import NO_TIMER, Timer
from workers.wire.protocol.base import Failure
from workers.wire.protocol.supervisor import Offer


class LocalRanks:
    """Numbers the workers that choose among the same GPUs, each with the lowest that is free."""

    def __init__(self) -> None:
        self._unused = itertools.count()
        self._returned: list[int] = []

    def take(self) -> int:
        return heapq.heappop(self._returned) if self._returned else next(self._unused)

    def give_back(self, rank: int) -> None:
        heapq.heappush(self._returned, rank)


@dataclass(eq=False, slots=True)
class Host:
    id: int
    offer: Offer
    last_heard: float
    silence: Timer = NO_TIMER
    suspicion: Timer = NO_TIMER
    is_suspected: bool = False  # It has been silent for a moment, so it is given no work.
    trusted_at: float = 0.0  # When the last such silence ended.
    has_hung_up: bool = False  # Its own machine has said that its process has ended.
    cut_from: set["Host"] = field(default_factory=set)  # It is kept apart from these, for now.
    cuts: int = 0  # How often that has happened.
    is_leaving: bool = False
    is_set_aside: bool = False  # Workers fail to start there, so it is given no more.
    workers: dict[int, "Worker"] = field(default_factory=dict)
    ranks: LocalRanks = field(default_factory=LocalRanks)
    suspect_ranks: set[int] = field(default_factory=set)  # Their devices have failed before.
    processes: set[int] = field(default_factory=set)  # Each stays until its last output has come.
    versions: dict[int, int] = field(default_factory=dict)  # Of the shared values that it has.
    lacks: set[int] = field(default_factory=set)  # Shared values that it needs before any worker.
    requests: dict[int, Pending] = field(default_factory=dict)

    @property
    def takes_workers(self) -> bool:
        return self.offer.workers != 0 and not (self.is_leaving or self.is_set_aside)

    @property
    def takes_servers(self) -> bool:
        return self.offer.takes_servers and not self.is_leaving

    @property
    def takes_replica(self) -> bool:
        return (self.offer.takes_servers or bool(self.offer.machine)) and not self.is_leaving

    @property
    def has_room(self) -> bool:
        is_full = len(self.workers) == self.offer.workers
        return self.takes_workers and not (is_full or self.lacks)


@dataclass(eq=False, slots=True)
class Seat:
    """One of the workers that the user has asked for. It outlives each process that fills it."""

    index: int
    worker: "Worker | None" = None
    restarts: int = -1
    failed_starts: int = 0
    backoff: Timer = NO_TIMER
    has_given_up: bool = False
    env: dict[str, str] | None = None  # What the user's `env` function gave for its next worker.
    awaits_env: bool = False


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    seat: Seat
    host: Host
    local_rank: int
    pid: int | None = None
    is_connected: bool = False
    preparing: int = 1  # How many `Prepared` messages it still owes.
    was_ready: bool = False
    is_retiring: bool = False  # It finishes what it has, and is then told to stop.
    is_benched: bool = False  # Its device is in doubt, so it is given no work.
    is_doomed: bool = False  # It has been told to stop, or is being killed.
    outstayed_grace: bool = False
    is_excused: bool = False  # It is being killed for its machine's fault, and not its closure's.
    start_failure: Failure | None = None
    refusal: str | None = None  # Why the runtime would not take its connection.
    kill_timer: Timer = NO_TIMER

    # Its current batch. The first `finished` closures are done with, and `closures` has the rest.
    is_busy: bool = False
    batch: int = 0
    finished: int = 0
    closures: list[Closure] = field(default_factory=list)
    timeout_timer: Timer = NO_TIMER

    @property
    def state(self) -> str:
        if self.is_retiring or self.is_doomed:
            return "stopping"
        if self.is_benched:
            return "set aside"
        return "busy" if self.is_busy else "starting" if self.preparing else "idle"

    @property
    def takes_work(self) -> bool:
        return not (self.is_retiring or self.is_doomed or self.is_benched or self.host.is_suspected)

    def describe(self) -> dict[str, Any]:
        return {"worker": self.seat.index, "pid": self.pid, "host": self.host.offer.host}

    def __str__(self) -> str:
        return f"worker {self.seat.index} (pid {self.pid} on {self.host.offer.host})"
