"""Asking a process for its Python stack. It answers from C, so it need not have the GIL."""

import faulthandler
import os
import signal
import time
from collections.abc import Callable

from workers.supervisor.pipes import Pipe
from workers.wire.switchboard import Switchboard

DUMP = getattr(signal, "SIGRTMIN", signal.SIGIO - 4) + 4
PATIENCE_SECONDS = 2.0
QUIET_SECONDS = 0.1  # a dump has no end mark, and takes well under a millisecond to write


class StackPipe(Pipe):
    def __init__(self, board: Switchboard) -> None:
        super().__init__(board, self._collect)
        self._askers: list[Callable[[str], object]] = []
        self._lines = b""
        self._answer_at = 0.0

    def register(self) -> None:
        """In the child. Other threads are left out: walking a running one's frames can crash."""
        faulthandler.register(DUMP, self.childs_fd, all_threads=False)

    def ask(self, pid: int, answer: Callable[[str], object]) -> None:
        """`answer` gets no text if the process is frozen, or ends first."""
        if not self._askers:
            self._answer_at = time.monotonic() + PATIENCE_SECONDS
            os.kill(pid, DUMP)
        self._askers.append(answer)

    def look(self, now: float) -> None:
        if self._askers and now >= self._answer_at and not self._read():
            self._answer()

    def close(self) -> None:
        super().close()
        self._answer()

    def _collect(self, lines: bytes) -> None:
        if self._askers:
            self._lines += lines
            self._answer_at = time.monotonic() + QUIET_SECONDS

    def _answer(self) -> None:
        text, self._lines = self._lines.decode(errors="replace"), b""
        while self._askers:
            self._askers.pop()(text)
