"""Checking results, and holding workers still while a workload sets its scene."""

import fcntl
import itertools
import os
import tempfile
import time
from contextlib import contextmanager

from tests.benchmarks import closures

WORKERS = 2


class WrongResult(Exception):
    pass


def check(holds, problem):
    if not holds:
        raise WrongResult(problem)


def check_increments(results, count):
    check(list(results) == list(range(1, count + 1)), "a result is wrong, missing or misplaced")


class Stage:
    """A guard, which is shut at first, and fresh paths by which closures say that they run."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._names = itertools.count()
        self.guard = self.path()
        self._lock = os.open(self.guard, os.O_CREAT | os.O_WRONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def path(self):
        return os.path.join(self._folder.name, str(next(self._names)))

    def start(self, submit, first, *rest):
        """Submit a closure that announces itself. Returns its handle and its worker's pid."""
        started = self.path()
        handle = submit(first, started, *rest)
        while not os.path.lexists(started):  # the runner's time-out bounds this
            time.sleep(0.001)
        return handle, int(os.readlink(started))

    def open(self):
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
        os.close(self._lock)
        self._folder.cleanup()


@contextmanager
def occupied(contestant):
    """Keep every worker busy for the length of the block. Gives their handles and pids."""
    submit = contestant.submitter(closures.wait_at)
    with Stage() as stage:
        yield tuple(zip(*(stage.start(submit, stage.guard) for _ in range(WORKERS)), strict=True))


def muster(contestant):
    """Return when every worker is up and idle."""
    contestant.catch_up()
    with occupied(contestant) as (handles, pids):
        check(len(set(pids)) == WORKERS, "two closures ran at once in one process")
    check(contestant.gather(list(handles)) == list(pids), "a closure ran twice")
