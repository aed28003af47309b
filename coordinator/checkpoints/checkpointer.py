"""Saves and restores as their callers see them: taking turns, waiting, and hearing of failures."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from coordinator.checkpoints.folder import Checkpoint, Folder
from coordinator.checkpoints.jobs import RestoreJob, SaveJob, SaveLost
from coordinator.checkpoints.manifest import check_meta
from coordinator.core import Barrier, Moment, Topic
from coordinator.logs import log
from coordinator.scheduling.closures import Closures
from coordinator.scheduling.turns import in_turn
from coordinator.state.calls import result_of
from coordinator.state.names import SHARED, Entry, Names
from workers.common.errors import CheckpointError

SAVE_TRIES = 10  # A save starts over only if it loses all of its replicas.


class Saved(NamedTuple):
    """A checkpoint that this run has saved or restored, as far as the core knew its state."""

    moment: Moment
    meta: dict[str, Any]

    @property
    def step(self) -> int:
        return self.moment.step

    @property
    def edits(self) -> int:
        return self.moment.edits


class Checkpointer:
    """One coordinator's. It owns the saves whose outcome nobody has heard yet."""

    def __init__(self, closures: Closures, names: Names) -> None:
        self.restored_in = 0
        self._closures = closures
        self._waits, self._core = closures.waits, closures.waits.core
        self._names = names
        self._unheard: list[SaveJob] = []  # Only the user's own saves are here.
        self._latest: SaveJob | None = None  # One that is not in `_saved` yet, or has failed.
        self._saved: dict[str, Saved] = {}  # The keys are the folders' locations.
        self._kept: SaveJob | None = None
        # For each folder, the loop that had saved the checkpoint from which a loop has resumed.
        self._resumed_loops: dict[str, int] = {}

    def saved_handles(self) -> set[int]:
        with self._names.live() as entries:
            return {entry.handle or 0 for entry in entries if entry.kind != SHARED}

    def newest(self, folder: Folder) -> Saved | None:
        """What a restore from the folder would bring, once a save that is under way has ended."""
        job = self._latest
        if job and job.moment and job.error is None and job.folder.location == folder.location:
            return Saved(job.moment, job.meta)
        return self._saved.get(folder.location)

    def was_saved_by_later_loop(self, folder: Folder) -> bool:
        """Whether an earlier loop has resumed from a checkpoint of this loop, or of a later one."""
        return self._resumed_loops.get(folder.location, 0) >= self._core.loop

    def have_states_changed(self) -> bool:
        """Look at the script's states, for a save to hold. If this is true, tell the core."""
        with self._names.live() as entries:
            return sum(each.values.look() for each in entries if each.values) > 0

    def count_edits(self) -> int:
        """The core's count, once it includes any change to the script's states."""
        if self.have_states_changed():
            self._waits.call(self._core.note_edit)
        return self._core.edits

    def forgive_edits(self, folder: Folder) -> None:
        """Let a loop go back to the folder's newest checkpoint, whatever was done since that."""
        if (saved := self.newest(folder)) is not None:
            moment = saved.moment._replace(edits=self._core.edits)
            self._saved[folder.location] = saved._replace(moment=moment)
            self._file_latest(skip=folder)

    async def save(
        self,
        folder: Folder,
        meta: Any,
        *,
        label: str | None = None,
        is_automatic: bool = False,
        in_background: bool = False,
    ) -> SaveJob:
        """In the background, this returns once the moment is captured. A thread does the rest."""
        checked = self._meta_of_step(folder) if is_automatic else check_meta(meta)
        make = partial(
            SaveJob, checked, label, is_automatic, in_background, self._waits.runtime, folder
        )
        for _ in range(SAVE_TRIES - 1):
            with suppress(SaveLost):
                return await self._save(folder, make, in_background)
        return await self._save(folder, make, in_background)

    def keep_moment(self, folder: Folder) -> None:
        """Capture the state in which a loop was left. This never waits.

        The loop cannot tell a `break` from an exception in its body, after which the state may be
        unfit to resume from. So the files are written only if the script goes on normally.
        """
        runtime = self._waits.runtime
        with self._names.live() as entries:
            self._kept = SaveJob(
                self._meta_of_step(folder), None, True, False, runtime, folder, entries
            )
            runtime.call_soon(self._kept.capture_early)

    async def write_kept(self, unless_in: Folder | None = None) -> None:
        """A loop that is about to save in the same folder makes this one unnecessary."""
        if unless_in is not None:
            self._drop_kept(unless_in)
        if (job := self._kept) is not None:
            self._kept = None
            await self.result(await in_turn(self._waits, partial(self._begin_save, lambda _: job)))

    async def write_last(self) -> None:
        """The coordinator is about to close. Finish the saves of a loop that has been left."""
        waits, core = self._waits, self._core
        is_quiet = waits.call(core.is_done)  # By now the loop has tried to capture its moment.
        if self._kept is not None and (self._kept.moment or is_quiet) and not core.needs_restore:
            await self._closures.cancel_all()
            waits.call(core.report_error, core.errors_reported)
            await self.write_kept()
        elif self._latest is not None and self._latest.is_automatic:
            await self.wait_for_save()

    async def result(self, job: SaveJob, timeout: float | None = None) -> Checkpoint:
        if not await self._waits.until(lambda: job.is_done, job, timeout=timeout):
            raise TimeoutError(f"the save did not finish within {timeout:g} s; it goes on")
        with suppress(ValueError):
            self._unheard.remove(job)
        if job.error is not None:
            raise job.error
        return job.checkpoint

    async def wait_for_save(self) -> None:
        if (job := self._latest) is not None:
            await self._waits.until(lambda: job.is_done, job)

    async def raise_failures(self, before: SaveJob | None = None) -> None:
        """Raise the failure of an earlier save, if nobody has heard of it."""
        for job in [each for each in self._unheard if each.is_done and each is not before]:
            await self.result(job)

    def drop_failures(self, kind: type[Exception]) -> None:
        self._unheard = [job for job in self._unheard if not isinstance(job.error, kind)]

    async def finish_saves(self) -> None:
        await self.wait_for_save()
        await self.raise_failures()

    async def restore(
        self,
        folder: Folder,
        number: int | None = None,
        only: set[int] | None = None,
        *,
        is_rollback: bool = False,
    ) -> Checkpoint | None:
        """With `is_rollback`, even the shared values that it lacks become what they were."""
        return await in_turn(self._waits, partial(self._restore, folder, number, only, is_rollback))

    def _meta_of_step(self, folder: Folder) -> dict[str, Any]:
        """An automatic save must not hide the meta that the user has saved at the same step."""
        newest = self.newest(folder)
        return newest.meta if newest and newest.step == self._core.global_step else {}

    def _drop_kept(self, folder: Folder) -> None:
        if self._kept is not None and self._kept.folder.location == folder.location:
            self._kept.discard()
            self._kept = None

    def _file_latest(self, skip: Folder | None = None) -> None:
        if (job := self._latest) is not None and job.is_done:
            is_skipped = skip is not None and skip.location == job.folder.location
            if job.moment and job.error is None and not is_skipped:
                self._saved[job.folder.location] = Saved(job.moment, job.meta)
            self._latest = None

    async def _save(
        self, folder: Folder, make: Callable[[list[Entry]], SaveJob], in_background: bool
    ) -> SaveJob:
        job = await in_turn(self._waits, partial(self._begin_save, make))
        self._drop_kept(folder)
        await self._waits.until(lambda: job.is_captured or job.is_done, job)
        if not (job.is_captured and in_background):
            await self.result(job)
        return job

    async def _begin_save(
        self, make: Callable[[list[Entry]], SaveJob], turn: object, barrier: Barrier
    ) -> SaveJob:
        waits, core = self._waits, self._core
        await self.wait_for_save()
        self._file_latest()
        if core.has_open_partial_run:
            raise CheckpointError("a partial run is open, and may be halfway; close it, then save")
        await waits.until_or_error(lambda: barrier.has_passed, barrier)
        self.count_edits()
        with self._names.live() as entries:
            job = make(entries)
            while not waits.call(self._hand_over, job, turn):
                await waits.until(lambda: not core.is_applying, Topic.STEP)
        return job

    def _hand_over(self, job: SaveJob, turn: object) -> bool:
        if has_begun := job.begin(turn):
            self._latest = job
            self._resumed_loops.pop(job.folder.location, None)
            self._unheard += [] if job.is_automatic else [job]
        return has_begun

    async def _restore(
        self,
        folder: Folder,
        number: int | None,
        only: set[int] | None,
        is_rollback: bool,
        *_: object,
    ) -> Checkpoint | None:
        waits, core = self._waits, self._core
        await self.wait_for_save()
        self._file_latest()
        self.restored_in = await self._closures.cancel_all()
        waits.call(core.report_error, core.errors_reported)
        with self._names.live() as live:
            entries = [each for each in live if only is None or each.handle in only]
            checkpoint = await self._replace(entries, folder, number, only is None, is_rollback)
        if checkpoint is None or only is not None:
            return checkpoint
        self._drop_kept(folder)
        folder.note_restore(has_gone_back=number is not None)
        self._saved.pop(folder.location, None)
        if number is None:
            self._saved[folder.location] = Saved(waits.call(core.capture), checkpoint.meta)
        return checkpoint

    async def _replace(
        self,
        entries: list[Entry],
        folder: Folder,
        number: int | None,
        is_whole: bool,
        is_rollback: bool,
    ) -> Checkpoint | None:
        waits = self._waits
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
            committing = waits.call(job.commit, resumed, moment, is_rollback)
        except BaseException:
            job.is_abandoned = True
            job.discard()
            raise
        await waits.replies(committing)
        for pending in committing:
            result_of(pending)
        before = self._saved.get(folder.location) if is_rollback else None
        await self._put_back_shared(entries, job, before)
        if is_rollback:
            is_ahead = moment.loop > self._core.loop and moment.finished >= self._core.loop
            self._resumed_loops[folder.location] = moment.loop if is_ahead else 0
        log.info("checkpoint_restored", path=checkpoint.path, step=checkpoint.step)
        return checkpoint

    async def _put_back_shared(
        self, entries: list[Entry], job: RestoreJob, before: Saved | None
    ) -> None:
        """The checkpoint has those that a body had set. Only this run's own save knows the rest."""
        values = dict(before.moment.shared) if before else {}
        for entry in [each for each in entries if each.kind == SHARED]:
            if entry in job.shared:
                values[entry.handle or 0] = entry.shared = job.shared[entry]
            elif entry.handle in values:
                entry.shared = None
        waits, core = self._waits, self._core
        for handle, version in waits.call(core.put_back_shared, values).items():
            await waits.until(partial(core.is_shared, handle, version), Topic.FLEET)
