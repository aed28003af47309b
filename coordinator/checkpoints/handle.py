"""`c.checkpoints`: all the training state from one moment, and back."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pickle import PickleBuffer
from typing import Any, TypeVar

from coordinator import checks
from coordinator.checkpoints.folder import Checkpoint, Folder
from coordinator.checkpoints.manifest import Part, check_meta
from coordinator.core import Ask, Topic
from coordinator.scheduling.closures import Closures
from coordinator.state.calls import ServerCalls
from coordinator.state.names import Entry, Names
from workers.common.errors import CheckpointError, ClosureCancelled, CoordinatorClosed, ServerLost
from workers.common.modes import HasMode, M, waits
from workers.wire.protocol.server import Capture, Commit, Stage
from workers.wire.serialization.payloads import pack

T = TypeVar("T")
Entries = list[Entry]


class Checkpoints(HasMode[M]):
    """In the async API, all three methods are awaited."""

    def __init__(
        self, closures: Closures, calls: ServerCalls, names: Names, folder: Folder
    ) -> None:
        self._closures = closures
        self._waits, self._core = closures.waits, closures.waits.core
        self._calls = calls
        self._names = names
        self._folder = folder

    @waits
    def save(self, meta: dict[str, Any] | None = None) -> Checkpoint:
        """Wait for what has been scheduled, then store every object, variable and dataset.

        Returns the checkpoint's record, as `list` does. Raises the queue's error if there is
        one, so that a failed step is never saved, and `CheckpointError` if it cannot be written.
        """
        return self._waits.mode.run(self._in_turn(partial(self._save, meta)))

    @waits
    def restore(self, number: int | None = None) -> dict[str, Any] | None:
        """Cancel everything, and load checkpoint `number` or else the newest whole one.

        Returns its meta, or None if there is no checkpoint. A pending error is dropped. If the
        checkpoint does not fit, this raises `CheckpointError` and no object has changed.
        """
        return self._waits.mode.run(self._in_turn(partial(self._restore, number)))

    @waits
    def list(self) -> Sequence[Checkpoint]:
        """The checkpoints, oldest first, each with `number`, `path`, `meta`, `size` and `time`."""
        return self._waits.mode.run(self._waits.offload(self._folder.list))

    async def _in_turn(self, work: Callable[[object, Any], Awaitable[T]]) -> T:
        """One save or restore runs at a time, and what is scheduled meanwhile waits."""
        turn, core = object(), self._core
        try:
            while (barrier := self._waits.call(core.hold, turn)) is None:
                await self._waits.until(lambda: not core.is_held, Topic.HOLD)
            result = await work(turn, barrier)
            self._waits.runtime.send(core.release_hold, turn)
            return result
        except BaseException:  # This is no `finally`, as Ctrl-C could land in that and skip it.
            self._waits.runtime.send(core.release_hold, turn)
            raise

    async def _save(self, meta: Any, turn: object, barrier: Any) -> Checkpoint:
        waits, core, meta = self._waits, self._core, check_meta(meta)
        if core.has_open_partial_run:
            raise CheckpointError("a partial run is open, and may be halfway; close it, then save")
        await waits.until_or_error(lambda: barrier.has_passed, barrier)
        entries = self._names.entries()
        asks = [
            (each.server, Capture(0, each.handle)) for entry in entries for each, _ in entry.parts
        ]
        positions, pending = waits.call(core.capture, asks)
        parts = {}
        for entry in entries:
            own, pending = pending[: len(entry.parts)], pending[len(entry.parts) :]
            captured = await _explained(entry, "saved", self._calls.results(own))
            info = positions.get(entry.handle or 0, entry.info)
            parts[entry.name] = Part(entry.kind, info, _join(entry, captured))
        # Training goes on while the files are written.
        waits.runtime.send(core.release_hold, turn, keeps_turn=True)
        return await waits.offload(partial(self._folder.save, parts, meta))

    async def _restore(self, number: int | None, *_: object) -> dict[str, Any] | None:
        waits, core = self._waits, self._core
        number = None if number is None else checks.count("number", number, 1)
        await self._closures.cancel_all()
        waits.call(core.report_error, core.errors_reported)
        if (loaded := await waits.offload(partial(self._folder.load, number))) is None:
            return None
        checkpoint, parts = loaded
        entries = self._names.entries()
        _check_fit(entries, parts, checkpoint.path)
        await self._load(entries, parts, checkpoint.number)
        return checkpoint.meta

    async def _load(self, entries: Entries, parts: dict[str, Part], number: int) -> None:
        """This has two phases, so that nothing is replaced until every object has loaded."""
        waits, core = self._waits, self._core
        staged: dict[int, Any] = {}  # The handles on each server.
        for remote in (remote for entry in entries for remote, _ in entry.parts):
            staged.setdefault(remote.server, []).append(remote.handle)
        try:
            for entry in entries:
                asks = [_stage(entry, at, parts[entry.name]) for at in range(len(entry.parts))]
                await _explained(entry, "restored", self._calls.ask(asks))
        except BaseException:
            waits.runtime.call_soon(core.notify_servers, [(at, Commit(0, [])) for at in staged])
            raise
        positions = {each.handle or 0: parts[each.name].info for each in entries if not each.parts}
        commits = [(at, Commit(0, handles)) for at, handles in staged.items()]
        await self._calls.results(waits.call(core.restore, number, positions, commits))


async def _explained(entry: Entry, verb: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except (ServerLost, CoordinatorClosed, ClosureCancelled):
        raise
    except Exception as error:
        raise CheckpointError(f"{entry.name!r} could not be {verb}: {error}") from error


def _join(entry: Entry, captured: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        _prefix(entry, at) + name: data
        for at, files in enumerate(captured)
        for name, data in files.items()
    }


def _stage(entry: Entry, at: int, part: Part) -> Ask:
    (remote, recipe), prefix = entry.parts[at], _prefix(entry, at)
    files = {
        name.removeprefix(prefix): PickleBuffer(data)
        for name, data in part.files.items()
        if name.startswith(prefix)
    }
    return remote.server, Stage(0, remote.handle, recipe, pack(files))


def _prefix(entry: Entry, at: int) -> str:
    return f"shard-{at}." if entry.kind == "variable" else ""


def _check_fit(entries: Entries, parts: dict[str, Part], path: str) -> None:
    names = {entry.name for entry in entries}
    problems = [f"it lacks {name!r}" for name in sorted(names - parts.keys())]
    problems += [f"it has {name!r}, which this run lacks" for name in sorted(parts.keys() - names)]
    for entry in entries:
        if (part := parts.get(entry.name)) is not None:
            stored, wanted = {"kind": part.kind, **part.info}, {"kind": entry.kind, **entry.info}
            problems += [
                f"{entry.name!r} has {key} {stored.get(key)} there and {value} here"
                for key, value in wanted.items()
                if stored.get(key) != value
            ]
    if problems:
        raise CheckpointError(
            f"{path} does not fit this run: {'; '.join(problems)}. Before restoring, create the "
            "same objects, variables and datasets as the saving run did, and keep their handles."
        )
