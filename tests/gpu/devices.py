"""The device of these tests: the real GPU if there is one, and otherwise stand-ins for several.

A stand-in has the host's memory under another name. So it takes every path that a GPU does, apart
from those in `workers/arenas/cuda.py`. Worker n has stand-in n, and the server has the first.
"""

import functools
import math
import weakref

import torch

from workers.arenas import devices
from workers.arenas.memory import HOST, Device

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if HAS_GPU else "cpu:0"
# On CUDA, these are the defaults.
OPTIONS = {"device": DEVICE} | (
    {} if HAS_GPU else {"optimizer_device": DEVICE, "deterministic": True}
)


class StandIn(Device):
    def __init__(self, name):
        self.name, self.room, self.used, self.peak = name, math.inf, 0, 0

    def create(self, size):
        if size > self.free_bytes():
            raise torch.OutOfMemoryError(f"{self.name} is full")
        weakref.finalize(descriptor := super().create(size), self._count, -size)
        self._count(size)
        return descriptor

    def free_bytes(self):
        return self.room - self.used

    def _count(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)


stand_in = functools.cache(StandIn)


def install(worker=None, count=1):
    """As `setup` or as `server_setup`."""
    if not HAS_GPU:
        own = stand_in(f"stand-in-{worker.index % count if worker else 0}")
        devices.at = lambda where: HOST if where.index is None else own
        devices.named = stand_in


def settings(gpus=1):
    """For a coordinator whose workers share this many devices."""
    found = {"seed": 0, "threads_per_worker": 1, "preload": ["torch._dynamo", "coordinator.torch"]}
    found |= {"setup": functools.partial(install, count=gpus), "server_setup": install}
    return found | ({"gpus_per_worker": 1} if HAS_GPU and gpus > 1 else {})


def servers_device():
    return devices.at(torch.device(DEVICE))


def are_mapped(tensors):
    """Whether each tensor is a view of memory that PyTorch did not allocate, such as an arena."""
    return [not each.untyped_storage().resizable() for each in tensors]
