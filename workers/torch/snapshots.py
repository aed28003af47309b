"""Finding out what the user's code has done to a module, and undoing it.

A module is a tree of ordinary dicts: its attributes, parameters, buffers, hooks and children. A
`Snapshot` has a shallow copy of each. So it sees every change in one way, whether a layer was
replaced, a hook was added or a dropout rate was set.

A server passes changes to plain data on to the workers, as *edits*. A worker undoes every change.
"""

import copy
import gc
import logging
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from workers.common.remote.handles import Handle
from workers.torch.tensors import checksums, is_like, is_plain, places_of

Path = tuple[Any, ...]  # The keys that lead from the module to a value.
Edits = dict[Path, Any]

ABSENT = ...  # It stands for a missing key, and a checkpoint can hold it.

_CONTAINERS = dict, list, set, deque
_DATA = (int, float, complex, str, bytes, Enum, range, torch.dtype, torch.device, numpy.generic)
_NOT_THE_MODULES = Tensor, Enum, Handle, logging.Logger
_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_HIDDEN = "_modules", "_parameters", "_buffers"


class Change(NamedTuple):
    path: Path
    old: Any
    new: Any
    is_in_place: bool = False  # If so, `new` is the same tensor, and `old` is what that was.

    @property
    def name(self) -> str:
        return ".".join(str(key) for key in self.path if key not in _HIDDEN)

    @property
    def is_structural(self) -> bool:
        return self.path[-2:-1] in (("_modules",), ("_parameters",))


class Contents:
    """The containers and tensors that can be reached from a module, each with its path.

    It looks into a helper object, such as a configuration, but not into the objects in that.
    Nor does it look into the items of the `unopened` containers.
    """

    def __init__(self, root: object, unopened: Iterable[object] = ()) -> None:
        self.paths: list[Path] = []
        self.containers: list[Any] = []
        self.tensors: dict[Path, Tensor] = {}
        seen, closed = set[int](), set(map(id, unopened))
        queue: deque[tuple[Path, Any, bool]] = deque([((), root, False)])
        while queue:
            path, value, is_in_helper = queue.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor) and is_plain(value):
                self.tensors[path] = value
            if not isinstance(value, _CONTAINERS):
                is_module = value is root or isinstance(value, nn.Module)
                if not (is_module or (_is_helper(value) and not is_in_helper)):
                    continue
                value, is_in_helper = vars(value), not is_module
            self.paths.append(path)
            self.containers.append(value)
            if value and isinstance(value, dict | list) and id(value) not in closed:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found = [(key, each) for key, each in items if not isinstance(each, _DATA)]
                queue += [((*path, key), each, is_in_helper) for key, each in found]


