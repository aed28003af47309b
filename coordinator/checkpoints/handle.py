"""What `Coordinator.checkpoints` returns: saving and restoring all the training state."""

import builtins
from collections.abc import Awaitable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, overload

from coordinator import checks
from coordinator.checkpoints.checkpointer import Checkpointer
from coordinator.checkpoints.folder import Checkpoint, Folder
from coordinator.checkpoints.jobs import SaveJob
from coordinator.checkpoints.manifest import check_label
from coordinator.runtime.waiting import Waits
from coordinator.scheduling.packing import Packer
from coordinator.state.script import State
from workers.common.errors import CheckpointError
from workers.common.remote.handles import id_of
from workers.common.waiting.modes import Async, HasMode, M, Sync, waits

Meta = dict[str, Any] | None


class BackgroundSave(HasMode[M]):
    """A save whose files are being written while training goes on."""

    def __init__(self, waits: Waits, checkpointer: Checkpointer, job: SaveJob) -> None:
        self._waits = waits
        self._checkpointer = checkpointer
        self._job = job

    def done(self) -> bool:
        return self._job.is_done

    @waits
    def fetch(self, timeout: float | None = None) -> Checkpoint:
        """Wait for the save, and return the checkpoint's record or raise its failure."""
        return self._waits.mode.run(self._checkpointer.result(self._job, timeout))


class Checkpoints(HasMode[M]):
    """The checkpoints in one folder. In the async API, all three methods are awaited."""

    def __init__(
        self, waits: Waits, packer: Packer, checkpointer: Checkpointer, folder: Folder
    ) -> None:
        self._waits = waits
        self._packer = packer
        self._checkpointer = checkpointer
        self._folder = folder

    @overload
    def save(
        self: "Checkpoints[Sync]",
        meta: Meta = None,
        *,
        label: str | None = None,
        background: Literal[False] = False,
    ) -> Checkpoint: ...
    @overload
    def save(
        self: "Checkpoints[Sync]",
        meta: Meta = None,
        *,
        label: str | None = None,
        background: Literal[True],
    ) -> BackgroundSave[Sync]: ...
    @overload
    def save(
        self: "Checkpoints[Async]",
        meta: Meta = None,
        *,
        label: str | None = None,
        background: Literal[False] = False,
    ) -> Awaitable[Checkpoint]: ...
    @overload
    def save(
        self: "Checkpoints[Async]",
        meta: Meta = None,
        *,
        label: str | None = None,
        background: Literal[True],
    ) -> Awaitable[BackgroundSave[Async]]: ...

    def save(self, meta: Meta = None, *, label: str | None = None, background: bool = False) -> Any:
        """Wait for what has been scheduled, then store every object, variable, dataset and state.

        Returns the checkpoint's record, as `list` does. Raises a closure's pending error, so that a
        failed step is never saved, and `CheckpointError` if the files cannot be written.

        `restore` takes a `label` in place of a number. `keep` spares the checkpoint until a later
        one is saved with the same label.

        With `background`, returns a handle as soon as the state is captured. If that save fails, a
        warning is issued at once. The error is raised by the handle's `fetch`, or else after the
        next save, or at the end of the coordinator's `with` block.
        """
        return self._waits.mode.run(self._save(meta, label, background))

    @waits
    def restore(
        self, number: int | str | None = None, *, only: Iterable[object] | None = None
    ) -> Meta:
        """Cancel everything, and load the checkpoint with that number or label, or else the newest.

        Returns its meta, or None if there is no checkpoint. A pending error is dropped. If the
        checkpoint does not fit, this raises `CheckpointError` and no object has changed.

        `only` is a list of handles to load. The step, the seed and all else are then left alone.
        """
        return self._waits.mode.run(self._restore(number, only))

    @waits
    def list(self) -> Sequence[Checkpoint]:
        """The checkpoints, oldest first."""
        return self._waits.mode.run(self._waits.offload(self._folder.list))

    async def _save(
        self, meta: Meta, label: str | None, background: bool
    ) -> Checkpoint | BackgroundSave[Any]:
        label = None if label is None else check_label(label)
        try:
            job = await self._checkpointer.save(
                self._folder, meta, label=label, in_background=background
            )
        except CheckpointError:
            self._checkpointer.drop_failures(CheckpointError)  # Earlier failures would only repeat.
            raise
        await self._checkpointer.raise_failures(before=job)
        return (
            BackgroundSave(self._waits, self._checkpointer, job) if background else job.checkpoint
        )

    async def _restore(self, number: int | str | None, only: Iterable[object] | None) -> Meta:
        if isinstance(number, str):
            await self._checkpointer.wait_for_save()
            number = await self._waits.offload(partial(self._folder.number_of, number))
        number = None if number is None else checks.count("number", number, 1)
        ids = None if only is None else self._saved_handles(only)
        checkpoint = await self._checkpointer.restore(self._folder, number, ids)
        return None if checkpoint is None else checkpoint.meta

    def _saved_handles(self, only: object) -> set[int]:
        if not isinstance(only, builtins.list | tuple | set) or not only:
            raise TypeError(f"`only` must be a list of one or more handles, not {only!r}")
        ids = set()
        for each in only:
            # A model is not a handle itself, but pickling finds the one that it holds.
            handles = [each] if isinstance(each, State) else self._packer.pack(each, "`only`")[1]
            inside = {*map(id_of, handles)}
            if not (saved := inside & self._checkpointer.saved_handles()):
                raise ValueError(
                    f"`only` takes hosted objects, models, variables, datasets and states, "
                    f"not {each!r}"
                )
            ids |= saved
        return ids


def folder_of(checkpoints: object, checkpointer: Checkpointer) -> Folder:
    if not isinstance(checkpoints, Checkpoints):
        raise TypeError(
            f"`checkpoints` must be what `c.checkpoints(path)` returns, not {checkpoints!r}"
        )
    if checkpoints._checkpointer is not checkpointer:  # noqa: SLF001
        raise ValueError("these `checkpoints` belong to another coordinator")
    return checkpoints._folder  # noqa: SLF001


def redirect(checkpoints: Checkpoints[Any], folder: Folder) -> None:
    checkpoints._folder = folder  # noqa: SLF001
