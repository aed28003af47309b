from contextlib import nullcontext
from functools import partial

import coordinator
from tests.benchmarks.contestants.base import Contestant
from tests.benchmarks.stage import WORKERS


class Ours(Contestant):
    def __init__(self, **options):
        self.c = coordinator.Coordinator(WORKERS, **options)

    def submitter(self, fn):
        return partial(self.c.schedule, fn)

    def lambda_submitter(self):
        return self.c.schedule

    def result(self, handle):
        return handle.fetch()

    def gather(self, handles):
        return self.c.fetch(handles)

    def map(self, fn, items):
        return list(self.c.map(fn, items))

    def shared(self, array):
        return nullcontext(self.c.share(array))

    def server(self, floats):
        import numpy

        return nullcontext(self.c.variable(numpy.zeros(floats, numpy.float32)))

    def stop(self, running, pid, asleep, queued):
        """The error was raised only after everything had stopped."""

    def close(self):
        self.c.close()


class Deep(Ours):
    """By default `schedule` would wait long before a million closures were queued."""

    def __init__(self):
        super().__init__(max_queued=1_000_000)
