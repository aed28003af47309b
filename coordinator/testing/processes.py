"""Hosts and processes, and what can go wrong with them. A process's threads are greenlets."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from greenlet import GreenletExit, getcurrent, greenlet

from coordinator.api import checks
from workers.worker.context import here

if TYPE_CHECKING:
    from coordinator.testing.sockets import Socket
    from coordinator.testing.world import World
    from workers.worker.loop import Worker

MAX_LAST_WAITS = 16  # by a dead thread that is being unwound; after that it is left as it is

current_process: "ContextVar[Process | None]" = ContextVar("current_process", default=None)


class Target:
    """A fault lasts for `seconds` of virtual time, by default until `heal`."""

    def __init__(self, world: "World", name: str) -> None:
        self.name = name
        self._world = world
        self._frozen_until = self._cut_off_until = self._delayed_until = -math.inf
        self._resetting_until = self._failing_starts_until = -math.inf
        self._delay = 0.0

    def kill(self) -> None:
        """As SIGKILL does. What it has already sent still arrives."""
        raise NotImplementedError

    def freeze(self, seconds: float = math.inf) -> None:
        """As SIGSTOP does."""
        self._frozen_until = self._begin("frozen", seconds)

    def cut_off(self, seconds: float = math.inf) -> None:
        """Hold back what it sends and what is sent to it. Both arrive afterwards, as with TCP."""
        self._cut_off_until = self._begin("cut off", seconds)

    def delay(self, by: float, seconds: float = math.inf) -> None:
        """Make each message to or from it take `by` seconds longer."""
        self._delay = checks.seconds("by", by)
        self._delayed_until = self._begin(f"delayed by {by:g} s", seconds)

    def reset(self, seconds: float = 0.0) -> None:
        """Break its connections, and refuse new ones for `seconds`. What is on its way is lost."""
        self._resetting_until = self._begin("reset", seconds)
        self._world.reset(self)

    def heal(self) -> None:
        """End every fault but a kill."""
        ends = self._frozen_until, self._cut_off_until, self._delayed_until
        if max(*ends, self._resetting_until, self._failing_starts_until) > self._world.now():
            self._resetting_until = self._failing_starts_until = -math.inf
            self._frozen_until = self._cut_off_until = self._delayed_until = -math.inf
            self._world.record(f"{self.name} is healed")
            self._world.after(0, self._world.resume)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def _begin(self, what: str, seconds: float) -> float:
        until = self._world.now() + checks.seconds("seconds", seconds)
        how_long = f" for {seconds:g} s" if seconds < math.inf else ""
        self._world.record(f"{self.name} is {what}{how_long}")
        self._world.at(until, self._world.resume)
        return until


class Host(Target):
    """A supervisor and its children. Its faults leave the links among those as they are."""

    def __init__(self, world: "World", name: str) -> None:
        super().__init__(world, name)
        self._on_evict: Callable[[], object] = lambda: None

    def kill(self) -> None:
        """Kill all its processes at once. A new supervisor soon starts."""
        self._world.record(f"{self.name} is killed")
        for process in [each for each in self._world.processes if each.host is self]:
            process._end("was killed with its host")

    def fail_starts(self, seconds: float = math.inf) -> None:
        """Let no worker start there, as on a machine that has run out of processes."""
        self._failing_starts_until = self._begin("unable to start workers", seconds)

    def evict(self) -> None:
        """As SIGTERM to its supervisor does: closures have `grace`, and servers `server_grace`."""
        self._world.record(f"{self.name} is evicted")
        self._on_evict()


class Process(Target):
    """A worker or a server. Cutting one off spares the link to its supervisor."""

    def __init__(self, world: "World", host: Host, name: str) -> None:
        super().__init__(world, name)
        self.host = host
        self.is_alive = True
        self._worker: Worker | None = None
        self._sockets: dict[Socket, None] = {}
        self._threads: list[Thread] = []
        self._on_end: list[Callable[[str, bool], object]] = []  # given the cause, and if evicted
        self._is_signalled = self._is_stirred = False
        world.processes[self] = None

    def kill(self) -> None:
        if self.is_alive:
            self._world.record(f"{self.name} is killed")
            self._end("was killed by SIGKILL")

    def _start(self, work: Callable[[], object]) -> None:
        self._threads.append(Thread(self, work))
        self._stir()

    def _stir(self) -> None:
        """Something has changed that a thread may be waiting for."""
        if not self._is_stirred:
            self._is_stirred = True
            self._world.after(0, self._run)

    def _run(self) -> None:
        self._is_stirred, now = False, self._world.now()
        for thread in tuple(self._threads):
            if not self.is_alive or now < self._frozen_until or now < self.host._frozen_until:
                return
            if now >= thread.wake_at or thread.is_signalled or thread.is_ready():
                thread.resume(thread.switch)

    def _end(self, cause: str, evicted: bool = False) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        del self._world.processes[self]
        self._world.dead.append(self)
        for socket in tuple(self._sockets):
            socket.close()
        for on_end in tuple(self._on_end):
            on_end(cause, evicted)

    def _unwind(self) -> None:
        """Free a dead process's stacks. It is put off, as it runs their `finally` blocks."""
        for thread in tuple(self._threads):
            with suppress(Exception):  # one that swallows the exit stumbles on its closed sockets
                thread.resume(thread.throw)
        self._threads, self._on_end, self._worker = [], [], None


