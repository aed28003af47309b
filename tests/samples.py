"""Hosted classes and steps, apart from the tests so that workers import them quickly."""

import ctypes
import os
import signal

from coordinator import current, read_only


class Journal:
    def __init__(self):
        self.entries = []

    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def clear(self):
        self.entries = []

    def run(self, fn, *args):
        return fn(*args)

    @read_only
    def look(self, fn, *args):
        return fn(*args)

    @read_only
    def read(self):
        return self.entries


class Unreadable:
    """It can be pickled, but not unpickled."""

    def __reduce__(self):
        return int, ("not a number",)


def hold_the_gil(started):
    libc = ctypes.PyDLL(None)
    libc.sigprocmask(0, bytes([255] * 128), None)  # as deaf to signals as a C loop is
    started.set()
    libc.sleep(999)


def die_once(times=1):
    if current().attempt < times:
        os.kill(os.getpid(), signal.SIGKILL)


def numbered(shard, sizes):
    for at in range(sizes[shard.index]):
        yield shard.index, at
