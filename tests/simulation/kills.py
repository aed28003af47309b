"""Real workers, killed again and again while their closures write to a real server."""

import random
import time
from dataclasses import dataclass

import psutil

import coordinator
from tests.support import ready_workers, wait_until

WORKERS, CLOSURES_PER_KILL, WRITES = 3, 12, 3
MAX_GROWTH = 2 * 2**20  # bytes for each process; the allocator takes memory 1 MiB at a time


class Counter:
    def __init__(self):
        self.writes = self.total = 0

    def add(self, amount):
        self.writes += 1
        self.total += amount

    @coordinator.read_only
    def read(self):
        return self.writes, self.total


def step(counter, amount):
    for _ in range(WRITES):
        counter.add(amount)
        time.sleep(0.0005)
    return amount


@dataclass
class Outcome:
    kills: int
    closures: int
    retried: int
    writes: int
    early: dict  # for each lasting process, its resident bytes and its descriptors
    late: dict


def kill_workers(kills, seed=0):
    """Measures after a fifth of the kills, when the caches are warm, and after the last."""
    chance = random.Random(seed)
    closures = total = 0
    with coordinator.Coordinator(WORKERS) as c:
        counter = c.host(Counter)
        for kill in range(kills):
            workers = ready_workers(c, WORKERS)
            if kill == kills // 5:
                early = _footprints(c)
            amounts = [chance.getrandbits(40) for _ in range(CLOSURES_PER_KILL)]
            values = [c.schedule(step, counter, amount) for amount in amounts]
            time.sleep(chance.uniform(0, 0.008))  # to vary where in a closure the kill lands
            psutil.Process(chance.choice(workers).pid).kill()
            assert c.fetch(values) == amounts
            wait_until(lambda kill=kill: c.statistics().workers_lost > kill)
            closures, total = closures + len(amounts), total + sum(amounts)
            assert counter.read() == (WRITES * closures, WRITES * total), f"after kill {kill + 1}"
        ready_workers(c, WORKERS)
        late, statistics = _footprints(c), c.statistics()
        writes, _ = counter.read()
    assert (statistics.workers_lost, statistics.failed, statistics.cancelled) == (kills, 0, 0)
    for name, (memory, descriptors) in late.items():
        assert memory - early[name][0] <= MAX_GROWTH, f"the {name}'s memory grew: {early} {late}"
        assert descriptors == early[name][1], f"the {name}'s descriptors grew: {early} {late}"
    return Outcome(kills, closures, statistics.retried, writes, early, late)


def _footprints(c):
    # Each worker dials the server on its first call, so have every one of them make a call.
    c.fetch(c.gang(WORKERS, lambda counter: counter.read(), counter := c.host(Counter)))
    counter.read()
    server = psutil.Process(c.statistics().servers[0].pid)
    processes = {"coordinator": psutil.Process(), "supervisor": server.parent(), "server": server}
    return {name: (each.memory_info().rss, each.num_fds()) for name, each in processes.items()}
