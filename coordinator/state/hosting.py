"""Creating what a checkpoint saves: hosted objects, variables and datasets."""

import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from coordinator import checks
from coordinator.extras import require
from coordinator.state.calls import ServerCalls
from coordinator.state.handles import Dataset
from coordinator.state.names import Entry, Names
from coordinator.state.resources import WorkerResources, handle_ids
from workers.common.blocking import drive
from workers.common.handles import Handle
from workers.common.hosted import Hosted, Remote, methods_of
from workers.common.variable import ArrayShard, Layout, Variable, blank_shard, split_rows
from workers.wire.protocol.base import Payload
from workers.wire.protocol.server import Create, Drop
from workers.wire.serialization.payloads import Buffers


class Hosting:
    """Gives each new object a name and a server. Objects go to the servers in turn."""

    def __init__(self, resources: WorkerResources, calls: ServerCalls, names: Names) -> None:
        self._resources = resources
        self._core = resources.waits.core
        self._calls = calls
        self._names = names
        self._turns = itertools.count()

    async def host(self, cls: Any, args: tuple[Any, ...], kwargs: Any, name: str | None) -> Hosted:
        if not isinstance(cls, type):
            raise TypeError(
                f"`host` takes a class and its arguments, not an instance of {type(cls).__name__}. "
                "Write `host(Adam, weights)`, and the server calls `Adam(weights)`."
            )
        recipe = self._recipe(cls, args, {} if kwargs is None else checks.keywords(kwargs))

        async def build(entry: Entry) -> Hosted:
            remote = self._place(entry, cls, recipe)
            handle = Hosted(self._calls, next(handle_ids), remote)
            await self._create(handle, entry, [recipe], remote)
            return handle

        return await self._names.create("object", name, cls.__name__, build)

    async def variable(self, array: Any, shards: int, name: str | None) -> Variable[Any]:
        require("numpy", "`variable`", "numpy")
        import numpy

        array = numpy.asarray(array)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"a variable holds numbers, not {array.dtype}; use `host` for that")
        bounds = _bounds(len(array) if array.ndim else 0, checks.size("shards", shards, 1))
        parts = split_rows(array, bounds)

        async def build(entry: Entry) -> Variable[Any]:
            entry.info = {"shape": [*array.shape], "dtype": array.dtype.name, "shards": len(parts)}
            blanks = [self._recipe(blank_shard, (part.shape, part.dtype)) for part in parts]
            remotes = [self._place(entry, ArrayShard, blank) for blank in blanks]
            layout = Layout(entry.name, array.shape, array.dtype, remotes, bounds)
            handle: Variable[Any] = Variable(self._calls, next(handle_ids), layout)
            recipes = [self._recipe(ArrayShard, (part,)) for part in parts]
            await self._create(handle, entry, recipes, layout)
            return handle

        return await self._names.create("variable", name, "variable", build)

    def dataset(self, make: Any, shards: int, name: str | None) -> Dataset:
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
            return Dataset(self._resources, make, count, seed)

        return drive(self._names.create("dataset", name, "dataset", build))

    def _recipe(
        self, make: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Payload:
        self._resources.waits.check_open()
        return self._calls.pack((make, args, kwargs or {}), "the hosted object", Buffers.KEEP)

    def _place(self, entry: Entry, cls: type, recipe: Payload) -> Remote:
        server = next(self._turns) % self._core.settings.servers
        remote = Remote(next(handle_ids), server, entry.name, methods_of(cls))
        entry.parts.append((remote, recipe))
        return remote

    async def _create(
        self, handle: Handle, entry: Entry, recipes: list[Payload], description: object
    ) -> None:
        remotes = [remote for remote, _ in entry.parts]
        drops = [(remote.server, Drop(0, remote.handle)) for remote in remotes]
        self._resources.on_drop(handle, self._core.notify_servers, drops)
        pairs = zip(remotes, recipes, strict=True)
        await self._calls.ask(
            [(each.server, Create(0, each.handle, recipe)) for each, recipe in pairs]
        )
        self._resources.install(handle, description, "the hosted class")


def _bounds(rows: int, shards: int) -> list[int]:
    """There is at most one shard for each row. The earlier shards take the spare rows."""
    shards = max(1, min(shards, rows))
    each, spare = divmod(rows, shards)
    return [at * each + min(at, spare) for at in range(shards + 1)]
