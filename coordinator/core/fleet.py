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
    is_set_aside: bool = False  # as workers fail to start there
    seats: set[int] = field(default_factory=set)  # of its workers, for sharing out GPUs
    processes: set[int] = field(default_factory=set)  # until each is known to be gone
    stored: dict[int, int] = field(default_factory=dict)  # the version of each shared value
    lacks: set[int] = field(default_factory=set)  # shared values from before it joined

    @property
    def workers(self) -> int:
        return len(self.seats)

    @property
    def room(self) -> float:
        capacity = math.inf if self.offer.workers is None else self.offer.workers
        return capacity - self.workers if self.takes_workers and not self.lacks else 0

    @property
    def takes_workers(self) -> bool:
        return self.offer.workers != 0 and not (self.is_leaving or self.is_set_aside)


@dataclass(eq=False, slots=True)
class Slot:
    index: int
    worker: "Worker | None" = None
    restarts: int = -1
    failed_starts: int = 0
    not_before: float = -math.inf
    has_given_up: bool = False
    env: dict[str, str] | None = None  # from the user's function, for its next worker
    awaits_env: bool = False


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
    refusal: str | None = None  # why we would not take its connection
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
        self.absent: dict[int, Host] = {}  # hosts of servers, while they dial again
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
        hosts = self.hosts.values()
        return sum(host.workers if host.is_set_aside else host.offer.workers or 0 for host in hosts)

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
        for host in self.hosts.values():
            host.is_set_aside = False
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
            if slot.env is not None or not self._settings.has_env_function:
                self._spawn(slot, min(hosts, key=lambda host: host.workers), size)
            elif not slot.awaits_env:
                slot.awaits_env = True
                self._effects.env_requests.append((slot.index, slot.restarts + 1))

    def got_env(self, index: int, env: dict[str, str] | Failure) -> None:
        slot = self._slots[index]
        slot.awaits_env, self.needs_placing = False, True
        if not isinstance(env, Failure):
            slot.env = env
        elif not slot.has_given_up:
            self._give_up(f"`env` failed with {failures.summary(env)}", env)

    def cannot_use(self, host: Host, problem: str, cause: Failure | None) -> None:
        """Workers do not start on this host. That is an error only if there is no other."""
        if not any(other.takes_workers for other in self.hosts.values() if other is not host):
            self._give_up(problem, cause)
            return
        host.is_set_aside = True
        self._effects.warn(f"host {host.offer.host} is set aside, and the others go on: {problem}")
        for slot in self._slots:
            if slot.worker is None or slot.worker.host is host:
                slot.failed_starts, slot.not_before = 0, -math.inf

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
        cause = worker.refusal or cause
        if worker.start_failure is not None:
            cause = f"failed in `setup` with {failures.summary(worker.start_failure)}"
        self.losses += 1
        self._effects.note("worker_lost", WARNING, **worker.describe(), cause=cause)
        is_excused = evicted or slot.has_given_up or worker.host.is_set_aside
        if worker.preparing and not (worker.is_busy or is_excused):
            slot.not_before = now + FIRST_BACKOFF * 2**slot.failed_starts
            slot.failed_starts += 1
            if slot.failed_starts >= START_TRIES:
                problem = f"{worker} failed to start {START_TRIES} times in a row. It last {cause}"
                self.cannot_use(worker.host, problem, worker.start_failure)

    def _spawn(self, slot: Slot, host: Host, size: int) -> None:
        env, slot.env = slot.env or {}, None
        slot.restarts += 1
        seat = next(seat for seat in itertools.count() if seat not in host.seats)
        slot.worker = worker = Worker(next(self._ids), slot, host, seat)
        self.workers[worker.id] = worker
        host.seats.add(seat)
        host.processes.add(worker.id)
        self._effects.send(
            host.id, Spawn(worker.id, False, env, size, seat, f"worker {slot.index}")
        )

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
