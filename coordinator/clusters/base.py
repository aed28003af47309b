"""What a cluster does for a coordinator: it brings supervisors, and nothing more."""

import os
from typing import TYPE_CHECKING

from workers.wire.switchboard import Switchboard

if TYPE_CHECKING:
    from coordinator.runtime.loop import Runtime


class Cluster:
    starts_at_once = False  # whether a new coordinator waits until its workers exist
    has_virtual_time = False  # which would race ahead while a thread works

    def default_workers(self) -> int | None:
        """For `workers=None`. None means as many as the hosts offer."""
        return None

    def default_seed(self) -> int:
        """For `seed=None`."""
        return int.from_bytes(os.urandom(7))

    def open(self, workers: int | None) -> None:
        """Called on the user's thread before the loop starts. What it raises reaches the user."""

    async def serve(self, runtime: "Runtime") -> None:
        """Pass links to `runtime.peers` in jobs for the runtime, until cancelled."""

    def resize(self, workers: int) -> None:
        """Called from any thread; must not wait."""

    async def aclose(self) -> None:
        """Called after every link has been closed. Leave nothing behind."""

    def switchboard(self) -> Switchboard:
        return Switchboard()

    async def wait_for(self, board: Switchboard, deadline: float) -> None:
        """Wait until the switchboard has a job, or until `deadline`."""
        import anyio

        with anyio.move_on_at(deadline):
            await anyio.wait_readable(board.fileno())
