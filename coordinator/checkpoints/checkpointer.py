"""Saves and restores as their callers see them: taking turns, waiting, and hearing of failures."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from coordinator.checkpoints.folder import Checkpoint, Folder
from coordinator.checkpoints.jobs import RestoreJob, SaveJob
from coordinator.checkpoints.manifest import check_meta
from coordinator.core import Barrier, Topic
from coordinator.logs import log
from coordinator.scheduling.closures import Closures
from coordinator.state.calls import result_of
from coordinator.state.names import Entry, Names
from workers.common.errors import CheckpointError

T = TypeVar("T")


class Checkpointer:
    """One coordinator's. It owns the saves whose outcome nobody has heard yet."""

    def __init__(self, closures: Closures, names: Names) -> None:
        self.restored_from: set[str] = set()  # The folders from which it has restored everything.
        self._closures = closures
        self._waits, self._core = closures.waits, closures.waits.core
        self._names = names
        self._unheard: list[SaveJob] = []

    def saved_handles(self) -> set[int]:
        with self._names.live() as entries:
            return {entry.handle or 0 for entry in entries}

    async def start_save(self, folder: Folder, meta: Any) -> SaveJob:
        """Returns once the moment is captured. The files are then written in the background."""
        job = await self._in_turn(partial(self._begin_save, folder, check_meta(meta)))
        await self._waits.until(lambda: job.is_captured or job.is_done, job)
        if not job.is_captured:
            await self.result(job)
        return job

    async def result(self, job: SaveJob, timeout: float | None = None) -> Checkpoint:
        if not await self._waits.until(lambda: job.is_done, job, timeout=timeout):
            raise TimeoutError(f"the save did not finish within {timeout:g} s; it goes on")
        with suppress(ValueError):
            self._unheard.remove(job)
        if job.error is not None:
            raise job.error
        return job.checkpoint

    async def finish_saves(self) -> None:
        """Wait for a save in the background, and raise a failure that nobody has heard of."""
        for job in list(self._unheard):
            await self.result(job)

    async def restore(
        self, folder: Folder, number: int | None = None, only: set[int] | None = None
    ) -> Checkpoint | None:
        return await self._in_turn(partial(self._restore, folder, number, only))

    async def _in_turn(self, work: Callable[[object, Barrier], Awaitable[T]]) -> T:
        """One save or restore runs at a time, and closures that are scheduled meanwhile wait."""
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

    async def _begin_save(
        self, folder: Folder, meta: dict[str, Any], turn: object, barrier: Barrier
    ) -> SaveJob:
        waits, core = self._waits, self._core
        await self.finish_saves()
        if core.has_open_partial_run:
            raise CheckpointError("a partial run is open, and may be halfway; close it, then save")
        await waits.until_or_error(lambda: barrier.has_passed, barrier)
        with self._names.live() as entries:
            job = SaveJob(waits.runtime, folder, entries)
            while not waits.call(self._hand_over, job, turn, meta):
                await waits.until(lambda: not core.is_applying, Topic.STEP)
        return job

    def _hand_over(self, job: SaveJob, turn: object, meta: dict[str, Any]) -> bool:
        if has_begun := job.begin(turn, meta):
            self._unheard.append(job)
        return has_begun

    async def _restore(
        self, folder: Folder, number: int | None, only: set[int] | None, *_: object
    ) -> Checkpoint | None:
        await self._closures.cancel_all()
        self._waits.call(self._core.report_error, self._core.errors_reported)
        with self._names.live() as live:
            entries = [each for each in live if only is None or each.handle in only]
            return await self._replace(entries, folder, number, is_whole=only is None)

    async def _replace(
        self, entries: list[Entry], folder: Folder, number: int | None, is_whole: bool
    ) -> Checkpoint | None:
        waits, core = self._waits, self._core
        job = RestoreJob(waits.runtime, folder, entries)
        try:
            waits.call(job.start, partial(job.stage, number, is_whole))
            await waits.until(lambda: job.is_done, job)
            if job.error is not None:
                raise job.error
            if job.loaded is None:
                return None
            checkpoint, moment = job.loaded
            resumed = checkpoint.number if is_whole else None
            committing = waits.call(core.restore, resumed, moment, job.commits(keep=True))
        except BaseException:
            job.is_abandoned = True
            job.discard()
            raise
        await waits.replies(committing)
        for pending in committing:
            result_of(pending)
        if is_whole:
            self.restored_from.add(folder.location)
        log.info("checkpoint_restored", path=checkpoint.path, step=checkpoint.step)
        return checkpoint
