"""The workloads that every contestant runs.

Each is a generator of samples, without end: the caller decides how many are warm-up and how
many count. Each checks its results, outside the time that it measures.
"""

import os
import signal
import statistics
import time
from functools import partial

from tests.benchmarks import closures
from tests.benchmarks.stage import WORKERS, Stage, check, check_increments, muster, occupied

BURST_SECONDS = 0.2
MIB = 2**20


def timed(fn, *args):
    began = time.perf_counter()
    result = fn(*args)
    return time.perf_counter() - began, result


def rates(burst, verify=check_increments):
    """Closures a second, in bursts that double until one lasts long enough to be timed.

    One count for all would be a blink for one contestant and a minute for another.
    """
    count = 2 * WORKERS
    while True:
        seconds, results = timed(burst, count)
        verify(results, count)
        del results
        if seconds < BURST_SECONDS:
            count *= 2
        else:
            yield count / seconds


def tiny(contestant):
    yield from rates(partial(contestant.burst, closures.increment))


def mapped(contestant):
    yield from rates(lambda count: contestant.map(closures.increment, range(count)))


def lambdas(contestant):
    submit = contestant.lambda_submitter()
    yield from rates(
        lambda count: contestant.gather([submit(closures.adder(n)) for n in range(count)])
    )


def round_trip(contestant):
    submit, result = contestant.submitter(closures.increment), contestant.result
    while True:
        trips = [timed(lambda n: result(submit(n)), n) for n in range(50)]
        check_increments([value for _, value in trips], len(trips))
        yield statistics.median(seconds for seconds, _ in trips)


def share_of_ideal(contestant, seconds):
    for rate in rates(lambda count: contestant.burst(closures.compute, count, seconds)):
        yield rate * seconds / WORKERS


def large_array(contestant):
    import numpy

    array = numpy.arange(64 * MIB // 8, dtype=numpy.float64)
    submit = contestant.submitter(closures.increment)
    contestant.warm_memory(array)
    while True:
        array += 1  # nobody may answer from a cache
        seconds, back = timed(lambda sent: contestant.result(submit(contestant.large(sent))), array)
        check(numpy.array_equal(back, array + 1), "the array came back wrong")
        del back
        yield 2 * array.nbytes / seconds


def shared_array(contestant):
    import numpy

    rows = 100
    array = numpy.arange(32 * MIB // 8 // rows * rows, dtype=numpy.float64).reshape(rows, -1)
    contestant.warm_memory(array)
    while True:
        array += 1
        began = time.perf_counter()
        with contestant.shared(array) as shared:
            sums = contestant.burst(closures.sum_row, rows, shared)
            seconds = time.perf_counter() - began
        del shared
        check(sums == array.sum(axis=1).tolist(), "a closure saw the wrong array")
        yield seconds


def straggler(contestant, long_nap):
    # The long one is first, so the ideal keeps both workers busy throughout and has no slack.
    calls = [(long_nap, 0, 1.0)] + [(closures.nap, n, 0.005) for n in range(1, 201)]
    ideal = sum(seconds for *_, seconds in calls) / WORKERS
    while True:
        seconds, results = timed(contestant.uneven, calls)
        check_increments(results, len(calls))
        yield seconds / ideal


def server_steps(contestant, floats):
    applied = 0

    def verify(seen, count):
        nonlocal applied
        before, applied = applied, applied + count
        check(len(seen) == count, "a step is missing")
        check(all(before <= each < applied for each in seen), "a step read stale weights")
        weights = server.read()
        check(len(weights) == floats and (weights == applied).all(), "an update was lost")

    with contestant.server(floats) as server:
        submit = contestant.submitter(closures.step)
        yield from rates(
            lambda count: contestant.gather([submit(server) for _ in range(count)]), verify
        )


def error_to_new_work(contestant, asleep):
    submitter = contestant.submitter
    while True:
        muster(contestant)
        with Stage() as stage:
            lock = stage.path()
            endless, pid = stage.start(submitter(closures.never_end), lock, asleep)
            failing, _ = stage.start(submitter(closures.fail_at), stage.guard)
            submit = submitter(closures.nap)
            queued = [submit(n, 0.005) for n in range(1000)]
            contestant.catch_up()
            stage.open()
            raised_at = _time_of_error(contestant, failing)
            contestant.stop(endless, pid, asleep, queued)
            answer = contestant.result(submitter(closures.increment)(0))
            closures.pass_through(lock)  # the proof that the endless closure has ended
            seconds = time.monotonic() - raised_at
        check(answer == 1, "the new work gave the wrong result")
        del endless, failing, queued
        yield seconds


def _time_of_error(contestant, handle):
    try:
        contestant.result(handle)
    except closures.Planted as error:
        return getattr(error, "cause", error).args[0]  # Ray keeps the original in `cause`
    check(False, "the error was not raised")


def kill_to_replacement(contestant):
    while True:
        muster(contestant)
        # The survivor stays busy, so only a replacement can run the closure.
        with occupied(contestant) as (handles, pids):
            contestant.expect_death_of(pids[0])
            began = time.perf_counter()
            os.kill(pids[0], signal.SIGKILL)
            contestant.recover()
            runner = contestant.result(contestant.submitter(closures.pid)())
            seconds = time.perf_counter() - began
        check(runner not in pids, "an old worker ran the closure")
        if contestant.retries:
            retried, survivor = contestant.gather(list(handles))
            check(retried != pids[0] and survivor == pids[1], "the wrong closure was retried")
        yield seconds


WORKLOADS = {
    "tiny": tiny,
    "map": mapped,
    "lambda": lambdas,
    "round-trip": round_trip,
    "ideal-100us": partial(share_of_ideal, seconds=100e-6),
    "ideal-1ms": partial(share_of_ideal, seconds=1e-3),
    "array": large_array,
    "shared": shared_array,
    "straggler-other": partial(straggler, long_nap=closures.other_nap),
    "straggler-same": partial(straggler, long_nap=closures.nap),
    "server-10k": partial(server_steps, floats=10_000),
    "server-1m": partial(server_steps, floats=1_000_000),
    "server-10m": partial(server_steps, floats=10_000_000),
    "error-looping": partial(error_to_new_work, asleep=False),
    "error-asleep": partial(error_to_new_work, asleep=True),
    "sigkill": kill_to_replacement,
}
