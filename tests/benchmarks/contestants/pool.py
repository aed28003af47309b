import functools
import multiprocessing
import pickle
from contextlib import contextmanager

from tests.benchmarks import closures
from tests.benchmarks.contestants.base import Contestant
from tests.benchmarks.stage import WORKERS


class Pool(Contestant):
    def __init__(self):
        self._pool = multiprocessing.Pool(WORKERS)

    def submitter(self, fn):
        apply_async = self._pool.apply_async
        return lambda *args: apply_async(fn, args)

    def result(self, handle):
        return handle.get()

    def map(self, fn, items):
        return self._pool.map(fn, items)  # It cuts the items into four chunks for each worker.

    @contextmanager
    def server(self, floats):
        from multiprocessing.managers import BaseManager

        BaseManager.register("Weights", closures.Weights)
        with BaseManager() as manager:
            yield _Connected(manager.Weights(floats))

    def stop(self, running, pid, asleep, queued):
        self._pool.terminate()
        self._pool = multiprocessing.Pool(WORKERS)

    def close(self):
        self._pool.terminate()


class _Connected:
    """A proxy that a worker unpickles once. Each unpickling would open new connections."""

    def __init__(self, proxy):
        from multiprocessing.reduction import ForkingPickler

        self._pickled, self.read = bytes(ForkingPickler.dumps(proxy)), proxy.read

    def __reduce__(self):
        return _connect, (self._pickled,)


@functools.cache
def _connect(pickled):
    return pickle.loads(pickled)
