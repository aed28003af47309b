"""A snapshot of a coordinator, for users and tests alike."""

from dataclasses import dataclass

from coordinator.core.closure import CANCELLED, FAILED, SUCCEEDED
from coordinator.core.fleet import Worker
from coordinator.core.machine import Machine
from coordinator.core.servers import Server


@dataclass(frozen=True)
class ProcessStatistics:
    """A worker is starting, idle, busy or stopping. A server is starting or serving."""

    index: int
    pid: int | None
    host: str | None
    state: str
    restarts: int = 0
    closure: str | None = None  # the name of the one that a worker is running


@dataclass(frozen=True)
class Statistics:
    generation: int
    queued: int
    queued_bytes: int
    inflight: int
    draining: int

    scheduled: int
    succeeded: int
    failed: int
    cancelled: int
    retried: int
    workers_lost: int

    workers: tuple[ProcessStatistics, ...]
    servers: tuple[ProcessStatistics, ...]


def snapshot(machine: Machine) -> Statistics:
    queue = machine.queue
    workers = sorted(machine.fleet.workers.values(), key=lambda worker: worker.slot.index)
    servers = sorted(machine.servers.by_id.values(), key=lambda server: server.index)
    return Statistics(
        generation=queue.generation,
        queued=queue.queued,
        queued_bytes=queue.queued_bytes,
        inflight=queue.inflight,
        draining=queue.draining,
        scheduled=queue.scheduled,
        succeeded=queue.totals[SUCCEEDED],
        failed=queue.totals[FAILED],
        cancelled=queue.totals[CANCELLED],
        retried=queue.retried,
        workers_lost=machine.fleet.losses,
        workers=tuple(map(_of_worker, workers)),
        servers=tuple(map(_of_server, servers)),
    )


def _of_worker(worker: Worker) -> ProcessStatistics:
    slot, host = worker.slot, worker.host.offer.host
    closure = worker.closures[0].name if worker.closures else None
    return ProcessStatistics(slot.index, worker.pid, host, worker.state, slot.restarts, closure)


def _of_server(server: Server) -> ProcessStatistics:
    host = None if server.host is None else server.host.offer.host
    return ProcessStatistics(server.index, server.pid, host, server.state)
