"""The trainer's attributes that batches change: which to defer, and what of them to save."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

MAX_NEEDS = 3  # An attribute whose value is needed so many times in a row is deferred no more.


class Kept:
    """Owns the names of those attributes, which it learns from the batches."""

    def __init__(self, trainer: Any) -> None:
        self.deferred: set[str] = set()
        self._trainer = trainer
        self._changed: set[str] = set()
        self._needs: Counter[str] = Counter()
        self._before: dict[str, Any] | None = None

    def note_changed(self, names: set[str]) -> None:
        self._changed |= names
        self.deferred |= {name for name in names if self._needs[name] < MAX_NEEDS}

    def note_needed(self, names: tuple[str, ...]) -> None:
        self.deferred -= {*names}
        self._needs.update(names)

    def note_not_needed(self, names: Iterable[str]) -> None:
        for name in names:
            del self._needs[name]

    @contextmanager
    def provisional(self) -> Iterator[None]:
        """A save in the block, or after its error, leaves out what its batches have done."""
        self._before = None
        self._before = copy.deepcopy(self.settled())
        yield
        self._before = None

    def settled(self) -> dict[str, Any]:
        """The values that a checkpoint can hold."""
        if self._before is not None:
            return self._before
        own = vars(self._trainer)
        return {name: own[name] for name in self._changed & own.keys() if _is_plain(own[name])}

    def restore(self, saved: dict[str, Any]) -> None:
        """A list or a dict is filled in place, since a callback may hold it too."""
        own = vars(self._trainer)
        self._changed |= saved.keys()
        for name, value in saved.items():
            if type(value) in (list, dict) and type(own.get(name)) is type(value):
                own[name].clear()
                own[name].extend(value) if type(value) is list else own[name].update(value)
            else:
                own[name] = value


def _is_plain(value: Any) -> bool:
    """Whether `torch.load` takes it without running anyone's code."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    if type(value) is Tensor:
        return value.is_leaf
    return value is None or type(value) in (bool, int, float, str)
