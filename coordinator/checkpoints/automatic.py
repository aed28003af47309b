"""The saves and restores that a loop of steps makes for itself.

Going back to a checkpoint is harmless only if the loop will then do again all that is undone: its
steps and its bodies. It will not repeat what the script did before the loop. So `_floor` notes the
core's count of edits when the loop begins, and the loop never goes back to a checkpoint below it.
"""

from coordinator.checkpoints.checkpointer import Checkpointer
from coordinator.checkpoints.folder import Folder, Overtaken
from coordinator.checkpoints.jobs import SaveJob
from coordinator.logs import log
from coordinator.scheduling.closures import Closures
from workers.common.errors import CheckpointError, CoordinatorError, ServerLost

MAX_SERVER_LOSSES = 3  # This many with no newer checkpoint between them end the loop.

_BELOW_FLOOR = (
    "The loop has not gone back, since no checkpoint in {} has all that the script did before the "
    "loop. Restore one, do that again, and start another loop."
)
_NOT_SAVED = (
    "The loop has not gone back, since its first save in {} was not complete. Run the script again."
)


class AutomaticSaves:
    def __init__(
        self, closures: Closures, checkpointer: Checkpointer, folder: Folder, seconds: float
    ) -> None:
        self.has_resumed = False
        self._closures = closures
        self._waits, self._core = closures.waits, closures.waits.core
        self._checkpointer = checkpointer
        self._folder = folder
        self._seconds = seconds
        self._saved_at = 0.0
        self._job: SaveJob | None = None
        self._floor: int | None = (
            None  # With None, the loop is resuming and any checkpoint will do.
        )
        self._losses = 0
        self._recovered_to = -1

    @property
    def restored_in(self) -> int:
        """The generation that the latest restore has started."""
        return self._checkpointer.restored_in

    async def begin(self) -> None:
        """Resume from another run's checkpoint, unless this run is ahead of it. Otherwise save."""
        core = self._core
        try:
            self._checkpointer.count_edits()
            await self._closures.join()
        finally:
            self._floor = core.edits
        await self._checkpointer.wait_for_save()
        if await self._should_resume():
            self._floor = None
            if await self._restore():
                self.has_resumed, path = True, self._folder.location
                self._waits.call(
                    core.effects.log, "steps_resumed", step=core.global_step, path=path
                )
                return
            self._floor = core.edits
        if core.has_partial_step and self._checkpointer.newest(self._folder):
            self._check_floor(CheckpointError("a step was applied in part"))
            if await self._restore():
                return
        await self._save()

    async def after_body(self) -> None:
        core, newest = self._core, self._checkpointer.newest(self._folder)
        if self._job is not None and isinstance(self._job.error, Overtaken):
            self._floor = self._job = None
            await self._restore()
        elif newest and newest.step == core.global_step and not self._is_saved():
            self._floor = core.edits  # The body wrote after its own save, and would not run again.
            await self._save()
        elif self._waits.runtime.read(core.is_state_threatened) and not self._is_saved():
            await self._save()
            await self._checkpointer.wait_for_save()  # The host may go at any moment.
        elif self._waits.mode.now() - self._saved_at >= self._seconds and not self._is_saved():
            await self._save()

    async def finish(self) -> None:
        await self._checkpointer.wait_for_save()
        if not self._is_saved():
            await self._save(is_last=True)
        await self._checkpointer.finish_saves()

    def leave(self) -> None:
        """The loop has been closed, perhaps early. This may run in a finalizer."""
        if self._core.needs_restore:
            if self._is_above_floor():  # The next loop may do the lost steps again.
                self._checkpointer.forgive_edits(self._folder)
            return
        runtime, newest = self._waits.runtime, self._checkpointer.newest(self._folder)
        try:
            has_changed = self._checkpointer.have_states_changed()
        except CheckpointError as error:
            runtime.call_soon(self._core.warn, f"the loop was left without a save: {error}")
            return
        if has_changed:
            runtime.call_soon(self._core.note_edit)
        if has_changed or newest is None or newest.edits != self._core.edits:
            self._checkpointer.keep_moment(self._folder)

    async def recover(self, error: ServerLost) -> None:
        """Go back to the newest checkpoint, or raise `error` if that is getting nowhere."""
        while not self._core.lacks_hosts_for_servers:
            await self._checkpointer.wait_for_save()
            self._check_floor(error)
            newest = self._checkpointer.newest(self._folder)
            if newest is not None and newest.step > self._recovered_to:
                self._losses, self._recovered_to = 0, newest.step
            self._losses += 1
            try:
                if not (has_restored := await self._restore()):
                    break
            except ServerLost as again:
                has_restored, error = False, again
            if self._losses >= MAX_SERVER_LOSSES:
                error.add_note(f"A server was lost {self._losses} times with no newer checkpoint.")
                break
            if has_restored:
                log.warning("steps_rolled_back", step=self._core.global_step, cause=str(error))
                return
        raise error

    async def _should_resume(self) -> bool:
        if not (self._core.has_stepped or self._folder.is_known):
            return True
        if self._checkpointer.was_saved_by_later_loop(self._folder):
            return True  # The script has run its code between the loops again since then.
        if (found := await self._waits.offload(self._folder.newest_unknown)) is None:
            return False
        if found.step < (step := self._core.global_step):
            self._waits.call(
                self._core.warn,
                f"this run is at step {step}, so it does not resume from {found.path}, which "
                f"another run saved at step {found.step}. Its saves will replace that one. To go "
                "on from it, call `restore()` before the loop.",
            )
        return found.step >= step

    def _is_saved(self) -> bool:
        newest = self._checkpointer.newest(self._folder)
        return newest is not None and newest.edits == self._checkpointer.count_edits()

    def _is_above_floor(self) -> bool:
        newest = self._checkpointer.newest(self._folder)
        return self._floor is None or (newest is not None and newest.edits >= self._floor)

    def _check_floor(self, error: CoordinatorError) -> None:
        if not self._is_above_floor():
            self._checkpointer.forgive_edits(self._folder)  # The user has now been told.
            note = _NOT_SAVED if self._checkpointer.newest(self._folder) is None else _BELOW_FLOOR
            error.add_note(note.format(self._folder.location))
            raise error

    async def _restore(self) -> bool:
        self._checkpointer.drop_failures(ServerLost)  # The restore makes up for such a save.
        if await self._checkpointer.restore(self._folder, is_rollback=True) is None:
            return False
        self._saved_at, self._floor = self._waits.mode.now(), self._core.edits
        self._waits.call(self._core.note_fallback, self._core.loop)
        return True

    async def _save(self, *, is_last: bool = False) -> SaveJob:
        if self._core.has_partial_step:
            raise CheckpointError(
                f"a step was applied in part, and {self._folder.location} has no checkpoint to go "
                "back to. Restore from elsewhere, or call `save` to accept the state as it is."
            )
        self._job = await self._checkpointer.save(
            self._folder, None, is_automatic=True, in_background=not is_last
        )
        self._saved_at = self._waits.mode.now()
        return self._job
