"""Finding out what has changed among some objects, and making the same change to their copies.

A *node* is an object that can change in place: a list, a dict, an instance, a tensor, or a class or
function of the script's. Its *contents* are its attributes, and its items under the key `ITEMS`.
They are shallow, since whatever they hold is a node too or cannot change. An *edit* gives one key
of one node a new value. It names the node by its place in a list that both processes have.

A large model has tens of thousands of nodes, and all are looked at for each step. So plain nodes
are first compared in groups, by one call that lists all that they refer to.
"""

import copyreg
import functools
import gc
import itertools
import logging
import operator
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor

T = TypeVar("T")

ITEMS = ABSENT = ...
GROUP = 128  # So many nodes are compared at once.

_CONTAINERS = dict, OrderedDict, defaultdict, list, set, deque
_PLAIN = object, SimpleNamespace, functools.partial, numpy.random.Generator, *_CONTAINERS
_ATOMS = int, float, str, bytes
_HUGE = "tokenizers", "sentencepiece", "pyarrow"  # Their native objects count as constant.
_COMPILER = "torch._dynamo", "torch._inductor"  # Each process compiles for itself.
_CELL = "cell "


def _cached(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=4096)(function)


class Edit(NamedTuple):
    node: int
    key: Any
    value: Any


class Watch:
    """Owns a copy of the contents of each node. It skips the elements of tensors in `hosted`."""

    def __init__(self, nodes: Sequence[Any], hosted: Container[int] = (), first: int = 0) -> None:
        self._nodes, self._hosted, self._first = nodes, hosted, first
        self._copies = [*map(self._contents, nodes)]
        plain = [at for at, each in enumerate(nodes) if id(each) in hosted or _is_plain(type(each))]
        self._others = sorted({*range(len(nodes))} - {*plain})
        self._groups: list[_Group] = []
        self._group_of: dict[int, _Group] = {}
        for at in range(0, len(plain), GROUP):
            self._add_group(plain[at : at + GROUP])
        self._max_groups = len(self._groups) + GROUP

    def changes(self) -> list[tuple[Edit, Any]]:
        """The edits since each node was last marked, each with the value that it replaces."""
        suspects = [at for group in self._groups if group.has_changed() for at in group.places]
        found = []
        for at in suspects + self._others:
            old, new = self._copies[at], self._contents(self._nodes[at], copy=False)
            for key in old | new:
                was, now = old.get(key, ABSENT), new.get(key, ABSENT)
                if was is not now and not is_same(was, now, deeply=key is ITEMS):
                    found.append((Edit(self._first + at, key, now), was))
        return found

    def mark(self, edits: Iterable[Edit]) -> None:
        """Take the nodes of these edits as they are now. No other node may have changed."""
        places = {at for each in edits if 0 <= (at := each.node - self._first) < len(self._nodes)}
        for at in places:
            self._copies[at] = self._contents(self._nodes[at])
        for group in {self._group_of[at] for at in places if at in self._group_of}:
            # A few nodes change in every step. Each gets a group of its own, to spare the others.
            own = [at for at in group.places if at in places]
            if len(own) == len(group.places) or len(self._groups) >= self._max_groups:
                group.mark()
                continue
            self._groups.remove(group)
            for part in ([at for at in group.places if at not in places], *([at] for at in own)):
                self._add_group(part)

    def settle(self) -> None:
        """Call this once every change is marked. A value may have given way to an equal one."""
        for group in self._groups:
            if group.is_suspect:
                group.mark()

    def marked(self, edit: Edit) -> Any:
        """The value that the edit would replace."""
        return self._copies[edit.node - self._first].get(edit.key, ABSENT)

    def _add_group(self, places: list[int]) -> None:
        self._groups.append(group := _Group(places, self._nodes))
        self._group_of |= dict.fromkeys(places, group)

    def _contents(self, node: Any, *, copy: bool = True) -> dict[Any, Any]:
        return dict(vars(node)) if id(node) in self._hosted else contents(node, copy=copy)


class _Group:
    """Some plain nodes, and all that they referred to when they were marked."""

    def __init__(self, places: list[int], nodes: Sequence[Any]) -> None:
        self.places, self.is_suspect = places, False
        own = [nodes[at] for at in places]
        # A hosted tensor's class changes whenever it is guarded, and that is no change of its own.
        self._holders = [each for each in own if not isinstance(each, Tensor)]
        self._dicts = [each for each in own if type(each) in (dict, defaultdict)]
        self._holders += [vars(each) for each in own if _has_attributes(each)]
        self.mark()

    def mark(self) -> None:
        # Most nodes are a layer's empty tables of hooks, which are the quickest to look at.
        containers = [each for each in self._holders if type(each) in _CONTAINERS]
        self._empty = [each for each in containers if not each]
        self._sized = [each for each in containers if each]
        self._full = [each for each in self._holders if type(each) not in _CONTAINERS] + self._sized
        self._marked, self._lengths = self._referents(), [*map(len, self._sized)]
        self.is_suspect = False

    def has_changed(self) -> bool:
        is_alike = not any(self._empty) and [*map(len, self._sized)] == self._lengths
        self.is_suspect = not (is_alike and are_identical(self._referents(), self._marked))
        return self.is_suspect

    def _referents(self) -> list[Any]:
        # The collector passes over a dict's keys if they are strings.
        return [*gc.get_referents(*self._full), *itertools.chain.from_iterable(self._dicts)]


