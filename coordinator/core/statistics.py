"""A snapshot of a coordinator, for users and tests alike."""

from dataclasses import dataclass

from coordinator.core.closure import CANCELLED, FAILED, SUCCEEDED
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.replicas.group import Replicas
from coordinator.core.servers.requests import Server, Servers


@dataclass(frozen=True)
class ProcessStatistics:
    """A worker is starting, idle, busy, set aside or stopping. A server is starting or serving.

    The state of a server that holds a replica is "catching up" or "replica".
    """

    index: int
    pid: int | None
    host: str | None
    state: str
    restarts: int = 0
    closure: str | None = None  # The name of the closure that a worker is running.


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

    global_step: int = 0
    replicas: int = 0  # How many current copies there are of the replicated objects.
    is_threatened: bool = False  # Whether some object is only on hosts that have had notice.


def snapshot(
    scheduler: Scheduler,
    servers: Servers,
    replicas: Replicas,
    workers_lost: int,
    step: int,
    is_threatened: bool,
) -> Statistics:
    queue, backlog, totals = scheduler.queue, scheduler.backlog, scheduler.queue.totals
    workers = sorted(scheduler.fleet.workers.values(), key=lambda worker: worker.seat.index)
    numbered, counted = sorted(servers.numbered, key=lambda each: each.index), set(replicas.counted)
    states = [(each, each.state) for each in numbered] + [
        (each.server, "replica" if each in counted else "catching up")
        for each in replicas.members.all
        if not each.is_gone
    ]
    return Statistics(
        generation=queue.generation,
        queued=backlog.count,
        queued_bytes=backlog.bytes,
        inflight=queue.inflight,
        draining=queue.draining,
        scheduled=totals.scheduled,
        succeeded=totals.settled[SUCCEEDED],
        failed=totals.settled[FAILED],
        cancelled=totals.settled[CANCELLED],
        retried=totals.retried,
        workers_lost=workers_lost,
        global_step=step,
        workers=tuple(map(_of_worker, workers)),
        servers=tuple(_of_server(*each) for each in states),
        replicas=len(counted) if replicas.objects else 0,
        is_threatened=is_threatened,
    )


def _of_worker(worker: Worker) -> ProcessStatistics:
    seat, host = worker.seat, worker.host.offer.host
    closure = worker.closures[0].name if worker.closures else None
    return ProcessStatistics(seat.index, worker.pid, host, worker.state, seat.restarts, closure)


def _of_server(server: Server, state: str) -> ProcessStatistics:
    host = None if server.host is None else server.host.offer.host
    return ProcessStatistics(server.index, server.pid, host, state)
