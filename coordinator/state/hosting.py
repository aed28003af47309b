"""Creating what a checkpoint saves: hosted objects, variables, datasets and states."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from coordinator import checks
from coordinator.core import Placing
from coordinator.extras import require
from coordinator.state.calls import ServerCalls
from coordinator.state.handles import Dataset
from coordinator.state.names import Entry, Names
from coordinator.state.resources import WorkerResources, handle_ids
from coordinator.state.script import State, Values
from workers.common.remote.handles import DatasetDescription, Handle, id_of, originals
from workers.common.remote.hosted import Hosted, HostedDescription, HostedShards, Remote
from workers.common.remote.methods import methods_of
from workers.common.remote.variable import (
    ArrayShard,
    Variable,
    blank_shard,
    made_shard,
    row_bounds,
    split_rows,
)
from workers.common.waiting.blocking import drive
from workers.wire.protocol.base import Payload
from workers.wire.protocol.server import Create, Drop
from workers.wire.serialization.payloads import Buffers

H = TypeVar("H", bound=Handle)

MAX_SETTINGS = 32  # A longer list among a constructor's arguments is taken for data.


class Part(NamedTuple):
    """One object on a server. Each recipe is a function and its arguments."""

    cls: type
    recipe: tuple[Any, ...]
    blank: tuple[Any, ...] | None = None  # A cheaper recipe, for a checkpoint to be loaded into.


class Hosting:
    """Gives each new thing a name, and has the core find servers for its parts."""

    def __init__(self, resources: WorkerResources, calls: ServerCalls, names: Names) -> None:
        self._resources = resources
        self._core = resources.waits.core
        self._calls = calls
        self._names = names

    async def host(
        self, cls: Any, args: tuple[Any, ...], kwargs: Any, name: str | None, replicated: bool
    ) -> Hosted:
        if not isinstance(cls, type):
            raise TypeError(
                f"`host` takes a class and its arguments, not an instance of {type(cls).__name__}. "
                "Write `host(Adam, weights)`, and the server calls `Adam(weights)`."
            )
        kwargs = {} if kwargs is None else checks.keywords(kwargs)

        def parts(entry: Entry) -> list[Part]:
            entry.arguments = _numbers_given(cls, args, kwargs)
            return [Part(cls, (cls, args, kwargs))]

        how = _placing(replicated, 1, "in turn")
        return await self._create(Hosted, "object", name, cls.__name__, parts, how)

    async def host_shards(
        self,
        cls: type,
        arguments: Callable[[str, int], tuple[Any, ...]],
        count: int,
        name: str | None,
        replicated: bool,
    ) -> HostedShards:
        """Each shard gets a server to itself. `arguments` takes the name and a shard's index."""

        def parts(entry: Entry) -> list[Part]:
            entry.info = {"shards": count} if count > 1 else {}
            return [Part(cls, (cls, arguments(entry.name, at), {})) for at in range(count)]

        how = _placing(replicated, count, "apart")
        return await self._create(HostedShards, "object", name, cls.__name__, parts, how)

    async def variable(
        self,
        source: Any,
        shards: int,
        name: str | None,
        shape: Sequence[int] | None,
        dtype: Any,
        replicated: bool,
    ) -> Variable[Any]:
        require("numpy", "`variable`", "numpy")
        import numpy

        if callable(source) != (shape is not None) or (shape is None and dtype is not None):
            raise TypeError(
                "`variable` takes an array, or else a function with `shape` and `dtype`"
            )
        array = None if callable(source) else numpy.asarray(source)
        whole = _checked_shape(shape) if array is None else array.shape
        dtype = numpy.dtype(dtype or "float32") if array is None else array.dtype
        if dtype.kind not in "biufc":
            raise TypeError(f"a variable holds numbers, not {dtype}; use `host` for that")
        bounds = row_bounds(whole[0] if whole else 0, checks.size("shards", shards, 1))
        ranges = [range(start, end) for start, end in pairwise(bounds)]
        shapes = [(len(rows), *whole[1:]) if whole else () for rows in ranges]

        def parts(entry: Entry) -> list[Part]:
            entry.info = {"shape": [*whole], "dtype": dtype.name, "shards": len(shapes)}
            made: list[Any] = [
                (made_shard, (source, *each, dtype), {})
                for each in zip(ranges, shapes, strict=True)
            ]
            if array is not None:
                made = [(ArrayShard, (rows,), {}) for rows in split_rows(array, bounds)]
            blanks: list[Any] = [(blank_shard, (each, dtype), {}) for each in shapes]
            return [Part(ArrayShard, *each) for each in zip(made, blanks, strict=True)]

        how = _placing(replicated, shards, "in turn")
        return await self._create(Variable, "variable", name, "variable", parts, how, whole, dtype)

    def dataset(self, make: Any, shards: int, name: str | None, trust_state: bool) -> Dataset:
        if isinstance(make, Iterable) and not callable(make):
            raise TypeError(
                "`make` must be callable: a function that gives one shard's records, such as "
                "`lambda shard: rows[shard.index :: shard.count]`"
            )
        checks.function("make", make)
        count = checks.size("shards", shards, 1)

        async def build(entry: Entry) -> Dataset:
            entry.info = {"shards": count}
            seed = zlib.crc32(f"{self._core.settings.seed} {entry.name}".encode())
            description = DatasetDescription(make, count, entry.name, bool(trust_state))
            return Dataset(self._resources, description, seed)

        return drive(self._names.create("dataset", name, "dataset", build))

    def state(self, name: str | None, values: dict[str, Any]) -> State:
        require("checkpoints", "`state`", "numpy")
        self._resources.waits.check_open()

        async def build(entry: Entry) -> State:
            state = State(next(handle_ids))
            entry.values, originals[id_of(state)] = Values(state, values), state
            return state

        return drive(self._names.create("state", name, "state", build))

    async def _create(
        self,
        handle_class: Callable[..., H],
        kind: str,
        name: str | None,
        stem: str,
        parts_of: Callable[[Entry], list[Part]],
        how: Placing,
        *details: Any,
    ) -> H:
        core, resources = self._core, self._resources

        async def build(entry: Entry) -> H:
            resources.waits.check_open()
            creates = []
            for at, part in enumerate(parts_of(entry)):
                remote = Remote(next(handle_ids), entry.name, methods_of(part.cls))
                seed: str | None = f"{core.settings.seed} {entry.name}"
                seed = f"{seed} {at}" if kind == "variable" else seed
                # Every replica must build the same object, even if the user has given no seed.
                seed = seed if core.settings.seeds_globals or how == "replicated" else None
                creates.append(Create(0, remote.handle, recipe := self._pack(part.recipe, seed)))
                entry.parts.append((remote, self._pack(part.blank, seed) if part.blank else recipe))
            remotes, ids = [each for each, _ in entry.parts], [each.handle for each in creates]
            handle = handle_class(self._calls, next(handle_ids), remotes, *details)
            resources.on_drop(handle, self._drop, entry)
            # A save holds the entry, and may need the places of objects that have been dropped.
            resources.on_drop(entry, core.forget_places, ids)
            recipes = {remote.handle: recipe for remote, recipe in entry.parts}
            resources.waits.call(core.place, entry.name, recipes, how)
            await self._calls.ask(creates)
            description = HostedDescription(handle_class, remotes, details)
            resources.install(handle, description, "the hosted class", ids)
            return handle

        return await self._names.create(kind, name, stem, build)

    def _drop(self, entry: Entry) -> None:
        self._core.notify_servers([Drop(0, remote.handle) for remote, _ in entry.parts])

    def _pack(self, recipe: tuple[Any, ...], seed: str | None) -> Payload:
        return self._calls.pack((*recipe, seed), "the hosted object", Buffers.KEEP)


