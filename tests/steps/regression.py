"""A small training problem whose weights change with any change to what is added, or when."""

import os
import signal

import numpy as np

import coordinator


class Regression:
    def __init__(self):
        self.weights, self.steps = np.zeros(8, np.float32), 0

    @coordinator.read_only
    def read(self):
        return self.weights

    @coordinator.read_only
    def count(self):
        return self.steps

    @coordinator.accumulated
    def descend(self, gradient):
        self.weights, self.steps = self.weights - np.float32(0.05) * gradient, self.steps + 1

    def reset(self):
        self.__init__()


def records(shard):
    """The shards differ in length, and shard 2 is empty."""
    rng = np.random.default_rng(shard.seed)
    for position in range(0 if shard.index == 2 else 3 + shard.index):
        yield (shard.index, position), rng.normal(size=(4, 8)).astype(np.float32)


EPOCH = [(index, at) for at in range(7) for index in (0, 1, 3, 4) if at < 3 + index]


def micro_batch(model, data, before=None, after=None):
    """`before` and `after` map a step and a rank to something to call around the contribution."""
    me, (name, x) = coordinator.current(), next(data)
    noise = me.rng.normal(size=4).astype(np.float32)
    gradient = x.T @ (x @ model.read() - x.sum(1) + noise)
    (before or {}).get((me.step, me.rank), int)()
    model.descend(gradient)
    (after or {}).get((me.step, me.rank), int)()
    return name


def setting(c):
    return c.host(Regression), c.dataset(records, shards=5)


def kill_server(c):
    os.kill(c.statistics().servers[0].pid, signal.SIGKILL)
