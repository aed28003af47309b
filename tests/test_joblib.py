import os
import threading

import anyio
import pytest
from joblib import Parallel, delayed, parallel_config

import coordinator
from coordinator.joblib import Backend
from tests.samples import die_once
from tests.support import PATIENCE, block, fail, ready_workers, wait_until


def test_calls_run_on_the_workers_even_if_there_is_one(start):
    c = start(1)
    (worker,) = ready_workers(c, 1)
    with parallel_config(backend=Backend(c)):
        assert set(Parallel()(delayed(os.getpid)() for _ in range(9))) == {worker.pid}
        assert Parallel()(delayed(abs)(-n) for n in range(500)) == list(range(500))
        unordered = Parallel(return_as="generator_unordered")(delayed(abs)(n) for n in range(9))
        assert sorted(unordered) == list(range(9))


def test_an_error_stops_the_calls_siblings_and_nothing_else(start, flag):
    def fail_once(started):
        started.wait()
        fail()

    c, started = start(3), flag()
    bystander = c.schedule(block, flag(), release := flag(), "unharmed")
    with Parallel(backend=Backend(c)) as parallel:
        with pytest.raises(ValueError, match="on purpose"):
            parallel([delayed(block)(started), delayed(fail_once)(started)])
        wait_until(lambda: c.statistics().cancelled == 1)
        assert parallel([delayed(abs)(-1)]) == [1]
    release.set()
    assert bystander.fetch() == "unharmed"


def test_a_lost_worker_costs_no_result(c):
    def step(n):
        if n == 3:
            die_once()
        return n

    assert Parallel(backend=Backend(c))(map(delayed(step), range(8))) == list(range(8))
    assert c.statistics().workers_lost == 1


def test_a_call_that_cannot_be_sent_is_raised_however_late_it_comes(c, start):
    parallel = Parallel(backend=Backend(c), timeout=PATIENCE)
    with pytest.raises(coordinator.SerializationError):
        parallel(map(delayed(str), [*range(50), threading.Lock()]))
    foreign = start(0).share(1)
    with pytest.raises(ValueError, match="another coordinator"):
        parallel(map(delayed(str), [*range(50), foreign]))


@pytest.mark.trio
async def test_an_async_coordinator_serves_a_thread_and_refuses_its_own_loop():
    async with coordinator.open_coordinator(1) as c:
        calls = [delayed(abs)(-1)]
        assert await anyio.to_thread.run_sync(Parallel(backend=Backend(c)), calls) == [1]
        with pytest.raises(RuntimeError, match="another thread"):
            Parallel(backend=Backend(c))(calls)


@pytest.mark.slow
def test_a_grid_search_gives_the_same_scores_as_it_does_serially(c):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def scores():
        grid = {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001]}
        search = GridSearchCV(SVC(), grid, cv=3).fit(*load_digits(return_X_y=True))
        return [search.cv_results_[f"split{n}_test_score"].tolist() for n in range(3)]

    serial = scores()
    with parallel_config(backend=Backend(c)):
        assert scores() == serial
    assert c.statistics().succeeded > 1