class Snapshot:
    """It keeps the elements of every tensor, apart from those whose ids are in `without_values`.

    It pays no heed at all to the tensors whose ids are in `ignored`.
    """

    def __init__(
        self, contents: Contents, without_values: Iterable[int] = (), ignored: Iterable[int] = ()
    ) -> None:
        self._contents = contents
        self._copies = [_shallow(each) if each else () for each in contents.containers]
        self._items = gc.get_referents(*contents.containers)
        skipped, unseen = set(without_values), set(ignored)
        seen = {path: each for path, each in contents.tensors.items() if id(each) not in unseen}
        self._paths, self._tensors = [*seen], [*seen.values()]
        self.follow_moves()
        self._hooks = [[dict(each or ()) for each in _hooks(it)] for it in self._tensors]
        self._had_hooks = any(map(any, self._hooks))
        kept = (at for at, each in enumerate(self._tensors) if id(each) not in skipped)
        self._values = {at: self._aliases[at].clone() for at in kept}
        self._checksums = checksums([*self._values.values()])

    def aliases(self) -> list[Tensor]:
        """The memory of the tensors whose elements it does not keep."""
        return [each for at, each in enumerate(self._aliases) if at not in self._values]

    def changes(self) -> list[Change]:
        found = []
        for path, container, old in self._changed_containers():
            if not isinstance(container, dict):
                found.append(Change(path, old, container))
                continue
            for key in {**dict(old), **container}:
                was, now = (old or {}).get(key, ABSENT), container.get(key, ABSENT)
                if was is not now:
                    found.append(Change((*path, key), was, now))
        for at in sorted({*self._moved(), *self._written()}):
            old = self._values.get(at, self._aliases[at])
            found.append(Change(self._paths[at], old, self._tensors[at], is_in_place=True))
        for at in self._with_other_hooks():
            found.append(Change((*self._paths[at], "hooks"), ABSENT, _hooks(self._tensors[at])))
        return found

    def restore(self) -> None:
        for _, container, old in self._changed_containers():
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(old)
        for at in self._moved():
            self._tensors[at].grad, self._tensors[at].data = None, self._aliases[at]
        for at in self._written():
            self._aliases[at].copy_(self._values[at])
        for at in self._with_other_hooks():
            for hooks, old in zip(_hooks(self._tensors[at]), self._hooks[at], strict=True):
                if hooks is not None:
                    hooks.clear()
                    hooks.update(old)

    def follow_moves(self) -> None:
        """Take the tensors' present memory for the right one."""
        self._aliases = [each.detach() for each in self._tensors]
        self._places = places_of(self._tensors)

    def _changed_containers(self) -> Iterator[tuple[Path, Any, Any]]:
        # This gathers every item of every container in one call, which is what makes it cheap.
        if _are_identical(items := gc.get_referents(*self._contents.containers), self._items):
            return
        rows = zip(self._contents.paths, self._contents.containers, self._copies, strict=True)
        changed = [
            it for it in rows if (it[1] or it[2]) and not _are_identical(*map(_items, it[1:]))
        ]
        self._items = self._items if changed else items  # A dict may have been rebuilt as it was.
        yield from changed

    def _moved(self) -> list[int]:
        """Those whose `data` has been replaced, as by a cast."""
        if (now := places_of(self._tensors)) == self._places:
            return []
        pairs = zip(zip(*now, strict=True), zip(*self._places, strict=True), strict=True)
        return [at for at, (new, old) in enumerate(pairs) if new != old]

    def _written(self) -> list[int]:
        now = checksums([self._aliases[at] for at in self._values])
        return [at for at, a, b in zip(self._values, now, self._checksums, strict=True) if a != b]

    def _with_other_hooks(self) -> list[int]:
        if not (self._had_hooks or any(map(any, map(_hooks, self._tensors)))):
            return []
        now = ([each or {} for each in _hooks(it)] for it in self._tensors)
        return [at for at, hooks in enumerate(now) if hooks != self._hooks[at]]


def is_data(value: object) -> bool:
    """Whether a copy of it means the same in another process."""
    if isinstance(value, dict):
        return all(map(is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return all(map(is_data, value))
    is_array = type(value) in (Tensor, numpy.ndarray)
    return value is None or value is ABSENT or is_array or isinstance(value, _DATA)


def add_edit(edits: Edits, change: Change) -> None:
    """An edit holds the module's own value, so it already covers any later change inside that."""
    path = change.path
    if not any(path[:length] in edits for length in range(len(path))):
        for inner in [each for each in edits if each[: len(path)] == path]:
            del edits[inner]
        edits[path] = change.new


def apply_edits(module: nn.Module, edits: Edits, device: torch.device, made: Edits) -> None:
    """`made` has the copies from the last time. Tensors keep their addresses, for CUDA graphs."""
    for path, value in edits.items():
        *way, key = path
        container: Any = vars(module)
        for step in way:
            container = container[step]
            container = container if isinstance(container, _CONTAINERS) else vars(container)
        if value is ABSENT:
            made[path] = container.pop(key, None)
        elif type(value) is not Tensor:
            made[path] = container[key] = copy.deepcopy(value)
        elif is_like(made.get(path), value):
            container[key] = made[path].copy_(value)
        else:
            old = container.get(key) if isinstance(container, dict) else container[key]
            where = device if way[-1:] == ["_buffers"] else getattr(old, "device", value.device)
            made[path] = container[key] = value.to(where, copy=True)


def _is_helper(value: object) -> bool:
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    is_code = callable(value) or isinstance(value, type(gc))
    return has_attributes and not (is_code or isinstance(value, _NOT_THE_MODULES))


def _shallow(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
