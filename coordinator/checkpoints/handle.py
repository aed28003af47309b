"""`c.checkpoints`: all the training state from one moment, and back."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pickle import PickleBuffer
from typing import Any

from coordinator.api import checks
from coordinator.api.session import Session
from coordinator.api.state import Ask, Entry, State
from coordinator.checkpoints.folder import Folder
from coordinator.checkpoints.manifest import Part, check_meta
from coordinator.core.servers import Pending
from workers.errors import CheckpointError, ClosureCancelled, CoordinatorClosed, ServerLost
from workers.wire.messages import Capture, Commit, Stage
from workers.wire.serialization import pack


class Checkpoints:
    """In the async API, all three methods are awaited."""

    def __init__(self, session: Session, state: State, folder: Folder) -> None:
        self._session = session
        self._state = state
        self._folder = folder

    def save(self, meta: dict[str, Any] | None = None) -> Any:
        """Wait for what has been scheduled, then store every object, variable and dataset.

        Returns the checkpoint's record, as `list` does. Raises the queue's error if there is
        one, so that a failed step is never saved, and `CheckpointError` if it cannot be written.
        """
        return self._session.mode.run(self._save(meta))

    def restore(self, number: int | None = None) -> Any:
        """Cancel everything, and load checkpoint `number` or else the newest whole one.

        Returns its meta, or None if there is no checkpoint. A pending error is dropped. If the
        checkpoint does not fit, this raises `CheckpointError` and no object has changed.
        """
        return self._session.mode.run(self._restore(number))

    def list(self) -> Any:
        """The checkpoints, oldest first, each with `number`, `path`, `meta`, `size` and `time`."""
        return self._session.mode.run(self._session.offload(self._folder.list))

    async def _save(self, meta: Any) -> Any:
        session, meta = self._session, check_meta(meta)
        async with _holding(session, self._state):
            if any(not run.is_settled for run in [*session.open_runs]):
                problem = "a partial run is open, and may be halfway"
                raise CheckpointError(f"{problem}; close it, then save")
            await session.join(hold_later=True)
            entries = [*self._state.entries.values()]
            positions, pending = session.call(partial(self._capture, entries))
            parts = {}
            for entry in entries:
                captured = await self._answers(entry, pending[entry], "saved")
                parts[entry.name] = Part(entry.kind, positions[entry], _join(entry, captured))
            # Training goes on while the files are written.
            session.runtime.tell(partial(setattr, session.queue, "held_from", math.inf))
            return await session.offload(partial(self._folder.save, parts, meta))

    async def _restore(self, number: int | None) -> dict[str, Any] | None:
        session, queue = self._session, self._session.queue
        number = None if number is None else checks.count("number", number, 1)
        async with _holding(session, self._state):
            await session.cancel_all()
            session.call(lambda: queue.report(queue.reports))
            if (loaded := await session.offload(partial(self._folder.load, number))) is None:
                return None
            checkpoint, parts = loaded
            entries = [*self._state.entries.values()]
            _check_fit(entries, parts, checkpoint.path)
            await self._load(entries, parts, checkpoint.number)
            return checkpoint.meta

    def _capture(self, entries: "Entries") -> "tuple[dict[Entry, Any], dict[Entry, Requests]]":
        """One job, so that no write from the user's own threads comes between the parts."""
        infos, pending = {}, {}
        for entry in entries:
            infos[entry] = entry.info if entry.shards is None else entry.shards.state()
            asks = [(each.server, partial(Capture, handle=each.handle)) for each, _ in entry.parts]
            pending[entry] = self._state.send(asks)
        return infos, pending

    async def _load(self, entries: "Entries", parts: dict[str, Part], number: int) -> None:
        """In two phases: nothing is replaced until every object has loaded."""
        session, state = self._session, self._state
        staged: dict[int, list[int]] = {}  # the handles on each server
        for remote in (remote for entry in entries for remote, _ in entry.parts):
            staged.setdefault(remote.server, []).append(remote.handle)

        def tell_servers(keep: bool) -> Requests:
            return state.send([(at, partial(Commit, handles=staged[at] * keep)) for at in staged])

        def commit() -> Requests:
            # One job, so that a cancel or Ctrl-C cannot leave the data behind the objects.
            for entry in entries:
                if entry.shards is not None:
                    entry.shards.load(parts[entry.name].info)
            session.machine.dispatcher.resume_from(number)
            return tell_servers(keep=True)

        try:
            for entry in entries:
                asks = [_stage(entry, at, parts[entry.name]) for at in range(len(entry.parts))]
                await self._answers(entry, session.call(partial(state.send, asks)), "restored")
        except BaseException:
            session.runtime.post(partial(tell_servers, keep=False))
            raise
        await state.answers(session.call(commit))

    async def _answers(self, entry: Entry, pending: "Requests", verb: str) -> Any:
        try:
            return await self._state.answers(pending)
        except (ServerLost, CoordinatorClosed, ClosureCancelled):
            raise
        except Exception as error:
            raise CheckpointError(f"{entry.name!r} could not be {verb}: {error}") from error


# Named here, since inside the class `list` is a method.
Entries = list[Entry]
Requests = list[Pending]


@asynccontextmanager
async def _holding(session: Session, state: State) -> AsyncIterator[None]:
    """One save or restore at a time. What is scheduled meanwhile waits."""

    turn = object()

    def acquire() -> bool:
        if state.checkpointer is None:
            state.checkpointer, session.queue.held_from = turn, session.queue.scheduled
        return state.checkpointer is turn

    def release() -> None:
        if state.checkpointer is turn:
            state.checkpointer, session.queue.held_from = None, math.inf

    try:  # from before `acquire`, which runs even if Ctrl-C ends the wait for it
        while not session.call(acquire):
            await session.until(lambda: state.checkpointer is None)
        yield
    finally:
        session.runtime.tell(release)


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
    return remote.server, partial(Stage, handle=remote.handle, recipe=recipe, files=pack(files))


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
