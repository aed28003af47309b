"""Training state by name: hosted objects, variables and datasets."""

import itertools
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from coordinator.api import checks
from coordinator.api.handles import Dataset, handle_ids, install, on_drop, pack_lasting
from coordinator.api.session import Session
from coordinator.core.servers import Pending
from coordinator.core.shards import Shards
from coordinator.extras import require
from workers.hosted import Call, Hosted, Remote, methods_of
from workers.variable import ArrayShard, Layout, Variable, blank_shard, split_rows
from workers.wire import failures
from workers.wire.messages import Create, Invoke, Payload, Request
from workers.wire.serialization import unpack
from workers.worker.calls import HostedObject, HostedVariable

Ask = tuple[int, Callable[[int], Request]]  # a server's index, and a request given its number


@dataclass(eq=False)
class Entry:
    """What a checkpoint needs to know about one name. It lasts as long as the handle."""

    name: str
    kind: str
    info: dict[str, Any] = field(default_factory=dict)
    parts: list[tuple[Remote, Payload]] = field(default_factory=list)  # and how to build each anew
    shards: Shards | None = None  # of a dataset


class State:
    def __init__(self, session: Session) -> None:
        self.entries: dict[str, Entry] = {}
        self.checkpointer: object = None  # the save or restore whose turn it is
        self._session = session
        self._numbers: Counter[str] = Counter()
        self._turns = itertools.count()

    async def host(self, cls: Any, args: tuple[Any, ...], kwargs: Any, name: str | None) -> Hosted:
        if not isinstance(cls, type):
            raise TypeError(
                f"`host` takes a class and its arguments, not an instance of {type(cls).__name__}. "
                "Write `host(Adam, weights)`, and the server calls `Adam(weights)`."
            )
        call = cls, args, {} if kwargs is None else checks.keywords(kwargs)
        recipe = self._recipe(call)
        with self._naming(name, cls.__name__, "object") as entry:
            remote = self._place(entry, cls, recipe)
            handle = Hosted(self, next(handle_ids), remote)
            await self._create(handle, entry, [recipe])
            install(self._session, handle, HostedObject(remote), "the hosted class")
        return handle

    async def variable(self, array: Any, shards: int, name: str | None) -> Variable:
        require("numpy", "`variable`", "numpy")
        import numpy

        array = numpy.asarray(array)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"a variable holds numbers, not {array.dtype}; use `host` for that")
        bounds = _bounds(len(array) if array.ndim else 0, checks.size("shards", shards, 1))
        parts = split_rows(array, bounds)
        with self._naming(name, "variable", "variable") as entry:
            entry.info = {"shape": [*array.shape], "dtype": array.dtype.name, "shards": len(parts)}
            blanks = [self._recipe((blank_shard, (part.shape, part.dtype), {})) for part in parts]
            remotes = [self._place(entry, ArrayShard, blank) for blank in blanks]
            layout = Layout(entry.name, array.shape, array.dtype, remotes, bounds)
            handle = Variable(self, next(handle_ids), layout)
            recipes = [self._recipe((ArrayShard, (part,), {})) for part in parts]
            await self._create(handle, entry, recipes)
            install(self._session, handle, HostedVariable(layout), "the variable")
        return handle

    def dataset(self, make: Any, shards: int, name: str | None) -> Dataset:
        if isinstance(make, Iterable) and not callable(make):
            raise TypeError(
                "`make` must be callable: a function that gives one shard's records, such as "
                "`lambda shard: rows[shard.index :: shard.count]`"
            )
        checks.function("make", make)
        count = checks.size("shards", shards, 1)
        with self._naming(name, "dataset", "dataset") as entry:
            seed = zlib.crc32(f"{self._session.machine.settings.seed} {entry.name}".encode())
            handle = Dataset(self._session, make, count, seed)
            entry.info, entry.shards = {"shards": count}, handle._shards
            self._tie(entry, handle)
        return handle

    # As the caller behind handles in the user's process

    def call(self, calls: Sequence[Call], finish: Callable[[list[Any]], Any]) -> Any:
        async def result() -> Any:
            return finish(await self._invoke(calls))

        result.__qualname__ = calls[0].name if calls else ""  # for the "never awaited" warning
        try:
            return self._session.mode.run(result())
        except RuntimeError as error:
            # This may be Python's wrapper for a StopIteration that left a coroutine. A server's
            # own errors have a note that says where they were raised.
            if isinstance(error.__cause__, StopIteration) and not hasattr(error, "__notes__"):
                raise error.__cause__ from None
            raise

    async def _invoke(self, calls: Sequence[Call]) -> list[Any]:
        asks = []
        for remote, method, arguments in calls:
            payload = self._for_server(arguments, f"the call of {method!r}", lasting=False)
            invoke = partial(Invoke, handle=remote.handle, method=method, arguments=payload)
            asks.append((remote.server, invoke))
        return await self.answers(self._session.call(partial(self.send, asks)))

    def send(self, asks: Sequence[Ask]) -> list[Pending]:
        """A job for the runtime. Nothing else comes between the requests."""
        runtime = self._session.runtime
        return [runtime.machine.servers.ask(index, make, runtime.now) for index, make in asks]

    async def answers(self, pending: Sequence[Pending]) -> list[Any]:
        await self._session.until(lambda: all(each.reply for each in pending))
        values = []
        for each in pending:
            assert each.reply is not None
            if each.reply.failure is not None:
                raise failures.rebuild(each.reply.failure)
            assert each.reply.value is not None
            values.append(unpack(each.reply.value))
        return values

    def _recipe(self, call: object) -> Payload:
        return self._for_server(call, "the hosted object", lasting=True)

    def _for_server(self, value: object, what: str, *, lasting: bool) -> Payload:
        session = self._session
        pack = partial(pack_lasting, session) if lasting else session.packer.pack
        payload, handles = pack(value, what)
        if handles:
            raise ValueError(f"{what} takes {handles[0]!r}, but handles do not work on a server")
        return payload

    def _place(self, entry: Entry, cls: type, recipe: Payload) -> Remote:
        server = next(self._turns) % self._session.machine.settings.servers
        remote = Remote(next(handle_ids), server, entry.name, methods_of(cls))
        entry.parts.append((remote, recipe))
        return remote

    async def _create(self, handle: object, entry: Entry, recipes: list[Payload]) -> None:
        session, remotes = self._session, [remote for remote, _ in entry.parts]
        self._tie(entry, handle)

        def drop() -> None:
            for remote in remotes:
                session.machine.servers.drop(remote.server, remote.handle, session.runtime.now)

        on_drop(session, handle, drop)
        asks = [
            (remote.server, partial(Create, handle=remote.handle, recipe=recipe))
            for remote, recipe in zip(remotes, recipes, strict=True)
        ]
        await self.answers(session.call(partial(self.send, asks)))

    def _tie(self, entry: Entry, handle: object) -> None:
        weakref.finalize(handle, self._release, entry).atexit = False

    def _release(self, entry: Entry) -> None:
        if self.entries.get(entry.name) is entry:
            del self.entries[entry.name]

    @contextmanager
    def _naming(self, name: str | None, stem: str, kind: str) -> Iterator[Entry]:
        """Reserve a name. If the block fails, the name and its number are free again."""
        with self._session.runtime.lock:
            number = self._numbers[stem]
            entry = Entry(f"{stem}-{number}" if checks.label(name) is None else str(name), kind)
            if entry.name in self.entries:
                raise ValueError(
                    f"the name {entry.name!r} is taken. Give this one another `name`, or first "
                    "`del` the handle that has it."
                )
            self.entries[entry.name] = entry
            self._numbers[stem] += name is None
        try:
            yield entry
        except BaseException:
            self._release(entry)
            if name is None and self._numbers[stem] == number + 1:
                self._numbers[stem] = number
            raise


def _bounds(rows: int, shards: int) -> list[int]:
    """At most one shard a row. The earlier shards take the spare rows."""
    shards = max(1, min(shards, rows))
    each, spare = divmod(rows, shards)
    return [at * each + min(at, spare) for at in range(shards + 1)]
