"""Workloads for this library alone: what a longer queue or a larger fleet costs."""

import statistics
import time
import tracemalloc
from collections import deque
from functools import partial

from coordinator.core.closure import Options
from coordinator.core.settings import Settings
from coordinator.core.state import CoordinatorState
from coordinator.scheduling.packing import Packer
from tests.benchmarks import closures
from tests.benchmarks.stage import check, check_increments, occupied
from tests.benchmarks.workloads import timed
from workers.wire.protocol.supervisor import Heartbeat, Offer, Spawn, Spawned
from workers.wire.protocol.worker import BatchResult, Prepared, RunBatch, Start

WORKERS_PER_HOST = 8


def _fill(contestant, count):
    submit = contestant.submitter(closures.increment)
    handles = [submit(n) for n in range(count)]
    check(contestant.c.statistics().queued == count, "the closures did not stay queued")
    return handles


def queue_cost(contestant, count):
    """Seconds a closure, from `schedule` to its result, when all are queued before any runs."""
    while True:
        with occupied(contestant):
            filling, handles = timed(_fill, contestant, count)
        draining, results = timed(contestant.gather, handles)
        check_increments(results, count)
        del handles, results
        yield (filling + draining) / count


def queued_bytes(contestant, count=20_000):
    while True:
        with occupied(contestant):
            tracemalloc.start()
            handles = _fill(contestant, count)
            size, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        check_increments(contestant.gather(handles), count)
        yield size / count


def question_cost(contestant, ask, count):
    with occupied(contestant):
        try:
            _fill(contestant, count)
            while True:
                asked = [timed(ask, contestant.c) for _ in range(200)]
                check(not any(answer for _, answer in asked), "a full queue was called done")
                yield statistics.median(seconds for seconds, _ in asked)
        finally:
            contestant.c.cancel_all()


class SimulatedFleet:
    """The real core, with plain events for hosts and workers, and a clock that we move."""

    def __init__(self, workers):
        self.core, self.now = CoordinatorState(Settings(workers=workers)), 0.0
        self.running = deque()
        self.hosts = [self.core.peers.new_host_id() for _ in range(0, workers, WORKERS_PER_HOST)]
        for host in self.hosts:
            self.core.peers.receive(host, Offer(f"host-{host}", WORKERS_PER_HOST, True))
        self._turn()
        check(self.core.worker_count == workers, "the simulated workers did not start")

    def run(self, queued, seconds_each):
        """Each worker echoes its arguments. The core takes a turn after every answer."""
        core, running, next_beat = self.core, self.running, self.now
        workers = core.worker_count
        check(all(map(core.submit, queued)), "the queue refused a closure")
        self._turn()
        while running:
            worker, calls = running.popleft()
            seconds = seconds_each * len(calls)
            self.now += seconds / workers
            if self.now >= next_beat:
                next_beat = self.now + 1
                for host in self.hosts:
                    core.peers.receive(host, Heartbeat())
            core.peers.receive(worker, BatchResult([call[-1] for call in calls], seconds))
            self._turn()

    def _turn(self):
        core, effects = self.core, self.core.effects
        core.set_time(self.now)
        core.advance()
        effects.settled, effects.changed = [], []
        while effects.sends:
            sends, effects.sends = effects.sends, []
            for peer, message in sends:
                match message:
                    case RunBatch():
                        self.running.append((peer, message.calls))
                    case Spawn():
                        core.peers.receive(peer, Spawned(message.id, message.id, None))
                        core.peers.connected(message.id)
                    case Start():
                        core.peers.receive(peer, Prepared())


def fleet_cost(_, workers, seconds_each, count):
    """The core's seconds a closure. Pickling, which no fleet changes, is left out."""
    fleet, packer, options = SimulatedFleet(workers), Packer(), Options()
    while True:
        queued = [packer.closure(closures.increment, (n,), None, options) for n in range(count)]
        sent = [closure.arguments for closure in queued]
        began = time.process_time()
        fleet.run(queued, seconds_each)
        seconds = time.process_time() - began
        check([closure.value for closure in queued] == sent, "a closure got another's result")
        yield seconds / count


WORKLOADS = {"queued-bytes": queued_bytes}
for label, count in {"10k": 10_000, "1m": 1_000_000}.items():
    WORKLOADS |= {
        f"queue-{label}": partial(queue_cost, count=count),
        f"join-{label}": partial(question_cost, ask=lambda c: c.join(timeout=0), count=count),
        f"done-{label}": partial(question_cost, ask=lambda c: c.done(), count=count),
    }
for size in (2, 1000):
    WORKLOADS |= {
        f"fleet-short-{size}": partial(fleet_cost, workers=size, seconds_each=1e-6, count=250_000),
        f"fleet-long-{size}": partial(fleet_cost, workers=size, seconds_each=0.01, count=20_000),
    }