@_cached
def can_change(kind: type) -> bool:
    """Whether an instance is a node. A native type that compares by value is taken as immutable."""
    native = _native_base(kind)
    if issubclass(kind, Enum | logging.Logger) or native.__module__.startswith(_HUGE):
        return False
    if kind.__module__.startswith(_COMPILER):
        return False
    if native in _PLAIN or issubclass(kind, Tensor | numpy.ndarray):
        return kind.__module__ != "builtins" or kind in _CONTAINERS
    is_value = native.__hash__ is not None and native.__hash__ is not object.__hash__
    return not is_value and (native.__module__ != "builtins" or issubclass(kind, Iterator))


def contents(node: Any, *, copy: bool = True) -> dict[Any, Any]:
    if isinstance(node, type):
        own = vars(node).items()
        return {key: each for key, each in own if callable(each) or not key.startswith("__")}
    if isinstance(node, FunctionType):
        return _captured_by(node)
    if isinstance(node, Tensor):
        return {ITEMS: node.detach().clone() if copy else node.detach()}
    if isinstance(node, numpy.ndarray):
        return {ITEMS: node.copy() if copy else node.view()}
    if not _is_plain(type(node)):
        return {ITEMS: pickle.dumps(node.__reduce_ex__(4)[1:3])}
    found: dict[Any, Any] = {}
    if type(node) not in _CONTAINERS:
        found = {"__class__": type(node), **getattr(node, "__dict__", {})}
        found |= {name: getattr(node, name, ABSENT) for name in _slots(type(node))}
    if isinstance(node, dict):
        found[ITEMS] = [*itertools.chain.from_iterable(_container_base(type(node)).items(node))]
    elif isinstance(node, _CONTAINERS):
        found[ITEMS] = [*_container_base(type(node)).__iter__(node)]
    return found


def _captured_by(function: FunctionType) -> dict[Any, Any]:
    scope = function.__globals__
    found = {name: scope[name] for name in _names(function.__code__) if name in scope}
    for at, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            found[f"{_CELL}{at}"] = cell.cell_contents
    return found


def can_apply(node: Any, edit: Edit) -> bool:
    """A native object, such as an iterator, may have no way to take another state."""
    if edit.key is not ITEMS or isinstance(node, (Tensor, *_CONTAINERS)):
        return bool(edit.key != "__class__")
    if isinstance(node, numpy.ndarray):
        return node.flags.writeable
    return not isinstance(node, Iterator) and hasattr(node, "__setstate__")


def apply(nodes: Sequence[Any], edits: Iterable[Edit]) -> None:
    for at, key, value in edits:
        node = nodes[at]
        if key is ITEMS:
            _refill(node, value)
        elif isinstance(node, FunctionType) and key.startswith(_CELL):
            (node.__closure__ or ())[int(key.removeprefix(_CELL))].cell_contents = value
        elif isinstance(node, type) or (isinstance(node, Tensor) and key == "requires_grad"):
            delattr(node, key) if value is ABSENT else setattr(node, key, value)
        elif key in _slots(type(node)):
            delattr(node, key) if value is ABSENT else object.__setattr__(node, key, value)
        else:
            own = node.__globals__ if isinstance(node, FunctionType) else vars(node)
            own.pop(key, None) if value is ABSENT else own.update({key: value})


def are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill(node: Any, items: Any) -> None:
    if isinstance(node, Tensor):
        if (node.shape, node.dtype) == (items.shape, items.dtype):
            node.detach().copy_(items)
        else:
            node.data = items.to(node.device, copy=True)
    elif isinstance(node, numpy.ndarray):
        node[...] = items
    elif isinstance(node, _CONTAINERS):
        (base := _container_base(type(node))).clear(node)
        if isinstance(node, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(node, key, value)
        else:
            (base.update if isinstance(node, set) else base.extend)(node, items)
    else:
        node.__setstate__(pickle.loads(items)[1])


def is_same(first: Any, second: Any, *, deeply: bool = False) -> bool:
    """With `deeply`, the two are the items of one node. Otherwise only atoms count as equal."""
    if type(first) is not type(second):
        return False
    if not deeply or type(first) in _ATOMS:
        return first is second or (type(first) in _ATOMS and first == second)
    if isinstance(first, list):
        is_alike = len(first) == len(second)
        return are_identical(first, second) or (is_alike and all(map(is_same, first, second)))
    if isinstance(first, numpy.ndarray):
        return bool(first.tobytes() == second.tobytes())
    return are_equal(first, second)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Here a NaN is equal to itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def _has_attributes(node: Any) -> bool:
    return type(node) not in _CONTAINERS and type(node).__dictoffset__ != 0


@_cached
def _slots(kind: type) -> list[str]:
    return copyreg._slotnames(kind)  # type: ignore[attr-defined, no-any-return]  # noqa: SLF001


@_cached
def _container_base(kind: type) -> Any:
    """A subclass's own methods may refuse, or do more than store."""
    return next(each for each in kind.__mro__ if each in _CONTAINERS)


@_cached
def _is_plain(kind: type) -> bool:
    return _native_base(kind) in _PLAIN


def _native_base(kind: type) -> Any:
    """The nearest base that is written in C, whose state is not in attributes."""
    made = (
        each for each in kind.__mro__ if isinstance(vars(each).get("__new__"), BuiltinFunctionType)
    )
    return next(made)


@_cached
def _names(code: CodeType) -> frozenset[str]:
    """The names of the globals that the code uses, among others."""
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)
