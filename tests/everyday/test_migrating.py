"""The rows of docs/migrating.md, each beside the call that it replaces where that is at hand."""

import concurrent.futures
import itertools
import multiprocessing
import operator
import os
import signal

import numpy as np
import pytest

import coordinator
from tests.support import Tally, block


def test_the_rows_for_concurrent_futures(start, flag):
    c = start(2, setup=lambda worker: os.environ.update(READY="yes"))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ours = c.schedule(int, "ff", kwargs={"base": 16}, isolate=True)
        assert ours.fetch(60) == pool.submit(int, "ff", base=16).result(60)
        assert list(c.map(abs, [-1, -2])) == list(pool.map(abs, [-1, -2], chunksize=2))
        pairs = c.map(lambda pair: operator.mul(*pair), zip([1, 2], [10, 20], strict=True))
        assert list(pairs) == list(pool.map(operator.mul, [1, 2], [10, 20]))
    assert list(c.map(operator.mul, [1, 2], [10, 20])) == [[10, 20], [10, 20, 10, 20]]
    assert list(itertools.islice(c.map(abs, itertools.count()), 3)) == [0, 1, 2]
    assert c.schedule(os.getenv, "READY").fetch() == "yes"
    running = c.schedule(block, started := flag())
    started.wait()
    with pytest.raises(TimeoutError):
        running.fetch(0)
    running.cancel()
    assert list(c.as_completed([running])) == [running]
    with pytest.raises(coordinator.WorkerCrashed):
        c.schedule(os._exit, 1, isolate=True, retries=1).fetch()
    running = c.schedule(block, started := flag())
    started.wait()
    c.close()
    assert running.done()


def test_the_rows_for_ray(c):
    shared, actor, cached = c.share([1, 2]), c.host(Tally), c.per_worker(lambda _: 4)
    handles = [c.schedule(sum, shared, cached, isolate=True), c.schedule(lambda a: a.add(), actor)]
    assert c.fetch(handles) == [7, 1] and actor.read() == 1
    with pytest.raises(coordinator.SerializationError):
        c.schedule(abs, handles[0])


def test_the_rows_for_tensorflow(start, tmp_path):
    c = start(workers=2, servers=2)
    variable, data = c.variable(np.zeros(4), shards=2), c.dataset(lambda _: [1.0], shards=2)
    saves = c.checkpoints(tmp_path, keep=3)
    c.epoch(lambda records, by: variable.assign_add(by * next(records)), data, kwargs={"by": 2})
    assert c.join() and c.done() and saves.save()
    with pytest.raises(coordinator.EndOfData):
        c.fetch([c.schedule(next, data) for _ in range(3)])
    os.kill(c.statistics().servers[0].pid, signal.SIGKILL)
    with pytest.raises(coordinator.ServerLost):
        variable.read()
    saves.restore()
    assert variable.read().tolist() == [4] * 4
