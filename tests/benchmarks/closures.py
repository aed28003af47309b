"""What the workers run: the same code for every contestant. Importing it must stay cheap."""

import fcntl
import os
import threading
import time


class Planted(Exception):
    """The error that a workload raises on purpose. Its argument is when."""


def increment(number):
    return number + 1


def adder(number):
    return lambda: number + 1


def call(fn):
    return fn()


def compute(number, seconds):
    # Processor time, so that being pushed off a core by the scheduler does not count as work.
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return number + 1


def nap(number, seconds):
    time.sleep(seconds)
    return number + 1


def other_nap(number, seconds):
    return nap(number, seconds)


def sum_row(row, array):
    return float(array[row].sum())


def step(server):
    import numpy

    weights = server.read()
    server.assign_add(numpy.ones_like(weights))
    return float(weights[-1])


class Weights:
    """The parameter server of a peer. Some peers call it from several threads."""

    def __init__(self, size):
        import numpy

        self._array, self._lock = numpy.zeros(size, numpy.float32), threading.Lock()

    def read(self):
        return self._array

    def assign_add(self, delta):
        with self._lock:
            self._array += delta


def pid():
    return os.getpid()


def wait_at(guard, started):
    """Occupy a worker, at no cost, until `guard` is unlocked. A second attempt does not wait."""
    if not os.path.lexists(started) and os.path.exists(guard):
        pass_through(guard, started)
    return os.getpid()


def fail_at(guard, started):
    wait_at(guard, started)
    raise Planted(time.monotonic())


def never_end(lock, started, asleep):
    """Holds `lock`, which comes free only if this is interrupted or its process dies."""
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _announce(started)
        while True:
            if asleep:
                time.sleep(3600)


def pass_through(guard, started=None):
    with open(guard) as file:
        if started:
            _announce(started)
        fcntl.flock(file, fcntl.LOCK_SH)


def _announce(path):
    os.symlink(str(os.getpid()), path)  # appears whole or not at all
