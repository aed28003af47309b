"""A supervisor's life. It runs no closure, so it can always answer for those that do."""

import importlib
import math
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from workers.birth import Birth
from workers.slate import CLAIM, INTERRUPT, STORES, WATCHED, Slate, ticket
from workers.supervisor.examiners import Examiners
from workers.system import REAL, System
from workers.wire import failures, memory
from workers.wire.link import Link
from workers.wire.messages import (
    EVERY_POSITION,
    Configure,
    Examine,
    Exited,
    Forget,
    Heartbeat,
    Kill,
    Leaving,
    Load,
    Message,
    Offer,
    Parcel,
    Peek,
    Recall,
    Reply,
    Sealed,
    Spawn,
    Spawned,
    Store,
    Stored,
)
from workers.wire.network import Network, OneMachine
from workers.wire.segments import Descriptor
from workers.wire.switchboard import Line

# A batch is slow, and is sealed, if one closure lasts from a look to the next, or the whole of
# it lasts for so many looks.
LOOK_SECONDS, LOOKS_AT_A_BATCH = 0.02, 5
QUIET_LOOK_SECONDS, QUIET_AFTER_SECONDS = 0.05, 1.0


class Launcher(Protocol):
    """Starts children, and calls `Supervisor.exited` when each is gone."""

    def configure(self, env: dict[str, str], workers: int) -> None: ...
    def launch(self, birth: Birth, spawn: Spawn) -> int: ...
    def interrupt(self, id: int) -> None: ...
    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None: ...
    def peek(self, id: int, answer: Callable[[str], object]) -> None: ...
    def look(self, now: float) -> None: ...
    def close(self) -> None: ...


@dataclass
class _Child:
    slate: Slate
    line: Line
    last_claim: int = 0
    last_watched: int = 0
    looks: int = 0  # at that batch, after the first
    reported: int = 0  # the last batch whose running closure the coordinator has heard of


