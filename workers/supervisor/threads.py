"""Workers and servers as threads, for `workers=0`. A thread can be asked, but not forced."""

import importlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from workers.birth import Birth
from workers.server.loop import Server
from workers.supervisor.loop import Supervisor
from workers.wire.messages import Configure, Spawn
from workers.worker.loop import Worker


class Threads:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._births: dict[int, Birth] = {}
        self._workers: dict[int, Worker] = {}

    def configure(self, config: Configure, workers: int) -> None:
        for module in config.preload:  # The environment is the user's own, and stays as it is.
            importlib.import_module(module)

    def launch(self, birth: Birth, spawn: Spawn) -> int:
        self._births[birth.id] = birth
        name = "coordinator-server" if birth.is_server else "coordinator-worker"
        threading.Thread(target=self._live, args=(birth,), name=name, daemon=True).start()
        return os.getpid()

    def interrupt(self, id: int) -> None:
        if (worker := self._workers.get(id)) is not None:
            worker.gate.knock()

    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None:
        # It ends when it next reads, after it has answered for the closure in hand.
        if (birth := self._births.get(id)) is not None and birth.to_coordinator is not None:
            with suppress(OSError):
                birth.to_coordinator.shutdown(socket.SHUT_RD)

    def is_stopped(self, id: int) -> bool:
        return False

    def peek(self, id: int, answer: Callable[[str], object]) -> None:
        worker = self._workers.get(id)
        frame = sys._current_frames().get(worker.thread) if worker else None
        lines = reversed(traceback.format_stack(frame)) if frame else None
        answer("Stack (most recent call first):\n" + "".join(lines) if lines else "")

    def look(self) -> None:
        pass

    def close(self) -> None:
        for id in list(self._births):
            self.kill(id, "")

    def _live(self, birth: Birth) -> None:
        try:
            if birth.is_server:
                Server(birth).serve()
            else:
                self._workers[birth.id] = worker = Worker(birth)
                worker.serve()
        finally:
            self._workers.pop(birth.id, None)
            self._births.pop(birth.id).close()
            supervisor = self._supervisor
            supervisor.board.post(lambda: supervisor.exited(birth.id, "ended", False, ""))
