"""Finding the device behind a `torch.device`, or behind the name that another process gave it."""

import torch

from workers.arenas import cuda
from workers.arenas.memory import HOST, Device


def at(where: torch.device) -> Device | None:
    """None if arenas cannot be had there."""
    if where.type == "cuda":
        return cuda.gpu(torch.cuda.current_device() if where.index is None else where.index)
    return HOST if where.type == "cpu" else None


def named(name: str) -> Device | None:
    """Only a process that uses a GPU asks for one. None if it does not see this one."""
    indexes = (each for each in range(torch.cuda.device_count()) if cuda.name_of(each) == name)
    return next(map(cuda.gpu, indexes), None)


def is_missing(where: torch.device) -> bool:
    return where.type == "cuda" and (where.index or 0) >= torch.cuda.device_count()
