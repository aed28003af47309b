"""What the script has changed in the libraries' classes and modules, which pickle only by name.

The script describes the functions and numbers of its objects' classes, of their modules, and of the
tables of functions in those. A worker says which of its own differ. Those are the *patches*, with
whatever the script changes later. A worker has them only while it runs one of this trainer's
batches.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from transformers.utils.generic import GeneralInterface

from coordinator.transformers.pickling import is_installed
from coordinator.transformers.watch import ABSENT, are_identical

MAX_WRAPPERS = 8  # A description follows decorators this deep.

Owner = tuple[str, ...]  # A module's name, and the attributes that lead from it to a namespace.
Descriptions = dict[tuple[Owner, Any], object]

_USED_BY_ALL = "torch.nn.functional", "transformers.loss.loss_utils", "transformers.masking_utils"
_CALLABLES = type, BuiltinFunctionType, MethodType, partial
_NOT_THE_USERS = "coordinator", "workers", "__main__", *sys.stdlib_module_names


class Patch(NamedTuple):
    owner: Owner
    name: Any
    value: Any


class Patches:
    """The script's side. It owns a copy of each namespace, to see what changes later."""

    def __init__(
        self, nodes: Iterable[Any], ask_worker: Callable[[Descriptions], list[Any]]
    ) -> None:
        self._spaces = dict(_namespaces({*map(type, nodes)}))
        self._copies = {owner: dict(each) for owner, each in self._spaces.items()}
        self._seen = gc.get_referents(*self._spaces.values())
        self._patches: dict[tuple[Owner, Any], Patch] = {}
        self._add(ask_worker(self._suspects()))

    def _suspects(self) -> Descriptions:
        """A library's own function is left out, so that a worker's `setup` can still patch it."""
        return {
            (owner, name): description
            for owner, space in self._spaces.items()
            for name, value in space.items()
            if not _is_original(owner, name, value) and (description := _described(name, value))
        }

    def _add(self, names: Iterable[tuple[Owner, Any]]) -> None:
        for owner, name in names:
            value = self._spaces[owner].get(name, ABSENT)
            self._patches[owner, name] = Patch(owner, name, _nameless(owner, name, value))

    def current(self) -> list[Patch]:
        if not are_identical(seen := gc.get_referents(*self._spaces.values()), self._seen):
            self._seen = seen
            for owner, space in self._spaces.items():
                old, self._copies[owner] = self._copies[owner], dict(space)
                self._add(
                    (owner, name)
                    for name, each in self._copies[owner].items()
                    if each is not old.get(name, ABSENT) and _is_setting(owner, name, each)
                )
        return [*self._patches.values()]


def differing(suspects: Descriptions) -> list[tuple[Owner, Any]]:
    """This runs on a worker."""
    found = []
    for (owner, name), description in suspects.items():
        with suppress(ImportError, AttributeError):  # No batch can use what is not there.
            if _described(name, _namespace(_found(owner)).get(name)) != description:
                found.append((owner, name))
    return found


def apply(patches: Iterable[Patch], undo: list[Patch]) -> None:
    """Puts before `undo` the patches that take these back."""
    for owner, name, value in patches:
        space = _namespace(found := _found(owner))
        undo.insert(0, Patch(owner, name, space.get(name, ABSENT)))
        if isinstance(found, type):
            delattr(found, name) if value is ABSENT else setattr(found, name, value)
        else:
            space.pop(name, None) if value is ABSENT else space.update({name: value})


def _namespaces(kinds: Iterable[type]) -> Iterator[tuple[Owner, dict[Any, Any]]]:
    classes = {each for kind in kinds for each in kind.__mro__ if _is_shared(each.__module__)}
    modules = {each.__module__ for each in classes} | {*_USED_BY_ALL}
    owners: list[Owner] = [(each.__module__, *each.__qualname__.split(".")) for each in classes]
    for module in filter(sys.modules.__contains__, modules):
        owners.append((module,))
        for name, value in vars(sys.modules[module]).items():
            if issubclass(type(value), GeneralInterface):
                owners += [(module, name, f"_{each}_mapping") for each in ("global", "local")]
            elif type(value) is dict and not name.startswith("_"):
                owners.append((module, name))
    for owner in owners:
        with suppress(ImportError, AttributeError):  # Such a class is pickled whole.
            yield owner, _namespace(_found(owner))


def _is_shared(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_THE_USERS


def _found(owner: Owner) -> Any:
    return reduce(getattr, owner[1:], import_module(owner[0]))


def _namespace(found: Any) -> dict[Any, Any]:
    """For a class, this is the very dict behind the view that `vars` gives."""
    if isinstance(found, type):
        return gc.get_referents(vars(found))[0]  # type: ignore[no-any-return]
    return vars(found) if isinstance(found, ModuleType) else found


def _function_of(value: Any) -> FunctionType | None:
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    value = value.fget if type(value) is property else value
    return value if type(value) is FunctionType else None


def _with_wrapped(function: FunctionType, depth: int = MAX_WRAPPERS) -> Iterator[FunctionType]:
    yield function
    for cell in function.__closure__ or () if depth else ():
        with suppress(ValueError):  # The cell is empty.
            if type(inner := cell.cell_contents) is FunctionType and inner is not function:
                yield from _with_wrapped(inner, depth - 1)


def _described(name: Any, value: Any) -> object:
    """It is equal where the same code has run, and None for what is not compared."""
    if str(name).startswith("__") and not str(name).endswith("__"):
        return None  # `torch.compile` leaves such functions in the modules that it has traced.
    if function := _function_of(value):
        codes = (
            (each.__globals__.get("__name__"), each.__code__) for each in _with_wrapped(function)
        )
        return [(module, code.co_qualname, code.co_firstlineno) for module, code in codes]
    if type(value) in (int, float) and isinstance(name, str) and not name.startswith("_"):
        return repr(value)
    if issubclass(type(value), _CALLABLES):
        return type(value).__name__, getattr(value, "__qualname__", None)
    return None


def _is_original(owner: Owner, name: Any, value: Any) -> bool:
    if (function := _function_of(value)) is None:
        return False
    found = {
        (each.__globals__.get("__name__", ""), each.__code__.co_qualname)
        for each in _with_wrapped(function)
    }
    packages = {module.partition(".")[0] for module, _ in found}
    return (owner[0], ".".join((*owner[1:], str(name)))) in found and len(packages) == 1


def _is_setting(owner: Owner, name: Any, value: Any) -> bool:
    """Libraries keep flags and caches of their own in their modules, which must stay there."""
    is_own = not is_installed(owner[0]) and type(value) in (bool, str, type(None))
    return not _is_original(owner, name, value) and bool(is_own or _described(name, value))


def _nameless(owner: Owner, name: Any, value: Any) -> Any:
    """A wrapper may have taken the name of what it replaces, and would be pickled as that name."""
    if type(value) in (staticmethod, classmethod):
        return type(value)(_nameless(owner, name, value.__func__))
    if type(value) is not FunctionType or value.__name__ != name:
        return value
    parts = value.__globals__, value.__name__, value.__defaults__, value.__closure__
    copy = FunctionType(value.__code__, *parts)
    copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
    return copy
