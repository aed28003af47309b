"""The state of the global random generators, in a form that `torch.load` takes as plain data."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

State = tuple[Any, tuple[Any, ...], bytes]


def get() -> State:
    kind, keys, *rest = numpy.random.get_state()
    of_numpy = kind, numpy.asarray(keys).tobytes(), *rest
    return random.getstate(), of_numpy, torch.get_rng_state().numpy().tobytes()


def put(state: State) -> None:
    of_python, (kind, keys, *rest), of_torch = state
    random.setstate(of_python)
    of_numpy: Any = kind, numpy.frombuffer(keys, numpy.uint32), *rest
    numpy.random.set_state(of_numpy)
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))


def seed(number: int, device: torch.device) -> None:
    random.seed(number)
    numpy.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)
    elif device.type != "cpu":
        torch.manual_seed(number)  # Seeding every kind of device takes milliseconds.


@contextmanager
def kept() -> Iterator[None]:
    state = get()
    try:
        yield
    finally:
        put(state)