def _numbers_given(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """The constructor's numbers as text, by name. Strings are left out, as they may be secret."""
    try:
        bound = inspect.signature(cls).bind(*args, **kwargs)
    except (TypeError, ValueError):  # It has no signature, or the server is about to raise.
        return {}
    bound.apply_defaults()
    return dict(_numbers_in(bound.arguments, "", depth=1))


def _numbers_in(value: object, name: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, int | float) and abs(value) < 2**64:
        yield name, str(value)
    elif depth >= 0:
        value = vars(value) if is_dataclass(value) and hasattr(value, "__dict__") else value
        if isinstance(value, dict | list | tuple) and len(value) <= MAX_SETTINGS:
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _numbers_in(each, f"{name}.{key}".lstrip("."), depth - 1)


def _placing(replicated: bool, shards: int, otherwise: Placing) -> Placing:
    if not isinstance(replicated, bool):
        raise TypeError(
            f"`replicated` is True or False, not {replicated!r}. Every host has a copy."
        )
    if replicated and shards > 1:
        raise ValueError(
            "a replicated object is whole on every host, so it cannot have `shards`. Choose one."
        )
    return "replicated" if replicated else otherwise


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not shape:
        raise TypeError(
            f"`shape` must be a tuple that starts with the number of rows, not {shape!r}"
        )
    return tuple(checks.count("shape", each) for each in shape)
