"""Workloads for this library alone: what a longer queue costs."""

import statistics
import tracemalloc
from functools import partial

from tests.benchmarks import closures
from tests.benchmarks.stage import check, check_increments, occupied
from tests.benchmarks.workloads import timed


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


WORKLOADS = {"queued-bytes": queued_bytes}
for label, count in {"10k": 10_000, "1m": 1_000_000}.items():
    WORKLOADS |= {
        f"queue-{label}": partial(queue_cost, count=count),
        f"join-{label}": partial(question_cost, ask=lambda c: c.join(timeout=0), count=count),
        f"done-{label}": partial(question_cost, ask=lambda c: c.done(), count=count),
    }
