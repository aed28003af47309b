"""What the rest of the library may ask of the core."""

from collections.abc import Iterable
from typing import Any

from coordinator.core.backlog import Backlog
from coordinator.core.closure import Closure
from coordinator.core.datasets import Datasets
from coordinator.core.fleet import Fleet
from coordinator.core.placements.partial_runs import PartialRunState
from coordinator.core.queue import ClosureQueue, Phase
from coordinator.core.resources import Resources
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.directory import Directory
from coordinator.core.servers.moves import Moves
from coordinator.core.servers.replicas.group import Replicas
from coordinator.core.servers.requests import Servers
from coordinator.core.staffing import Staffing
from coordinator.core.statistics import Statistics, snapshot
from coordinator.core.steps.loop import StepLoop
from coordinator.core.training import Training
from workers.wire.protocol.base import Failure

_SETTLING = (Phase.WINDING_DOWN, Phase.DRAINING, Phase.CLOSING)


class Queries:
    """The half of `CoordinatorState` that changes nothing.

    The methods need the runtime's lock. Any thread may read a property without it, as a hint that
    may already be out of date.
    """

    _scheduler: Scheduler
    _queue: ClosureQueue
    _backlog: Backlog
    _fleet: Fleet
    _staffing: Staffing
    _servers: Servers
    _directory: Directory
    _replicas: Replicas
    _moves: Moves
    _resources: Resources
    _datasets: Datasets
    _training: Training
    _steps: StepLoop | None
    _open_runs: set[PartialRunState]
    _checkpointer: object  # The save or restore whose turn it is.

    @property
    def phase(self) -> Phase:
        return self._queue.phase

    @property
    def generation(self) -> int:
        return self._queue.generation

    @property
    def error(self) -> Failure | None:
        return self._queue.error

    @property
    def errors_reported(self) -> int:
        return self._queue.totals.errors_reported

    @property
    def is_draining(self) -> bool:
        """Whether closures are still stopping after an error, a cancel-all or a close."""
        return self._queue.phase in _SETTLING

    @property
    def queued(self) -> int:
        return self._backlog.count

    @property
    def inflight(self) -> int:
        return self._queue.inflight

    @property
    def free_places(self) -> float:
        return self._backlog.free_places

    @property
    def worker_count(self) -> int:
        return len(self._fleet.workers)

    @property
    def has_idle_worker(self) -> bool:
        return bool(self._fleet.idle)

    @property
    def target_workers(self) -> int | None:
        return self._staffing.target

    @property
    def global_step(self) -> int:
        return self._training.step

    @property
    def loop(self) -> int:
        """The number of the latest loop of steps."""
        return self._training.loop

    @property
    def has_stepped(self) -> bool:
        return self._training.has_stepped

    @property
    def is_applying(self) -> bool:
        return self._steps is not None and self._steps.is_applying

    @property
    def has_partial_step(self) -> bool:
        return self._training.has_partial_step

    @property
    def needs_restore(self) -> bool:
        """Whether objects have been lost with a server, or a step has been applied in part."""
        return bool(self._directory.lost) or self._training.has_partial_step

    @property
    def edits(self) -> int:
        """It rises with every step, write and restore, so equal counts mean an equal state."""
        return self._servers.edits

    @property
    def lacks_hosts_for_servers(self) -> bool:
        return self._servers.lacks_hosts

    @property
    def may_move_servers(self) -> bool:
        return self._servers.may_be_misplaced

    @property
    def is_moving_servers(self) -> bool:
        return self._moves.are_under_way

    def is_state_threatened(self) -> bool:
        """Whether the only copies of some objects are on hosts that have had notice."""
        hosts = [each.host for each in self._servers.numbered if each.host]
        return self._replicas.is_threatened or any(each.is_leaving for each in hosts)

    @property
    def is_held(self) -> bool:
        """Whether a save or a restore is under way."""
        return self._checkpointer is not None

    @property
    def has_open_partial_run(self) -> bool:
        return bool(self._open_runs)

    @property
    def needs_hosts(self) -> bool:
        return bool(self._backlog.count or self._servers.by_id)

    def accepts(self, size: int) -> bool:
        return self._queue.phase is Phase.ACCEPTING and self._backlog.has_room(size)

    def is_done(self) -> bool:
        return self._queue.phase is Phase.ACCEPTING and not (self.queued or self.inflight)

    def is_launched(self) -> bool:
        return self._staffing.is_launched

    def is_any_worker_starting(self) -> bool:
        """Whether a worker is in `setup` or building a resource, with no closure to end first."""
        return any(each.state == "starting" for each in self._fleet.workers.values())

    def planned_workers(self) -> int:
        return self._staffing.size

    def is_shared(self, handle: int, version: int) -> bool:
        return self._resources.is_everywhere(handle, version)

    def epoch(self, handle: int) -> int:
        return self._datasets.by_handle[handle].epoch

    def positions(self, handles: Iterable[int] | None = None) -> dict[int, dict[str, Any]]:
        datasets = self._datasets.by_handle
        return {each: datasets[each].save() for each in (datasets if handles is None else handles)}

    def shard_count(self, handle: int) -> int:
        return len(self._datasets.by_handle[handle].positions)

    def has_read_all(self, handles: tuple[int, ...]) -> bool:
        return self._datasets.has_ended(handles)

    def statistics(self) -> Statistics:
        lost, step = self._staffing.workers_lost, self.global_step
        parts = self._scheduler, self._servers, self._replicas
        return snapshot(*parts, lost, step, self.is_state_threatened())

    def process_ids(self) -> dict[str, int]:
        """The core's own ids for the live processes, by names such as "worker 0" and "server 1"."""
        workers = {f"worker {each.seat.index}": id for id, each in self._fleet.workers.items()}
        servers = [*self._servers.numbered, *(each.server for each in self._replicas.counted)]
        return workers | {each.label: each.id for each in servers}

    def batch_of(self, peer: int) -> tuple[int, list[Closure]] | None:
        """A worker's index, and the closures of its batch that have yet to finish."""
        worker = self._fleet.workers.get(peer)
        return None if worker is None else (worker.seat.index, worker.closures.copy())

    def running(self) -> dict[int, Closure]:
        """The closure that each busy worker is running, by the worker's index."""
        workers = self._fleet.workers.values()
        return {each.seat.index: each.closures[0] for each in workers if each.closures}
