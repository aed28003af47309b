"""A *flat* is a model's dense gradients, or a sum of them, end to end in one buffer.

A *bucket* is a slice of that buffer. A parameter that had no gradient is filled with -0.0, which
is the one number that changes no bit of whatever it is added to.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from workers.arenas.memory import HOST, Device, combine
from workers.wire.memory.blocks import Block
from workers.wire.protocol.steps import Form

ALIGNMENT = 64
# A flat has about this many buckets, so that little is left to send when the backward pass ends.
BUCKETS, MIN_BUCKET_BYTES, MAX_BUCKET_BYTES = 20, 512 * 1024, 4 * 2**20


class Extent(NamedTuple):
    """Bytes of a flat that all hold one dtype."""

    dtype: torch.dtype
    start: int
    end: int


@dataclass(eq=False)
class Flat:
    form: Form
    memory: Tensor
    device: Device = HOST
    distance: int = 2  # 0 is on the optimizer's device, 1 on another GPU, and 2 anywhere else.
    present: int = 0  # This has a bit for each parameter that had a gradient.
    origin: int = 0  # Each write has a random number. A sum has the XOR of those in it.
    is_accepted: bool = False

    @classmethod
    def of(cls, form: Form, data: Any, present: int, origin: int) -> Self:
        """For a flat that has come as bytes."""
        return cls(form, torch.frombuffer(data, dtype=torch.uint8), present=present, origin=origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return Flat.of, (self.form, self.memory.cpu().numpy(), self.present, self.origin)

    def __getitem__(self, extent: Extent) -> Tensor:
        return self.memory[extent.start : extent.end].view(extent.dtype)

    def __add__(self, other: "Flat") -> "Flat":
        """This uses up both. The sum is left in the one that is nearer to the optimizer."""
        kept, added = (other, self) if other.distance < self.distance else (self, other)
        for extent in regions(self.form):
            combine(Tensor.add_, kept[extent], added[extent])
        kept.present, kept.origin = kept.present | added.present, kept.origin ^ added.origin
        return kept

    def move_to(self, room: "Flat") -> None:
        combine(Tensor.copy_, room.memory, self.memory)
        self.memory, self.device, self.distance = room.memory, room.device, room.distance


def size_of(form: Form) -> int:
    return sum(size for _, size in form.regions)


@functools.lru_cache(64)
def regions(form: Form) -> list[Extent]:
    found, start = [], 0
    for dtype, size in form.regions:
        found.append(Extent(getattr(torch, dtype), start, start := start + size))
    return found


@functools.lru_cache(64)
def buckets(form: Form) -> list[Extent]:
    step = aligned(min(max(size_of(form) // BUCKETS, MIN_BUCKET_BYTES), MAX_BUCKET_BYTES))
    return [
        Extent(dtype, at, min(at + step, end))
        for dtype, start, end in regions(form)
        for at in range(start, end, step)
    ]


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def as_block(values: Tensor) -> Block:
    """In the host's memory nothing is copied, so the block changes if the tensor does."""
    return Block(values.nbytes, [values.cpu().view(torch.uint8).numpy().data])
