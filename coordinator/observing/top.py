"""The coordinator's end of `coordinator top` and `doctor PID`, which look and change nothing.

A viewer sends a line, `status`, `stack WORKER` or `examine SECONDS`, and gets a line of JSON.
Each has its own thread.
"""

import dataclasses
import json
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from coordinator.core.effects import Event
from coordinator.core.statistics import Statistics, snapshot
from coordinator.observing.asking import ask_hosts
from coordinator.observing.diagnostics import examine
from coordinator.observing.door import Door
from workers.modes import drive
from workers.wire.messages import Peek

if TYPE_CHECKING:
    from coordinator.api.session import Session

MAX_VIEWERS = 16
MAX_REQUEST_BYTES = 64
RECENT_DEATHS = 5
STACK_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Death:
    at: float
    who: str
    cause: str


@dataclasses.dataclass(frozen=True)
class Status:
    at: float  # in seconds since the coordinator opened
    statistics: Statistics
    running: list[tuple[int, int] | None]  # each worker's closure: its number and attempt
    deaths: list[Death]


class Top:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._deaths: deque[Death] = deque(maxlen=RECENT_DEATHS)
        self._viewers: set[socket.socket] = set()
        self._closing = threading.Event()
        self._door = Door(self._serve)

    def attach(self, session: "Session") -> None:
        self._runtime = runtime = session.runtime
        if not runtime.cluster._has_virtual_time:
            runtime.observers.append(self._observe)
            runtime.board.watch(self._door.listener, self._door.accept)

    def close(self) -> None:
        self._closing.set()
        self._door.close()
        for viewer in list(self._viewers):
            with suppress(OSError):
                viewer.shutdown(socket.SHUT_RDWR)

    def _observe(self, event: Event) -> None:
        if event.name in ("worker_lost", "server_lost"):
            kind, fields = event.name.removesuffix("_lost"), event.fields
            who = f"{kind} {fields[kind]} (pid {fields['pid']})"
            self._deaths.append(Death(time.monotonic() - self._began, who, fields["cause"]))

    def _serve(self, viewer: socket.socket) -> None:
        self._viewers.add(viewer)
        try:
            with suppress(OSError), viewer, viewer.makefile("rb") as requests:
                has_room = len(self._viewers) <= MAX_VIEWERS
                while has_room and not self._closing.is_set():
                    answer = self._answer(requests.readline(MAX_REQUEST_BYTES))
                    if answer is None:
                        break
                    # msgspec's own encoder would refuse a name with a lone surrogate.
                    line = json.dumps(msgspec.to_builtins(answer)) + "\n"
                    viewer.sendall(line.encode(), socket.MSG_NOSIGNAL)
        finally:
            self._viewers.remove(viewer)

    def _answer(self, request: bytes) -> object:
        match request.split():
            case [b"status"]:
                return self._status()
            case [b"stack", index] if index.isdigit():
                return self._stack(int(index))
            case [b"examine", seconds] if seconds.isdigit():
                return drive(examine(self._runtime, self._until, {}, int(seconds)))
        return None

    def _status(self) -> Status:
        machine = self._runtime.machine
        with self._runtime.lock:
            now = snapshot(machine)
            busy = [worker for worker in machine.fleet.workers.values() if worker.closures]
            held = {w.slot.index: (w.closures[0].number, w.closures[0].attempt) for w in busy}
        running = [held.get(worker.index) for worker in now.workers]
        return Status(time.monotonic() - self._began, now, running, list(self._deaths))

    def _stack(self, index: int) -> str:
        """Empty if there is no such worker, or no answer."""
        with self._runtime.lock:
            workers = self._runtime.machine.fleet.workers.values()
            questions = {
                w.host.id: partial(Peek, id=w.id) for w in workers if w.slot.index == index
            }
        replies = drive(ask_hosts(self._runtime, self._until, questions, STACK_SECONDS))
        texts = [reply.value for reply in replies.values() if isinstance(reply.value, bytes)]
        return b"".join(texts).decode()

    async def _until(self, is_over: Callable[[], bool], seconds: float) -> None:
        # The session's own way to wait may belong to an event loop, which this thread is not.
        deadline = time.monotonic() + seconds
        while not (is_over() or self._closing.wait(0.02)) and time.monotonic() < deadline:
            pass
