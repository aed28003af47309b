"""The coordinator's own cancellation manager. Cancelling it by hand is `cancel_all`."""

import threading
from typing import TYPE_CHECKING

from workers.cancellation import CancellationManager
from workers.modes import drive

if TYPE_CHECKING:
    from coordinator.api.session import Session


class GenerationManager(CancellationManager):
    def __init__(self, session: "Session") -> None:
        super().__init__()
        self._session = session

    def start_cancel(self, reason: str | None = None) -> None:
        session, runtime = self._session, self._session.runtime
        if self._canceller is not None:
            return
        super().start_cancel(reason)
        # If the core began this, the job does nothing, but lets it see that the callbacks are done.
        runtime.tell(self._cancel_all)
        if runtime.has_own_thread and threading.get_ident() != runtime.thread:
            queue = session.queue
            drive(session.until(lambda: queue.cancellation_manager is not self or queue.is_closed))

    def _cancel_all(self) -> None:
        if self._session.queue.cancellation_manager is self:
            self._session.queue.cancel_all()