class Thread(greenlet):
    """Runs until it waits, and takes no virtual time to do so."""

    def __init__(self, process: Process, work: Callable[[], object]) -> None:
        super().__init__(self._live)
        self.is_ready: Callable[[], object] = lambda: True
        self.wake_at = math.inf
        self._process = process
        self._work = work
        self._is_main = not process._threads
        self._last_waits = 0

    @property
    def is_signalled(self) -> bool:
        return self._is_main and self._process._is_signalled

    def resume(self, switch: Callable[[], object]) -> None:
        self.parent = getcurrent()
        here.worker, sleep, time.sleep = self._process._worker, time.sleep, _sleep  # type: ignore[assignment]
        try:
            switch()
        finally:
            here.worker, time.sleep = None, sleep
            if self.dead:
                self._process._threads.remove(self)

    def wait(self, is_ready: Callable[[], object], seconds: float | None) -> bool:
        """As a system call does: a signal's handler runs, and unless it raises the wait goes on."""
        process, world = self._process, self._process._world
        if is_ready():
            return True
        deadline = math.inf if seconds is None else world.now() + seconds
        if seconds is not None:
            world.at(deadline, process._run)
        while True:
            self.is_ready, self.wake_at = is_ready, deadline
            self._suspend()
            if self.is_signalled:
                process._is_signalled = False
                if process._worker is not None:
                    process._worker.gate.on_signal(0, None)
            if is_ready():
                return True
            if world.now() >= deadline:
                return False

    def _suspend(self) -> None:
        if not self._process.is_alive and self._process._world.is_unwinding:
            self._last_waits += 1
            if self._last_waits <= MAX_LAST_WAITS:
                raise GreenletExit
        assert self.parent is not None
        self.parent.switch()

    def _live(self) -> None:
        current_process.set(self._process)
        self._work()


def wait(is_ready: Callable[[], object], seconds: float | None = None) -> bool:
    thread = getcurrent()
    if not isinstance(thread, Thread):
        raise RuntimeError(
            "in a simulated cluster, this call cannot block in an `async def` closure or on a "
            "thread that a closure has started; await it, or make it in a plain `def` closure"
        )
    return thread.wait(is_ready, seconds)


def _sleep(seconds: float, real: Callable[[float], None] = time.sleep) -> None:
    if isinstance(getcurrent(), Thread) and seconds >= 0:
        wait(lambda: False, seconds)
    else:
        real(seconds)
