import collections
import functools
import gc
import itertools
import operator
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coordinator
from coordinator import ClosureCancelled, CoordinatorClosed, current
from tests.support import block, fail, ready_workers, run_script, wait_until, waiting_calls

Point = collections.namedtuple("Point", "x y")


@pytest.mark.shared
def test_values_come_back_in_their_own_shape_as_often_as_asked(c):
    value = c.schedule(lambda *args, **kwargs: (args, kwargs), [1, {"a": (2,)}], kwargs={"k": 3})
    assert value.fetch() == value.fetch() == (([1, {"a": (2,)}],), {"k": 3})
    assert c.schedule(lambda: None).fetch() is None
    assert c.schedule(os.getpid).fetch() != os.getpid()


@pytest.mark.shared
def test_fetch_resolves_handles_at_any_depth_and_passes_the_rest_through(c):
    one, two = c.schedule(int, "1"), c.schedule(int, "2")
    fetched = c.fetch({"a": [one, "text", (two, None)], "b": Point(one, 5)})
    assert fetched == {"a": [1, "text", (2, None)], "b": Point(1, 5)}
    assert fetched["b"].x == 1


@pytest.mark.shared
def test_any_callable_is_a_closure(c):
    class Adder:
        def __call__(self, x):
            return x + 1

    def nested(x):
        return x + 1

    async def asynchronous(x):
        return x + 1

    fns = [
        functools.cache(nested),
        nested,
        Adder(),
        Adder().__call__,
        asynchronous,
        functools.partial(operator.add, 1),
        (1).__add__,
    ]
    assert c.fetch([c.schedule(fn, 1) for fn in fns]) == [2] * len(fns)


def test_a_cached_function_may_call_itself(start):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert start(0).schedule(fibonacci, 80).fetch() == 23416728348467685


def test_many_tiny_closures_each_get_their_own_result(c):
    values = [c.schedule(operator.neg, i) if i % 3 else c.schedule(str, i) for i in range(30_000)]
    assert c.fetch(values) == [-i if i % 3 else str(i) for i in range(30_000)]


def test_arguments_and_captures_are_as_they_were_at_schedule(start, flag):
    c, release = start(1), flag()
    c.schedule(block, flag(), release)
    items, big, values = [], np.zeros(100_000), []
    for number in range(3):
        values.append(c.schedule(lambda big: (number, len(items), big[-1]), big))  # noqa: B023
        values.append(c.schedule(lambda: number))  # noqa: B023
        items.append(None)
        big += 1
    release.set()
    assert c.fetch(values) == [(0, 0, 0), 0, (1, 1, 1), 1, (2, 2, 2), 2]


def test_a_script_without_a_main_guard_runs_once_and_may_redefine_its_functions(tmp_path):
    source = """
        import coordinator
        print("started")
        with coordinator.Coordinator(1) as c:
            cell = {"c": c, "__name__": "__main__"}
            for body in ("1", "2"):
                exec(f"f = lambda: {body}; print(c.schedule(f).fetch())", cell)

            RATE = 1
            def helper(): return RATE
            def step(): return helper() * 10
            print(c.schedule(step).fetch())
            RATE = 2
            print(c.schedule(step).fetch())
            def helper(): return 7
            print(c.schedule(step).fetch())

            class Box:
                def rate(self): return RATE
            box = c.schedule(Box).fetch()
            RATE = 3
            print(type(box) is Box, box.rate())
    """
    assert run_script(tmp_path, source).split() == [
        "started",
        "1",
        "2",
        "10",
        "20",
        "70",
        "True",
        "3",
    ]


def test_a_result_outlives_the_coordinator_and_a_dropped_closure_still_runs(flag):
    ran = flag()
    with coordinator.Coordinator(1) as c:
        kept = c.schedule(np.ones, 100_000)
        c.schedule(ran.set)
    assert ran.is_set()
    assert kept.fetch().sum() == 100_000


@pytest.mark.shared
def test_time_outs_on_waits_leave_the_closure_running(c, flag):
    assert c.join() and c.join() and c.done()
    value = c.schedule(block, flag(), release := flag(), "late")
    assert not c.join(timeout=0.01)
    assert not (c.done() or value.done())
    with pytest.raises(TimeoutError):
        value.fetch(timeout=0.01)
    release.set()
    assert c.join() and c.done() and value.done()
    assert value.fetch() == "late"


@pytest.mark.shared
def test_join_covers_earlier_closures_and_does_not_block_producers(c, flag):
    c.schedule(block, flag(), release := flag())
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(c.join)
        wait_until(lambda: waiting_calls(c))
        later = c.schedule(block, flag())
        release.set()
        assert joined.result()
    assert not later.done()


def test_schedule_waits_for_room(start, flag):
    c = start(1, max_queued=2)
    c.schedule(block, started := flag(), release := flag())
    started.wait()
    c.schedule(int)
    c.schedule(int)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(c.schedule, int, 7)
        wait_until(lambda: waiting_calls(c))
        assert c.statistics().queued == 2
        release.set()
        assert waiting.result().fetch() == 7


def test_an_unbounded_queue_comes_with_a_warning(start):
    with pytest.warns(RuntimeWarning, match="unbounded"):
        c = start(1, max_queued=0)
    assert c.fetch([c.schedule(int, i) for i in range(3)]) == [0, 1, 2]


@pytest.mark.shared
def test_threads_may_share_a_coordinator(c):
    def work(base):
        return c.fetch([c.schedule(operator.add, base, i) for i in range(500)])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(0, 4000, 500)))
    assert [*itertools.chain(*results)] == [*range(4000)]


