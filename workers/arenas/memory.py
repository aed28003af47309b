"""An *arena* is memory behind a file descriptor, which any process on the host can map.

It lasts while anyone holds the descriptor or a tensor of it, so a kill harms nothing and leaks
nothing. `Device` is all that differs between the host's memory and a GPU's.
"""

import math
import mmap
import os
import secrets
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workers.common.machine import memfd
from workers.wire.memory.segments import Descriptor

STAGED_BYTES = 64 * 2**20


class Device:
    """The host's memory. A GPU overrides each of these."""

    name = "host"  # It is the same in all processes that can reach the device.
    where = torch.device("cpu")

    def create(self, size: int) -> Descriptor | None:
        """New memory, full of zeros. None if this system has no way to share it."""
        if not memfd.is_available():
            return None
        descriptor = Descriptor(memfd.create("coordinator-arena"))
        os.ftruncate(descriptor.fd, size)
        return descriptor

    def map(self, descriptor: Descriptor, size: int, *, is_writable: bool) -> Tensor:
        """A tensor of bytes. A write to a read-only one is a fault of the process."""
        access = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
        mapping = mmap.mmap(descriptor.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, access)
        with warnings.catch_warnings(action="ignore"):  # PyTorch has no read-only tensors.
            return torch.frombuffer(mapping, dtype=torch.uint8)

    def mark(self) -> Callable[[], object]:
        """Returns a function with which any thread can wait for the work that is queued so far."""
        return lambda: None

    def wait(self) -> None:
        """Wait for all that this process has queued, so that other processes see its results."""

    def free_bytes(self) -> float:
        return math.inf

    def speed_up(self, memory: Tensor) -> None:
        """This arena of the host's will be copied to and from the device again and again."""


HOST = Device()


class ArenaName(NamedTuple):
    """What a worker needs beside the descriptor to map an arena, or to know that it has."""

    id: int
    device: str
    size: int


class Arena:
    """The owner's side of an arena."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.name = device, ArenaName(new_id(), device.name, size)
        self.descriptor = device.create(size)
        if self.descriptor is None:
            self.memory = torch.zeros(size, dtype=torch.uint8)
        else:
            self.memory = device.map(self.descriptor, size, is_writable=True)


def window(memory: Tensor, start: int, size: int, dtype: torch.dtype) -> Tensor:
    """Some of the memory, in a storage of its own.

    So `torch.save` takes it for an ordinary tensor, and a weak reference to that storage tells
    whether any view of it is left.
    """
    storage = memory.untyped_storage()[start : start + size]
    return torch.empty(0, dtype=dtype, device=memory.device).set_(storage)


def brought(values: Tensor, where: torch.device) -> Tensor:
    """PyTorch can copy between two GPUs only from and to memory that it has allocated itself."""
    is_between_gpus = values.is_cuda and where.type == "cuda" and values.device != where
    return (values.clone() if is_between_gpus else values).to(where)


def combine(how: Callable[[Tensor, Tensor], object], target: Tensor, source: Tensor) -> None:
    """`how` is `Tensor.add_` or `Tensor.copy_`. Between devices, a slice at a time is staged."""
    if source.device == target.device or (
        how is Tensor.copy_ and HOST.where in (source.device, target.device)
    ):
        how(target, source)
        return
    for start in range(0, len(source), count := STAGED_BYTES // source.itemsize):
        how(target[start : start + count], brought(source[start : start + count], target.device))


def new_id() -> int:
    """It is unique among processes. All have one length, so simulated messages keep their sizes."""
    return secrets.randbits(62) | 1 << 62
