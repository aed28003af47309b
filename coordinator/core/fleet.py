"""Hosts and workers: who exists, who is free, and who is to be started or let go.

The user asks for a number of *slots*. Each holds one worker at a time; when that is lost, the
next has the slot's index and a new id.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from logging import WARNING
from typing import Any

from coordinator.core.closure import Closure
from coordinator.core.effects import Effects
from coordinator.core.settings import Settings
from workers.errors import WorkerStartError
from workers.wire import failures
from workers.wire.messages import Failure, Kill, Message, Offer, Spawn, Start, Stop

START_TRIES = 5  # in a row, for one slot
FIRST_BACKOFF = 0.1  # doubled each time
DYING_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class Host:
    id: int
    offer: Offer
    last_heard: float
    is_leaving: bool = False
    seats: set[int] = field(default_factory=set)  # of its workers, for sharing out GPUs
    processes: set[int] = field(default_factory=set)  # until each is known to be gone
    stored: dict[int, int] = field(default_factory=dict)  # the version of each shared value

    @property
    def workers(self) -> int:
        return len(self.seats)

    @property
    def room(self) -> float:
        capacity = math.inf if self.offer.workers is None else self.offer.workers
        return 0 if self.is_leaving else capacity - self.workers


@dataclass(eq=False, slots=True)
class Slot:
    index: int
    worker: "Worker | None" = None
    restarts: int = -1
    failed_starts: int = 0
    not_before: float = -math.inf
    has_given_up: bool = False


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    slot: Slot
    host: Host
    seat: int
    pid: int | None = None
    is_connected: bool = False
    preparing: int = 1  # answers owed for `Start` and `Install`
    was_ready: bool = False
    is_retiring: bool = False  # finishes what it has, and is then told to stop
    is_doomed: bool = False  # has been told to stop, or is being killed
    was_killed: bool = False  # by us
    start_failure: Failure | None = None
    kill_at: float = math.inf

    # The batch in hand. `closures` is what is unsettled of it, and starts at `position`.
    is_busy: bool = False
    batch: int = 0
    position: int = 0
    closures: list[Closure] = field(default_factory=list)
    timeout_at: float = math.inf

    @property
    def state(self) -> str:
        if self.is_retiring or self.is_doomed:
            return "stopping"
        return "busy" if self.is_busy else "starting" if self.preparing else "idle"

    def describe(self) -> dict[str, Any]:
        return {"worker": self.slot.index, "pid": self.pid, "host": self.host.offer.host}

    def __str__(self) -> str:
        return f"worker {self.slot.index} (pid {self.pid} on {self.host.offer.host})"


class Fleet:
    def __init__(
        self,
        effects: Effects,
        settings: Settings,
        ids: Iterator[int],
        on_start_error: Callable[[Failure], None],
    ) -> None:
        self.hosts: dict[int, Host] = {}
        self.workers: dict[int, Worker] = {}
        self.idle: dict[int, Worker] = {}
        self.target = settings.workers
        self.losses = 0
        self.needs_placing = True
        self._effects = effects
        self._settings = settings
        self._ids = ids
        self._on_start_error = on_start_error
        self._slots: list[Slot] = []

    @property
    def size(self) -> int:
        """How many workers there should be."""
        if self.target is not None:
            return self.target
        return sum(host.offer.workers or 0 for host in self.hosts.values())

    @property
    def is_launched(self) -> bool:
        pids = [worker.pid for worker in self.workers.values()]
        return len(pids) >= self.size and all(pids)

    def resize(self, target: int, now: float) -> None:
        self.target = target
        self.try_again()
        for worker in list(self.workers.values()):
            if worker.slot.index >= target:
                self.retire(worker, now)

    def try_again(self) -> None:
        self.needs_placing = True
        for slot in self._slots:
            if slot.has_given_up:
                slot.has_given_up, slot.failed_starts = False, 0

    def place(self, now: float) -> None:
        """Start a worker for each empty slot that may have one, on the emptiest host."""
        self.needs_placing = False
        size = self.size
        self._slots += [Slot(index) for index in range(len(self._slots), size)]
        for slot in self._slots[:size]:
            if slot.worker or slot.has_given_up or not self._effects.is_due(slot.not_before, now):
                continue
            if not (hosts := [host for host in self.hosts.values() if host.room > 0]):
                return
            self._spawn(slot, min(hosts, key=lambda host: host.workers), size)

    def connected(self, worker: Worker) -> None:
        settings, slot = self._settings, worker.slot
        worker.is_connected = True
        start = Start(
            settings.run,
            slot.index,
            slot.restarts,
            settings.setup,
            settings.async_backend,
            settings.log_level,
            settings.server_timeout,
            is_traced=settings.is_traced,
        )
        self._effects.send(worker.id, start)

    def tell(self, worker: Worker, message: Message, *, prepares: bool = False) -> None:
        if worker.is_connected and not worker.is_doomed:
            self._effects.send(worker.id, message)
            if prepares:
                worker.preparing += 1
                self.idle.pop(worker.id, None)

    def broadcast(self, message: Message, *, prepares: bool = False) -> None:
        for worker in self.workers.values():
            self.tell(worker, message, prepares=prepares)

    def prepared(self, worker: Worker, failure: Failure | None, now: float) -> None:
        if failure is not None:
            worker.start_failure = failure
            self.kill(worker, "failed in `setup`")
        if worker.start_failure is not None:
            return
        worker.preparing -= 1
        if not worker.preparing:
            worker.slot.failed_starts, worker.slot.has_given_up = 0, False
            if not worker.was_ready:
                worker.was_ready = True
                self._effects.note(
                    "worker_ready", **worker.describe(), restarts=worker.slot.restarts
                )
            self.release(worker, now)

    def release(self, worker: Worker, now: float) -> None:
        """The worker may have nothing left to do."""
        if worker.is_busy or worker.is_doomed:
            return
        if worker.is_retiring:
            self.tell(worker, Stop())
            worker.is_doomed = True
            worker.kill_at = self._effects.tick_by(now + self._settings.grace)
        elif not worker.preparing:
            self.idle[worker.id] = worker

    def retire(self, worker: Worker, now: float) -> None:
        worker.is_retiring = True
        self.idle.pop(worker.id, None)
        if worker.was_ready:
            self.release(worker, now)
        else:
            self.kill(worker, "was no longer needed")

    def kill(self, worker: Worker, cause: str) -> None:
        worker.is_doomed, worker.kill_at = True, math.inf
        self.idle.pop(worker.id, None)
        self._effects.send(worker.host.id, Kill(worker.id, cause))

    def disconnected(self, worker: Worker, now: float) -> None:
        """Most likely it is dying. Killing it at once would hide how."""
        worker.is_doomed, worker.is_connected = True, False
        self.idle.pop(worker.id, None)
        worker.kill_at = self._effects.tick_by(now + DYING_SECONDS)

    def tick(self, now: float) -> None:
        self.needs_placing = True
        for worker in self.workers.values():
            if not self._effects.is_due(worker.kill_at, now):
                continue
            if worker.is_connected:
                worker.was_killed = True
                self._effects.note("worker_killed", WARNING, **worker.describe())
                self.kill(worker, f"was killed for not stopping in {self._settings.grace:g} s")
            else:
                self.kill(worker, "was killed because its connection broke")

    def remove(self, worker: Worker, cause: str, evicted: bool, now: float) -> None:
        """The worker is gone, or out of reach for good."""
        slot = worker.slot
        del self.workers[worker.id]
        self.idle.pop(worker.id, None)
        self._effects.hang_up(worker.id)
        worker.host.seats.remove(worker.seat)
        slot.worker, self.needs_placing = None, True
        if worker.is_retiring and not worker.closures:
            self._effects.note("worker_stopped", **worker.describe())
            return
        if worker.start_failure is not None:
            cause = f"failed in `setup` with {failures.summary(worker.start_failure)}"
        self.losses += 1
        self._effects.note("worker_lost", WARNING, **worker.describe(), cause=cause)
        if worker.preparing and not (worker.is_busy or evicted or slot.has_given_up):
            slot.not_before = now + FIRST_BACKOFF * 2**slot.failed_starts
            slot.failed_starts += 1
            if slot.failed_starts >= START_TRIES:
                problem = f"{worker} failed to start {START_TRIES} times in a row. It last {cause}"
                self._give_up(problem, worker.start_failure)

    def _spawn(self, slot: Slot, host: Host, size: int) -> None:
        try:
            env = self._settings.env(slot.index, slot.restarts + 1)
        except Exception as error:
            failure = failures.capture(error)
            self._give_up(f"`env` failed with {failures.summary(failure)}", failure)
            return
        slot.restarts += 1
        seat = next(seat for seat in itertools.count() if seat not in host.seats)
        slot.worker = worker = Worker(next(self._ids), slot, host, seat)
        self.workers[worker.id] = worker
        host.seats.add(seat)
        host.processes.add(worker.id)
        self._effects.send(host.id, Spawn(worker.id, False, env, size, seat))

    def _give_up(self, problem: str, cause: Failure | None) -> None:
        # The others that are still starting most likely share the cause: one error will do.
        for slot in self._slots:
            if slot.worker is None or slot.worker.preparing:
                slot.has_given_up, slot.not_before = True, -math.inf
        self._on_start_error(start_error(problem, cause))


def start_error(problem: str, cause: Failure | None = None) -> Failure:
    failure = failures.capture(WorkerStartError(problem))
    failure.cause = cause
    return failure
