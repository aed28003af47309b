"""Which workers should exist, on which hosts, and what to do when they fail to start.

The user asks for a number of *seats*. Each holds one worker at a time. When that worker is lost,
its replacement gets the seat's index and a new id.
"""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from logging import WARNING
from typing import Generic, TypeVar

from coordinator.core.closure import FAILED
from coordinator.core.effects import Effects, Topic
from coordinator.core.fleet import Fleet
from coordinator.core.queue import ClosureQueue, Phase
from coordinator.core.records import Host, LocalRanks, Seat, Worker
from coordinator.core.settings import Settings
from coordinator.core.timers import Timers
from workers.common.errors import WorkerStartError
from workers.wire.protocol.base import Failure
from workers.wire.protocol.supervisor import Spawn
from workers.wire.serialization import failures

T = TypeVar("T", int, tuple[int, int])

START_TRIES = 5  # In a row, for one seat.
FIRST_BACKOFF = 0.1  # The pause before a second try. It doubles each time.


class Staffing:
    """Owns the hosts and the seats, and fills each vacant seat on the emptiest host."""

    def __init__(
        self,
        effects: Effects,
        timers: Timers,
        settings: Settings,
        ids: Iterator[int],
        fleet: Fleet,
        queue: ClosureQueue,
    ) -> None:
        self.hosts: dict[int, Host] = {}
        self.target = settings.workers
        self.workers_lost = 0
        self._effects = effects
        self._timers = timers
        self._has_env_function = settings.has_env_function
        self._host_timeout = settings.host_timeout
        self._ids = ids
        self._fleet = fleet
        self._queue = queue
        self._seats: list[Seat] = []
        self._capacity = 0  # Of all the hosts together.
        self._ranks: dict[tuple[str, str], LocalRanks] = {}
        self._set_aside: list[Host] = []
        self._unlaunched: set[int] = set()
        self._needs_filling = True
        # Either may have entries that no longer hold. Those are passed over when they come up.
        self._vacant: _Heap[int] = _Heap()
        self._roomy: _Heap[tuple[int, int]] = _Heap()  # A number of workers, and a host's id.

    @property
    def size(self) -> int:
        """How many workers there should be."""
        if self.target is not None:
            return self.target
        unusable = sum((host.offer.workers or 0) - len(host.workers) for host in self._set_aside)
        return self._capacity - unusable

    @property
    def is_launched(self) -> bool:
        return bool(self.hosts) and len(self._fleet.workers) >= self.size and not self._unlaunched

    # Hosts

    def add_host(self, host: Host) -> None:
        self.hosts[host.id], host.is_set_aside = host, False
        if host.offer.gpus:  # Several hosts may run on one machine.
            host.ranks = self._ranks.setdefault((host.offer.host, host.offer.gpus), host.ranks)
        self._capacity += host.offer.workers or 0
        self.consider(host)

    def remove_host(self, host: Host) -> None:
        del self.hosts[host.id]
        self._capacity -= host.offer.workers or 0
        if host in self._set_aside:
            self._set_aside.remove(host)
        self._effects.changed.append(Topic.FLEET)

    def warn_unless_hosts_are_due(self, warn: Callable[[], object]) -> None:
        """Work has waited a while. That is no fault if the fleet is known to come and go."""
        if self._host_timeout is None or self.hosts:
            warn()
        else:
            self._effects.log("no_hosts", limit=self._host_timeout)

    def consider(self, host: Host) -> None:
        """The host may have room for another worker now."""
        self._roomy.push((len(host.workers), host.id))
        self._needs_filling = True

    def cannot_use(self, host: Host, problem: str, cause: Failure | None) -> None:
        """Workers do not start on this host. That is an error only if there is no other host."""
        if not any(other.takes_workers for other in self.hosts.values() if other is not host):
            self._give_up(problem, cause)
            return
        self.set_aside(host)
        self._effects.warn(f"host {host.offer.host} is set aside, and the others go on: {problem}")
        for seat in self._seats:
            if seat.worker is None or seat.worker.host is host:
                seat.failed_starts = 0
                seat.backoff.stop()
                self._vacate(seat)

    def set_aside(self, host: Host) -> None:
        host.is_set_aside = True
        if host.id in self.hosts and host not in self._set_aside:
            self._set_aside.append(host)

    def take_back(self, host: Host) -> None:
        if host in self._set_aside:
            self._set_aside.remove(host)
            host.is_set_aside = False
            self.consider(host)

    # Seats

    def resize(self, target: int) -> None:
        self.target = target
        self.try_again()
        for seat in self._seats[target:]:
            if seat.worker is not None:
                self._fleet.retire(seat.worker)

    def try_again(self) -> None:
        """Give the hosts and seats that had been given up another chance."""
        self._needs_filling = True
        while self._set_aside:
            self.take_back(self._set_aside[-1])
        for seat in self._seats:
            if seat.has_given_up:
                seat.has_given_up, seat.failed_starts = False, 0
                self._vacate(seat)

    def fill(self) -> None:
        if not self._needs_filling:
            return
        self._fleet.planned = size = self.size
        for index in range(len(self._seats), size):
            self._seats.append(Seat(index))
            self._vacant.push(index)
        while self._vacant and self._vacant.first < size and (host := self._emptiest_host()):
            seat = self._seats[self._vacant.pop()]
            if seat.worker or seat.has_given_up or seat.backoff.is_running or seat.awaits_env:
                continue
            if seat.env is not None or not self._has_env_function:
                self._spawn(seat, host, size)
            else:
                seat.awaits_env = True
                self._effects.env_requests.append((seat.index, seat.restarts + 1))
        self._needs_filling = False
        self._effects.changed.append(Topic.FLEET)

    def set_env(self, index: int, env: dict[str, str] | Failure) -> None:
        seat = self._seats[index]
        seat.awaits_env = False
        if not isinstance(env, Failure):
            seat.env = env
            self._vacate(seat)
        elif not seat.has_given_up:
            self._give_up(f"`env` failed with {failures.summary(env)}", env)

    def fail(self, problem: str, cause: Failure | None = None) -> None:
        """Fail all queued work with `WorkerStartError`."""
        if self._queue.phase not in (Phase.CLOSING, Phase.CLOSED):
            failure = failures.capture(WorkerStartError(problem))
            failure.cause = cause
            self._queue.cancel_all(failure, queued_become=FAILED)

    # Workers

    def launched(self, worker: Worker, pid: int) -> None:
        worker.pid = pid
        self._unlaunched.discard(worker.id)
        if not self._unlaunched:
            self._effects.changed.append(Topic.FLEET)

    def remove(self, worker: Worker, cause: str, evicted: bool) -> None:
        """The worker is gone, or is out of reach for good."""
        seat, host = worker.seat, worker.host
        self._fleet.remove(worker)
        self._unlaunched.discard(worker.id)
        del host.workers[worker.id]
        host.ranks.give_back(worker.local_rank)
        seat.worker = None
        self._vacate(seat)
        self.consider(host)
        if worker.is_retiring and not worker.closures:
            self._effects.log("worker_stopped", **worker.describe())
            return
        cause = worker.refusal or cause
        if worker.start_failure is not None:
            cause = f"failed in `setup` with {failures.summary(worker.start_failure)}"
        self.workers_lost += 1
        self._effects.log("worker_lost", WARNING, **worker.describe(), cause=cause)
        is_excused = evicted or seat.has_given_up or host.is_set_aside
        if worker.preparing and not (worker.is_busy or is_excused):
            pause = FIRST_BACKOFF * 2**seat.failed_starts
            seat.backoff = self._timers.after(pause, partial(self._vacate, seat))
            seat.failed_starts += 1
            if seat.failed_starts >= START_TRIES:
                problem = f"{worker} failed to start {START_TRIES} times in a row. It last {cause}"
                self.cannot_use(host, problem, worker.start_failure)

    def _vacate(self, seat: Seat) -> None:
        self._vacant.push(seat.index)
        self._needs_filling = True

    def _emptiest_host(self) -> Host | None:
        while self._roomy:
            workers, id = self._roomy.first
            if (host := self.hosts.get(id)) and host.has_room and len(host.workers) == workers:
                return host
            self._roomy.pop()
        return None

    def _spawn(self, seat: Seat, host: Host, size: int) -> None:
        env, seat.env = seat.env or {}, None
        seat.restarts += 1
        rank = host.ranks.take()
        seat.worker = worker = Worker(next(self._ids), seat, host, rank)
        self._fleet.workers[worker.id] = host.workers[worker.id] = worker
        self._unlaunched.add(worker.id)
        host.processes.add(worker.id)
        self.consider(host)
        self._effects.send(
            host.id, Spawn(worker.id, False, env, size, rank, f"worker {seat.index}")
        )

    def _give_up(self, problem: str, cause: Failure | None) -> None:
        # The workers that are still starting most likely share the cause, so one error will do.
        for seat in self._seats:
            if seat.worker is None or seat.worker.preparing:
                seat.has_given_up = True
                seat.backoff.stop()
        self.fail(problem, cause)


class _Heap(Generic[T]):
    """A heap that holds each item at most once."""

    def __init__(self) -> None:
        self._heap: list[T] = []
        self._items: set[T] = set()

    def __bool__(self) -> bool:
        return bool(self._heap)

    @property
    def first(self) -> T:
        return self._heap[0]

    def push(self, item: T) -> None:
        if item not in self._items:
            self._items.add(item)
            heapq.heappush(self._heap, item)

    def pop(self) -> T:
        self._items.remove(self._heap[0])
        return heapq.heappop(self._heap)
