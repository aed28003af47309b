"""What a cluster does for a coordinator: it brings supervisors, and nothing more."""

import os
from typing import TYPE_CHECKING

from workers.wire.switchboard import Switchboard

if TYPE_CHECKING:
    from coordinator.runtime.loop import Runtime


def random_id() -> int:
    return int.from_bytes(os.urandom(7))


class Cluster:
    """Its members are for the runtime, and private because users hold some of its subclasses."""

    _starts_at_once = False  # whether a new coordinator waits until its workers exist
    _has_virtual_time = False  # which would race ahead while a thread works

    def _default_workers(self) -> int | None:
        """For `workers=None`. None means as many as the hosts offer."""
        return None

    def _default_seed(self) -> int:
        """For `seed=None`."""
        return random_id()

    def _open(self, workers: int | None) -> None:
        """Called on the user's thread before the loop starts. What it raises reaches the user."""

    async def _serve(self, runtime: "Runtime") -> None:
        """Pass links to `runtime.peers` in jobs for the runtime, until cancelled."""

    def _resize(self, workers: int) -> None:
        """Called from any thread; must not wait."""

    async def _aclose(self) -> None:
        """Called after every link has been closed. Leave nothing behind."""

    def _switchboard(self) -> Switchboard:
        return Switchboard()

    async def _wait_for(self, board: Switchboard, deadline: float) -> None:
        """Wait until the switchboard has a job, or until `deadline`."""
        import anyio

        with anyio.CancelScope(deadline=deadline):
            await anyio.wait_readable(board.fileno())
