"""When a cancel may break into a closure.

The supervisor writes the closure's ticket on the slate and signals, again and again until the
closure has ended. So the gate may ignore any one signal, and does whenever raising would be
unsafe. It raises at most once, which leaves the closure's `finally` in peace, and only for
that ticket, which leaves the next closure in peace.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from workers.errors import Interrupted
from workers.slate import INTERRUPT, Slate

_EVENT_LOOPS = ("trio.", "asyncio.", "anyio.", "selectors")


class Gate:
    def __init__(self, slate: Slate, announce: Callable[[], object]) -> None:
        self.ticket = 0  # set only while the user's code runs
        self.holds = 0
        # While an `async def` runs: its coroutine, and how to cancel it from outside its loop.
        self.coroutine: Any = None
        self.cancel_soon: Callable[[], object] | None = None
        self._words = slate.words
        self._announce = announce
        self._spent = 0
        self._thread = threading.get_ident()

    @property
    def is_cancelled(self) -> bool:
        return 0 != self.ticket == self._words[INTERRUPT]

    def knock(self) -> None:
        """Tell whoever listens of a cancel, without raising. Safe from any thread."""
        if self.is_cancelled:
            self._announce()
            if (cancel_soon := self.cancel_soon) is not None:
                cancel_soon()

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.is_cancelled or _is_importing(frame):
            return
        self.holds += 1  # the next signal may land in a callback
        try:
            self.knock()
        finally:
            self.holds -= 1
        # A coroutine that is waiting is cancelled by its loop; one that computes cannot be.
        if self.coroutine is None or (self.coroutine.cr_running and not _in_event_loop(frame)):
            self.check()

    def spend(self) -> bool:
        """Whether to interrupt now. True at most once for a closure."""
        if self.holds or self._spent == self.ticket or not self.is_cancelled:
            return False
        self._spent = self.ticket
        return True

    def check(self) -> None:
        if threading.get_ident() == self._thread and self.spend():
            raise Interrupted

    def on_unraisable(self, error: BaseException | None) -> bool:
        """Try again if a `__del__` swallowed the interrupt."""
        if isinstance(error, Interrupted):
            self._spent = 0
        return isinstance(error, Interrupted)

    @contextmanager
    def hold(self) -> Iterator[None]:
        # Only the closure's own thread can be interrupted, so only it needs to hold.
        step = threading.get_ident() == self._thread
        self.holds += step
        try:
            yield
        finally:
            self.holds -= step
        self.check()

    def wants_out(self) -> bool:
        """For a wait inside one `hold`: whether leaving the hold would raise."""
        unshielded = self.holds <= (threading.get_ident() == self._thread)
        return unshielded and self.is_cancelled and self._spent != self.ticket


def _is_importing(frame: FrameType | None) -> bool:
    # A half-imported module would break every later closure in this worker.
    while frame is not None and frame.f_globals.get("__name__") != "workers.worker.loop":
        if frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
            return True
        frame = frame.f_back
    return False


def _in_event_loop(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_EVENT_LOOPS)