def test_a_quick_result_is_not_held_behind_a_slow_call_of_the_same_function(c, flag):
    def step(started):
        return started and block(started)

    c.fetch([c.schedule(step, None) for _ in range(3000)])
    values = [c.schedule(step, flag() if i == 500 else None) for i in range(1000)]
    slow = values.pop(500)
    assert c.fetch(values) == [None] * 999
    assert not slow.done()


def test_map_is_lazy_and_closing_it_cancels_the_rest(c, flag):
    read = []
    items = (read.append(i) or i for i in itertools.count())
    results = c.map(lambda i, never: i if i < 3 else block(never), items, flag())
    assert not read
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    assert len(read) < 50
    results.close()
    assert c.join()
    assert c.statistics().cancelled == len(read) - 3
    assert list(results) == []


def test_dropping_a_map_cancels_the_rest(c, flag):
    for _ in c.map(lambda i, never: i and block(never), range(4), flag()):
        break
    assert c.join()
    assert c.statistics().cancelled == 3


@pytest.mark.shared
def test_map_keeps_order_unless_told_not_to(c, flag):
    assert list(c.map(operator.mul, range(5000), 2)) == list(range(0, 10_000, 2))
    release = flag()
    results = c.map(lambda i: i or release.wait() * 0, [0, 1], ordered=False)
    assert next(results) == 1
    release.set()
    assert list(results) == [0]


@pytest.mark.parametrize("isolate", [False, True])
def test_map_yields_what_came_before_an_error_and_raises_it_once(start, isolate):
    c, seen = start(1), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(c.map(lambda i: 6 // (3 - i), range(10), isolate=isolate))
    assert seen == [2, 3, 6]
    assert c.join()


@pytest.mark.shared
def test_as_completed_yields_in_the_order_of_settling(c, flag):
    slow, quick = c.schedule(block, flag(), release := flag()), c.schedule(int)
    completed = c.as_completed([slow, quick, quick])
    assert next(completed) is quick
    release.set()
    assert list(completed) == [slow]


@pytest.mark.shared
def test_as_completed_reports_the_error_but_yields_an_isolated_one(c, flag):
    isolated = c.schedule(fail, isolate=True)
    assert list(c.as_completed([isolated])) == [isolated]
    with pytest.raises(ValueError, match="on purpose"):
        list(c.as_completed([c.schedule(block, flag()), c.schedule(fail)]))
    assert c.done()


def test_statistics_are_a_frozen_snapshot(c, flag):
    ready_workers(c, 2)
    c.schedule(int).fetch()
    c.schedule(block, started := flag(), name="trial 3")
    pid, statistics = started.wait(), c.statistics()
    assert (statistics.scheduled, statistics.succeeded, statistics.inflight) == (2, 1, 1)
    assert [worker.index for worker in statistics.workers] == [0, 1]
    busy = [(w.pid, w.closure) for w in statistics.workers if w.state == "busy"]
    assert busy == [(pid, "trial 3")]
    assert statistics.servers == ()
    with pytest.raises(AttributeError):
        statistics.queued = 1


def test_resize_adds_workers_and_lets_busy_ones_finish(start, flag):
    c, release = start(1), flag()
    c.resize(3)
    started = [flag() for _ in range(3)]
    values = [c.schedule(block, each, release, "done") for each in started]
    assert len({each.wait() for each in started}) == 3
    c.resize(1)
    release.set()
    assert c.fetch(values) == ["done"] * 3
    assert ready_workers(c, 1)[0].index == 0
    assert c.statistics().workers_lost == 0


def test_the_seed_fixes_each_closures_own_random_numbers(start):
    def draws(c):
        return c.fetch([c.schedule(lambda: current().rng.random()) for _ in range(4)])

    first = draws(start(2, seed=1))
    assert len(set(first)) == 4
    assert first == draws(start(0, seed=1)) != draws(start(0, seed=2))


def test_with_no_workers_closures_run_here_and_cancel_cooperatively(start, flag):
    def until_cancelled(started):
        started.set()
        wait_until(lambda: current().cancellation.is_cancelled)
        with current().shield():
            pass
        return "not interrupted"

    c = start(0)
    assert c.schedule(os.getpid).fetch() == os.getpid()
    value = c.schedule(until_cancelled, started := flag())
    started.wait()
    c.schedule(fail).cancel()
    value.cancel()
    with pytest.raises(ClosureCancelled):
        value.fetch()
    with pytest.raises(ValueError, match="on purpose"):
        c.schedule(fail).fetch()
    with pytest.raises(RuntimeError, match="only inside a closure"):
        current()


def test_closing_settles_every_handle_and_releases_every_waiter(c, flag):
    values = [c.schedule(block, flag()) for _ in range(5)]
    with ThreadPoolExecutor() as pool:
        joined, fetched = pool.submit(c.join), pool.submit(values[-1].fetch)
        wait_until(lambda: waiting_calls(c))
        c.close()
    assert isinstance(joined.exception(), CoordinatorClosed)
    assert isinstance(fetched.exception(), ClosureCancelled)
    assert all(value.done() for value in values)


def test_a_closed_coordinator_leaves_no_thread_or_descriptor():
    def held():
        gc.collect()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    before = held()
    for workers in (0, 1):
        with coordinator.Coordinator(workers) as c:
            c.schedule(np.negative, c.share(np.ones(100_000))).fetch()
            c.host(list).append(np.ones(100_000))
    wait_until(lambda: all(map(operator.le, held(), before)))


def test_a_time_out_that_has_all_but_passed_still_ends_the_wait(start, flag):
    value = start(0).schedule(block, flag(), release := flag())
    for tenths_of_a_microsecond in range(2000):
        with pytest.raises(TimeoutError):
            value.fetch(tenths_of_a_microsecond / 1e7)
    release.set()
