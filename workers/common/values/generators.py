"""The global random generators of Python, NumPy and PyTorch, lent to one piece of code at a time.

A process has one of each, but a micro-batch and the shards that it reads each need numbers of
their own. Each gets a `Generators`. Entering it puts its states into the libraries, and leaving it
takes them out again, so the code around it never notices.

No library is imported here. One that the user's code imports late is seeded as it arrives.
"""

import hashlib
import os
import random  # noqa: F401  (It is always among the libraries.)
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from workers.common.machine import gpus


class _Library(NamedTuple):
    seed: Callable[[Any, int], object]
    get_state: Callable[[Any], object]
    set_state: Callable[[Any, Any], object]


def _numpy_state(module: Any) -> object:
    state = module.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # NumPy reads a list back far faster than an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def seed_torch(torch: Any, number: int) -> None:
    torch.default_generator.manual_seed(number)  # Seeding every kind of device is far slower.
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(number)  # If CUDA has not started, this waits until it does.


def _torch_state(torch: Any) -> object:
    on_gpus = None
    with _unless_poisoned():
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    return torch.get_rng_state(), on_gpus


def _set_torch_state(torch: Any, state: Any) -> None:
    torch.set_rng_state(state[0])
    with _unless_poisoned():
        if state[1] is not None:
            torch.cuda.set_rng_state_all(state[1])
        elif torch.backends.cuda.is_built():  # Nothing had been drawn there since the last seed.
            torch.cuda.manual_seed_all(torch.initial_seed())


@contextmanager
def _unless_poisoned() -> Iterator[None]:
    """After a fault of the GPU every CUDA call fails, and that must not hide the first error."""
    try:
        yield
    except RuntimeError:
        if not gpus.is_poisoned():
            raise


_LIBRARIES = {
    "random": _Library(lambda m, n: m.seed(n), lambda m: m.getstate(), lambda m, s: m.setstate(s)),
    "numpy.random": _Library(lambda m, n: m.seed(n), _numpy_state, lambda m, s: m.set_state(s)),
    "torch": _Library(seed_torch, _torch_state, _set_torch_state),
}


class Generators:
    """The generators' states for one piece of code. They start from `seed`, which is any text."""

    def __init__(self, seed: str | None) -> None:
        self._seed = seed
        self._states: dict[str, object] = {}

    def __enter__(self) -> None:
        with _lock:
            if _SEEDER not in sys.meta_path:
                sys.meta_path.insert(0, _SEEDER)
            _entered[-1]._save()  # noqa: SLF001
            _entered.append(self)
            self._load()

    def __exit__(self, *_: object) -> None:
        with _lock:
            if _entered[-1] is self:
                self._save()
                _entered[-2]._load()  # noqa: SLF001
            _entered.remove(self)  # A cancelled closure may end before the read that it asked for.

    def start_again(self, seed: str) -> None:
        """Begin other numbers, while this is entered. It is cheaper than a new `Generators`."""
        self._seed, self._states = seed, {}
        self._load()

    def _save(self) -> None:
        self._states = {name: _LIBRARIES[name].get_state(module) for name, module in _imported()}

    def _load(self) -> None:
        for name, module in _imported():
            self._load_one(name, module)

    def _load_one(self, name: str, module: Any) -> None:
        if name in self._states:
            _LIBRARIES[name].set_state(module, self._states[name])
        elif self._seed is not None:
            _LIBRARIES[name].seed(module, number_from(f"{self._seed} {name}"))


def seeded(seed: str | None) -> AbstractContextManager[None]:
    """A block with numbers of its own. With no `seed`, the generators are left alone."""
    return nullcontext() if seed is None else Generators(seed)


@contextmanager
def seeded_alone(seed: str) -> Iterator[None]:
    """Like `seeded`, but other threads wait for the block to end before they swap any state."""
    with _lock, Generators(seed):
        yield


def number_from(seed: str) -> int:
    """It has 32 bits, since that is what `numpy.random.seed` takes."""
    return int.from_bytes(hashlib.blake2s(ascii(seed).encode(), digest_size=4).digest())


def entered() -> list[Generators]:
    """For the simulated cluster, whose processes all share the one set of generators."""
    return _entered[1:]


def _imported() -> list[tuple[str, Any]]:
    modules = ((name, sys.modules.get(name)) for name in _LIBRARIES)
    return [
        (name, module)
        for name, module in modules
        if module is not None and not getattr(module.__spec__, "_initializing", False)
    ]


class _Seeder:
    """An import hook. NumPy, for one, imports `numpy.random` only when that is first used."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _LIBRARIES or len(_entered) == 1:
            return None
        specs = (each.find_spec(name, *where) for each in sys.meta_path if each is not self)
        if (spec := next(filter(None, specs), None)) is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_seed(module: Any) -> None:
                del loader.exec_module
                execute(module)
                _entered[-1]._load_one(name, module)  # noqa: SLF001

            loader.exec_module = execute_and_seed
        return spec


_SEEDER: Any = _Seeder()
_entered = [Generators(None)]  # The first stands for the process's own states.
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]  # noqa: SLF001
