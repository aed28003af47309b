"""The saves and restores that a loop of steps makes for itself."""

from contextlib import suppress

from coordinator.checkpoints.checkpointer import Checkpointer
from coordinator.checkpoints.folder import Folder
from coordinator.logs import log
from coordinator.scheduling.closures import Closures
from workers.common.errors import CheckpointError, ServerLost

MAX_SERVER_LOSSES = 3  # This many with no newer checkpoint between them end the loop.


class AutomaticSaves:
    def __init__(
        self, closures: Closures, checkpointer: Checkpointer, folder: Folder, seconds: float
    ) -> None:
        self._closures = closures
        self._waits, self._core = closures.waits, closures.waits.core
        self._checkpointer = checkpointer
        self._folder = folder
        self._seconds = seconds
        self._saved_at = 0.0
        self._saved_step: int | None = None  # The step of our last save or restore.
        self._losses = 0
        self._recovered_to = -1

    async def begin(self) -> None:
        """Resume from the newest checkpoint, unless this run is ahead of it. Otherwise save."""
        await self._closures.join()
        has_restored = self._folder.location in self._checkpointer.restored_from
        is_new = not (self._core.has_stepped or has_restored)
        if not ((is_new or self._core.needs_restore) and await self._restore()):
            await self._save()

    async def after_body(self) -> None:
        if self._waits.mode.now() - self._saved_at >= self._seconds:
            await self._save_if_newer()

    async def finish(self) -> None:
        await self._save_if_newer()
        await self._checkpointer.finish_saves()

    async def recover(self, error: ServerLost) -> None:
        """Go back to the newest checkpoint, or raise `error` if that is getting nowhere."""
        while True:
            self._losses += 1
            try:
                has_restored = await self._restore()
            except ServerLost:
                has_restored = None
            if has_restored and self._core.global_step > self._recovered_to:
                self._losses, self._recovered_to = 1, self._core.global_step
            if has_restored is False:
                raise error
            if self._losses >= MAX_SERVER_LOSSES:
                error.add_note(f"A server was lost {self._losses} times with no newer checkpoint.")
                raise error
            if has_restored:
                log.warning("steps_rolled_back", step=self._core.global_step, cause=str(error))
                return

    async def _restore(self) -> bool:
        with suppress(ServerLost):  # A save that failed in this way is made up for by the restore.
            await self._checkpointer.finish_saves()
        if await self._checkpointer.restore(self._folder) is None:
            return False
        self._saved_at, self._saved_step = self._waits.mode.now(), self._core.global_step
        return True

    async def _save_if_newer(self) -> None:
        if self._saved_step != self._core.global_step:
            await self._save()

    async def _save(self) -> None:
        if self._core.has_partial_step:
            raise CheckpointError(
                f"a step was applied in part, and {self._folder.location} has no checkpoint to go "
                "back to. Restore from elsewhere, or call `save` to accept the state as it is."
            )
        await self._checkpointer.start_save(self._folder, None)
        self._saved_at, self._saved_step = self._waits.mode.now(), self._core.global_step
