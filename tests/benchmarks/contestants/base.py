"""What a workload may ask of a contestant. The defaults suit one with nothing better to offer."""

import functools
import os
import tempfile
from contextlib import contextmanager

from tests.benchmarks import closures


class Contestant:
    retries = True  # whether it runs a killed worker's closure again by itself

    def submitter(self, fn):
        """A function that schedules `fn` with its arguments, and returns a handle."""
        raise NotImplementedError

    def lambda_submitter(self):
        """A function that schedules the function that it is given."""
        return self.submitter(closures.call)

    def result(self, handle):
        return handle.result()

    def gather(self, handles):
        return [self.result(handle) for handle in handles]

    def burst(self, fn, count, *args):
        """Schedule `fn(n, *args)` for each n, one call each, then fetch them all."""
        submit = self.submitter(fn)
        return self.gather([submit(n, *args) for n in range(count)])

    def uneven(self, calls):
        """The results of calls whose lengths differ widely."""
        return self.gather([self.submitter(fn)(*args) for fn, *args in calls])

    def warm_memory(self, array):
        """Touch the memory that values like this will pass through, if warm-up is slow to."""

    def large(self, array):
        """What to pass for a large argument that is used once."""
        return array

    @contextmanager
    def shared(self, array):
        """What to pass for one that is used often: a mapped file in memory, as joblib makes."""
        import numpy

        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            numpy.save(path := os.path.join(folder, "array.npy"), array)
            yield _MappedFile(path)

    def server(self, floats):
        """A context with zeros that any process can `read` and `assign_add` to."""
        raise NotImplementedError

    def catch_up(self):
        """Finish restarts and submissions that are under way, so that they are not timed."""

    def stop(self, running, pid, asleep, queued):
        """After an error, stop the closure that runs in `pid` and those that are queued."""
        raise NotImplementedError

    def expect_death_of(self, pid):
        """Look up, before the clock starts, whatever `recover` needs to know."""

    def recover(self):
        """Do what a user must do for the next closure to reach a killed worker's replacement."""

    def close(self):
        raise NotImplementedError


class _MappedFile:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return _map, (self._path,)


@functools.lru_cache(maxsize=1)
def _map(path):
    import numpy

    return numpy.asarray(numpy.load(path, mmap_mode="r"))
