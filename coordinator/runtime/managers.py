"""The cancellation manager of one generation. Cancelling it by hand is a cancel-all."""

from collections.abc import Callable

from workers.common.cancellation import CancellationManager


class GenerationManager(CancellationManager):
    """`on_cancelled` is called with the manager, by the thread that ran its callbacks."""

    def __init__(self, on_cancelled: Callable[[CancellationManager], object]) -> None:
        super().__init__()
        self._on_cancelled = on_cancelled

    def start_cancel(self, reason: str | None = None) -> None:
        if not (self.is_cancelling or self.is_cancelled):
            super().start_cancel(reason)
            self._on_cancelled(self)
