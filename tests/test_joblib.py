import os
import threading
from functools import partial

import anyio
import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed, parallel_config

import coordinator
from coordinator.joblib import Backend
from tests.samples import die_once
from tests.support import COMMAND, PATIENCE, block, fail, ready_workers, wait_until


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


@pytest.mark.shared
def test_a_call_that_cannot_be_sent_is_raised_however_late_it_comes(c, start):
    parallel = Parallel(backend=Backend(c), timeout=PATIENCE)
    with pytest.raises(coordinator.SerializationError):
        parallel(map(delayed(str), [*range(50), threading.Lock()]))
    foreign = start(0).share(1)
    with pytest.raises(ValueError, match="another coordinator"):
        parallel(map(delayed(str), [*range(50), foreign]))


def put(array, index):
    array[index] = 1
    return type(array).__name__, array.flags.writeable


@pytest.mark.shared
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[::-2].T, np.asarray])
def test_writes_to_a_memmap_reach_its_file(c, tmp_path, view):
    mapped = np.memmap(tmp_path / "out", "f4", "w+", offset=12, shape=(6, 4))
    seen = Parallel(backend=Backend(c))(delayed(put)(view(mapped), (n, 1)) for n in range(3))
    view(expected := np.zeros((6, 4)))[:3, 1] = 1
    assert np.array_equal(np.fromfile(tmp_path / "out", "f4", offset=12), expected.ravel())
    assert set(seen) == {(type(view(mapped)).__name__, True)}


def test_a_read_only_memmap_is_mapped_here_and_copied_elsewhere(c, start, cluster, host, tmp_path):
    np.save(path := tmp_path / "in.npy", np.arange(4))
    calls = [delayed(lambda a: (a.filename, int(a.sum())))(np.load(path, mmap_mode="r"))]
    assert Parallel(backend=Backend(c))(calls) == [(str(path), 6)]
    far = start(1, cluster=cluster)
    host()
    assert Parallel(backend=Backend(far))(calls) == [(None, 6)]


def test_a_writable_memmap_is_refused_where_its_file_is_missing(start, cluster, launch, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("hiding a folder from a host needs root")
    c, mapped = start(1, cluster=cluster), np.memmap(tmp_path / "out", "f4", "w+", shape=4)
    hiding = f'mount -t tmpfs none {tmp_path} && exec "$@"'
    unshared = ["unshare", "--mount", "sh", "-c", hiding, "sh", *COMMAND]
    launch("worker", f"--connect={cluster.address}", command=unshared)
    with pytest.raises(coordinator.SerializationError, match="does not see the mapped file"):
        Parallel(backend=Backend(c))([delayed(put)(mapped, 0)])


def test_an_initializer_runs_once_in_each_worker_and_its_error_is_raised(start, monkeypatch):
    def initialize(mark):
        os.environ["MARKS"] = os.getenv("MARKS", "") + mark

    c, calls = start(1), [delayed(os.getenv)("MARKS")] * 3
    monkeypatch.setitem(joblib.parallel.BACKENDS, "ours", None)
    joblib.register_parallel_backend("ours", partial(Backend, c))
    with parallel_config("ours", initializer=initialize, initargs=("a",)):
        assert Parallel()(calls) == Parallel()(calls) == ["a"] * 3
    assert Parallel(backend="ours", initializer=initialize, initargs=("b",))(calls) == ["ab"] * 3
    with pytest.raises(ValueError, match="on purpose"):
        Parallel(backend="ours", initializer=fail)(calls)


@pytest.mark.parametrize("asker", ["joblib", "dask"])
def test_a_first_call_waits_to_learn_how_many_workers_there_are(start, cluster, host, asker):
    c = start(cluster=cluster)
    host(workers=3)
    assert (
        Backend(c).effective_n_jobs(-1) if asker == "joblib" else c.executor()._max_workers
    ) == 3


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