class Supervisor:
    """`scratch` is an empty directory, which the supervisor removes when it ends."""

    config: Configure

    def __init__(
        self,
        link: Link,
        scratch: str,
        launcher: "Callable[[Supervisor], Launcher]",
        *,
        network: Network | None = None,
        workers: int | None = None,
        takes_servers: bool = True,
        system: System = REAL,
    ) -> None:
        self._system = system
        self.board = system.switchboard()
        self.line = self.board.attach(link, self._obey, lambda: None)
        self.examiners = Examiners(self.board, self.line)
        self._scratch = scratch
        self._network = network or OneMachine(self._scratch)
        self._offer = Offer(system.hostname(), workers, takes_servers)
        self._children: dict[int, _Child] = {}
        self._shared: dict[int, Store] = {}
        self._next_heartbeat = self._leave_at = math.inf
        self._quiet_at = 0.0
        self._handing_over: socket.socket | None = None
        self._launcher = launcher(self)

    def serve(self) -> None:
        """Until the coordinator has gone, or this host has left."""
        next_look = 0.0
        try:
            while self.line.is_open and (self._children or self._leave_at == math.inf):
                self.board.serve(max(next_look - self._system.now(), 0))
                if (now := self._system.now()) >= next_look:
                    self._look(now)
                    next_look = now + (LOOK_SECONDS if now < self._quiet_at else QUIET_LOOK_SECONDS)
        finally:
            self.examiners.close()
            self._launcher.close()
            self.board.close()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def leave(self) -> None:
        """Take no more work, and give what is running `grace` to finish."""
        if self._leave_at == math.inf:
            self._leave_at = self._system.now() + (self.config.grace if self._children else 0)
            self.line.send(Leaving())

    def exited(self, id: int, cause: str, evicted: bool, last_words: str) -> None:
        child = self._children.pop(id)
        child.line.close()
        shutil.rmtree(f"{self._scratch}/{id}", ignore_errors=True)
        self.line.send(Exited(id, child.slate.read(), cause, evicted, last_words))

    def abandon(self) -> None:
        """In a forked child: let go of all that is the supervisor's."""
        self.line.link.close()
        self.board.close()
        self._shared.clear()
        if self._handing_over is not None:
            self._handing_over.close()
        for child in self._children.values():
            child.slate.close()

    def _obey(self, message: Message) -> None:
        match message:
            case Recall(worker, batch, position) if worker in self._children:
                self._recall(worker, batch, position)
            case Kill(id, cause) if id in self._children:
                self._launcher.kill(id, cause)
            case Spawn():
                self._spawn(message)
            case Store():
                self._store(message)
            case Forget(handle):
                self._shared.pop(handle, None)
            case Examine():
                self.examiners.start(message, self.config.preload)
            case Peek(number, id) if id in self._children:
                self._launcher.peek(id, lambda text: self.line.send(Reply(number, text.encode())))
            case Peek(number):
                self.line.send(Reply(number))
            case Configure():
                self._configure(message)

    def _configure(self, config: Configure) -> None:
        self.config = config
        self._launcher.configure(config.env, self._offer.workers or config.workers)
        try:
            for module in config.preload:
                importlib.import_module(module)
        except Exception as error:
            self._offer.failure = failures.capture(error, "Raised while importing `preload`.")
        self.line.send(self._offer)
        self._next_heartbeat = 0.0

    def _spawn(self, spawn: Spawn) -> None:
        theirs, ours = self._system.socketpair()
        inherits = isinstance(self._network, OneMachine)
        near, far = socket.socketpair() if inherits else (None, None)
        slate, scratch = Slate(), f"{self._scratch}/{spawn.id}"
        birth = Birth(
            spawn.id,
            spawn.is_server,
            self._offer.host,
            slate,
            scratch,
            self._network,
            theirs,
            near,
            self._system,
        )
        line: Line = self.board.attach(Link(ours), lambda ask: self._lend(line, ask), lambda: None)
        # Not on the switchboard, so a forked child has to be told to close it.
        self._handing_over = far
        spawn.workers = self._offer.workers or spawn.workers
        pid = self._launcher.launch(birth, spawn)
        self._children[spawn.id] = _Child(slate, line)
        self.line.send(Spawned(spawn.id, pid, Descriptor(far.detach()) if far else None))
        self._quiet_at = self._system.now() + QUIET_AFTER_SECONDS

    def _recall(self, id: int, batch: int, position: int) -> None:
        slate = self._children[id].slate
        claim = slate.seal(batch)
        self.line.send(Sealed(id, claim))
        if claim.batch == batch and position in (EVERY_POSITION, claim.started - 1):
            slate.words[INTERRUPT] = ticket(batch, claim.started - 1)
            self._launcher.interrupt(id)

    def _look(self, now: float) -> None:
        for id, child in self._children.items():
            claimed, watched = child.slate.words[CLAIM], child.slate.words[WATCHED]
            if claimed != child.last_claim or watched:
                self._quiet_at = now + QUIET_AFTER_SECONDS
            child.looks = child.looks + 1 if watched == child.last_watched else 0
            is_slow = child.looks >= (1 if claimed == child.last_claim else LOOKS_AT_A_BATCH)
            if is_slow and watched > child.reported:
                claim = child.slate.seal(watched)
                self.line.send(Sealed(id, claim))
                if not claim.loading:  # or its time-out has yet to start
                    child.reported = watched
            if child.slate.is_interrupted():
                self._launcher.interrupt(id)
            child.last_claim, child.last_watched = claimed, watched
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + min(1.0, self.config.heartbeat_timeout / 5)
            self.line.send(Heartbeat())
        if now >= self._leave_at:
            for id in list(self._children):
                self._launcher.kill(id, "was evicted with its host", evicted=True)
        self.examiners.look(now)
        self._launcher.look(now)

    def _store(self, store: Store) -> None:
        if isinstance(value := store.value, Parcel) and value.block.segment is None:
            value.block = memory.copied_block(value.block.chunks(), shared=True, pooled=False)
        self._shared[store.handle] = store
        for child in self._children.values():
            child.slate.words[STORES] += 1
        self.line.send(Stored(store.handle, store.version))

    def _lend(self, line: Line, load: Message) -> None:
        assert isinstance(load, Load)
        store = self._shared.get(load.handle)
        is_news = store is not None and store.version != load.version
        line.send(store if store and is_news else Store(load.handle, load.version, None))
