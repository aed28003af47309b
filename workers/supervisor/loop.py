"""The supervisor's main loop. It runs no closures, so it can always report on the workers."""

import math
import os
import shutil
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from workers.common.machine import gpus, limits
from workers.common.machine.clock import AwakeClock
from workers.common.machine.cores import usable_cores
from workers.process.arguments import SpawnArguments
from workers.process.progress import ProgressBuffer, call_id
from workers.process.system import REAL, System
from workers.process.uplink import Uplink
from workers.supervisor.probes import ProbeProcesses
from workers.supervisor.watch import BatchWatch
from workers.wire.memory import blocks
from workers.wire.memory.segments import Descriptor
from workers.wire.protocol.base import Forget, Message, Parcel, Reply, Stop
from workers.wire.protocol.supervisor import (
    EVERY_INDEX,
    BatchClosed,
    BeatFaster,
    Claim,
    Configure,
    Diagnose,
    DumpStack,
    Exited,
    Flushed,
    Heartbeat,
    Kill,
    Leaving,
    LoadValue,
    Offer,
    Recall,
    ShareValue,
    Spawn,
    Spawned,
    ValueReceived,
)
from workers.wire.serialization import failures
from workers.wire.transport.link import Link
from workers.wire.transport.network import Network, OneMachine
from workers.wire.transport.poller import Connection

POLL_SECONDS = 0.02
QUIET_POLL_SECONDS, QUIET_AFTER_SECONDS = 0.05, 1.0


class Launcher(Protocol):
    """Starts children, and calls `Supervisor.exited` when each is gone."""

    def configure(self, config: Configure, workers: int) -> str | None:
        """Returns the preloaded module, if any, after which this process cannot fork."""

    def launch(self, arguments: SpawnArguments, spawn: Spawn) -> int: ...
    def interrupt(self, id: int) -> None: ...
    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None: ...
    def is_stopped(self, id: int) -> bool: ...
    def dump_stack(self, id: int, answer: Callable[[str], object]) -> None: ...
    def poll(self) -> None: ...
    def close(self) -> None: ...


@dataclass
class _Child:
    is_server: bool
    progress: ProgressBuffer
    connection: Connection
    watch: BatchWatch
    stopped_since: float = math.inf


class Supervisor:
    """Owns a host's workers and servers, and its copy of each shared value.

    `scratch` is an empty directory, which the supervisor removes when it ends. With `fits_gpus`,
    it offers as many workers as its GPUs have room for, if it has any.
    """

    config: Configure
    deals_gpus = False  # Whether each worker gets one GPU, as the script has not said otherwise.

    def __init__(
        self,
        links: Sequence[Link],
        scratch: str,
        launcher: "Callable[[Supervisor], Launcher]",
        *,
        network: Network | None = None,
        workers: int | None = None,
        takes_servers: bool = True,
        has_own_gpus: bool = False,
        machine: str | None = None,
        fits_gpus: bool = False,
        system: System = REAL,
    ) -> None:
        self._system = system
        self._has_own_gpus = has_own_gpus
        self._fits_gpus = fits_gpus
        self._clock = AwakeClock()
        self.poller = system.poller()
        self.uplink = Uplink(self.poller, links, self._on_message, self._broken)
        self.probes = ProbeProcesses(self.poller, self.uplink.send)
        self._scratch = scratch
        self._network = network or OneMachine(self._scratch)
        self._offer = Offer(
            system.hostname(), workers, takes_servers, None, self._network.is_remote
        )
        self._offer.machine = machine
        self._children: dict[int, _Child] = {}
        self._shared: dict[int, ShareValue] = {}
        self._next_heartbeat = math.inf
        self._evict_workers_at = self._evict_servers_at = math.inf
        self._beat_seconds = 1.0
        self._quiet_at = 0.0
        self._is_leaving = False
        self._handing_over: socket.socket | None = None
        self._launcher = launcher(self)

    def serve(self) -> None:
        """Run until the coordinator has gone, or this host has left the run."""
        next_poll = now = self._now()
        try:
            while self.uplink.is_open and (self._children or not self._is_leaving):
                self._clock.expect(next_poll)
                self.poller.serve(max(next_poll - now, 0))
                if (now := self._now()) >= next_poll:
                    self._poll(now)
                    next_poll = now + (POLL_SECONDS if now < self._quiet_at else QUIET_POLL_SECONDS)
        finally:
            self.uplink.close()
            self.probes.close()
            self._launcher.close()
            self.poller.close()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def leave(self, *, is_hurried: bool = False) -> None:
        """Take no more work. Closures have `grace` to finish, and servers `server_grace`."""
        if not self._is_leaving:
            self._is_leaving = True
            self.uplink.send(Leaving())
        if self._children:
            now, config = self._now(), self.config
            grace = config.grace if is_hurried else max(config.grace, config.server_grace)
            self._evict_workers_at = min(self._evict_workers_at, now + config.grace)
            self._evict_servers_at = min(self._evict_servers_at, now + grace)

    def exited(
        self, id: int, cause: str, evicted: bool, stderr_tail: str, is_segfault: bool = False
    ) -> None:
        child = self._children.pop(id)
        child.connection.close()
        shutil.rmtree(f"{self._scratch}/{id}", ignore_errors=True)
        claim, has_written = (
            child.progress.read(),
            is_segfault and child.progress.has_mapped_weights,
        )
        self.uplink.send(Exited(id, claim, cause, evicted, stderr_tail, has_written))
        self.uplink.send(Flushed(id))

    def abandon(self) -> None:
        """In a forked child, close the sockets and memory inherited from the supervisor."""
        self.uplink.connections.disown()
        self.poller.close()
        self._shared.clear()
        if self._handing_over is not None:
            self._handing_over.close()
        for child in self._children.values():
            child.progress.close()

    def _now(self) -> float:
        return self._clock.read(self._system.now())

    def _broken(self) -> None:
        """The connection has broken. Servers hold state, so only they are kept while we redial.

        One may have the last copy of the model. So this goes on until the coordinator says `Stop`,
        or the host gives up dialling.
        """
        if not (self._network.is_remote and self._servers()):
            self.uplink.close()
            return
        for id in sorted(self._children.keys() - self._servers()):
            self._launcher.kill(id, "was killed because its host lost the coordinator")
        self._shared.clear()
        self.uplink.redial(self._system, partial(self._network.dial_twice, None))

    def _servers(self) -> list[int]:
        return [id for id, child in self._children.items() if child.is_server]

    def _on_message(self, message: Message) -> None:
        match message:
            case Recall(worker, batch, index) if worker in self._children:
                self._recall(worker, batch, index)
            case Kill(id, cause) if id in self._children:
                self._launcher.kill(id, cause)
            case Spawn():
                self._spawn(message)
            case BeatFaster(seconds):
                self._beat_seconds, self._next_heartbeat = seconds, 0.0
            case ShareValue():
                self._keep_value(message)
            case Forget(handle):
                self._shared.pop(handle, None)
            case Diagnose():
                self.probes.start(message, self.config.preload, self._now())
            case DumpStack(number, id) if id in self._children:
                self._launcher.dump_stack(
                    id, lambda text: self.uplink.send(Reply(number, text.encode()))
                )
            case DumpStack(number):
                self.uplink.send(Reply(number))
            case Configure():
                self._configure(message)
            case Stop():
                self.uplink.close()

    def _configure(self, config: Configure) -> None:
        """`Configure` opens every connection, so it comes again after a redial."""
        offer, is_first = self._offer, self._next_heartbeat == math.inf
        self.config, self._next_heartbeat = config, 0.0
        env = {**os.environ, **config.env}
        if is_first:
            threads = env.get("OMP_NUM_THREADS", "")
            offer.cores, offer.threads = usable_cores(), int(threads) if threads.isdecimal() else 0
            is_free = self._network.is_remote and not (self._has_own_gpus or gpus.named(config.env))
            self.deals_gpus = is_free and config.gpus_per_worker is None and gpus.visible(env) > 0
        if is_first and self._fits_gpus and offer.workers:
            fitting = gpus.fitting(env, config.gpus_per_worker, offer.workers)
            offer.workers = gpus.visible(env) if self.deals_gpus else fitting
        try:
            if is_first:
                offer.unforkable = self._launcher.configure(config, offer.workers or config.workers)
        except Exception as error:
            offer.failure = failures.capture(error, "Raised while importing `preload`.")
        offer.servers = self._servers()
        if self.deals_gpus or (config.gpus_per_worker and not self._has_own_gpus):
            offer.gpus = gpus.identify(env)
        self.uplink.send(offer)
        if self._is_leaving:
            self.uplink.send(Leaving())

    def _spawn(self, spawn: Spawn) -> None:
        try:
            limits.require_spare_files()
            self._launch(spawn)
        except OSError as error:
            cause = f"could not be started: {limits.explain(error)}"
            self.uplink.send(Exited(spawn.id, Claim(0, 0, []), cause, False, ""))
            self.uplink.send(Flushed(spawn.id))

    def _launch(self, spawn: Spawn) -> None:
        progress, scratch = ProgressBuffer(), f"{self._scratch}/{spawn.id}"
        theirs, ours = self._system.socketpair()
        near, far = (None, None) if self._network.is_remote else socket.socketpair()
        arguments = SpawnArguments(
            spawn.id,
            spawn.is_server,
            self._offer.host,
            progress,
            scratch,
            self._network,
            theirs,
            near,
            self._system,
            self.config.server_setup,
            self.config.inheritance.log_level,
        )
        connection: Connection = self.poller.attach(
            Link(ours), lambda ask: self._send_value(connection, ask), lambda: None
        )
        # The poller does not own this socket, so record it for `abandon` to close in the child.
        self._handing_over = far
        spawn.workers = self._offer.workers or spawn.workers
        try:
            pid = self._launcher.launch(arguments, spawn)
        except OSError:
            for each in (connection, arguments, far):
                if each is not None:
                    each.close()
            raise
        self._children[spawn.id] = _Child(
            spawn.is_server, progress, connection, BatchWatch(spawn.id, progress)
        )
        self.uplink.send(Spawned(spawn.id, pid, Descriptor(far.detach()) if far else None))
        self._quiet_at = self._now() + QUIET_AFTER_SECONDS

    def _recall(self, id: int, batch: int, index: int) -> None:
        progress = self._children[id].progress
        claim = progress.close_batch(batch)
        self.uplink.send(BatchClosed(id, claim))
        if claim.batch == batch and index in (EVERY_INDEX, claim.started - 1):
            progress.interrupt(call_id(batch, claim.started - 1))
            self._launcher.interrupt(id)

    def _poll(self, now: float) -> None:
        for id, child in list(self._children.items()):
            for news in child.watch.poll():
                self.uplink.send(news)
            if child.watch.is_active:
                self._quiet_at = now + QUIET_AFTER_SECONDS
            if child.progress.is_interrupted():
                self._launcher.interrupt(id)
            self._check_deadlines(id, child, now)
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + min(self._beat_seconds, self.config.heartbeat_timeout / 5)
            self.uplink.send(Heartbeat())
        if self._next_heartbeat < math.inf:  # Until then there is no `config`.
            self.uplink.break_if_silent(self.config.heartbeat_timeout)
        self.probes.poll(now)
        self._launcher.poll()

    def _check_deadlines(self, id: int, child: _Child, now: float) -> None:
        is_stopped = self._launcher.is_stopped(id)
        child.stopped_since = min(child.stopped_since, now) if is_stopped else math.inf
        if now - child.stopped_since > (limit := self.config.heartbeat_timeout):
            self._launcher.kill(id, f"was frozen for more than {limit:g} s")
        elif now >= (self._evict_servers_at if child.is_server else self._evict_workers_at):
            self._launcher.kill(id, "was evicted with its host", evicted=True)

    def _keep_value(self, shared: ShareValue) -> None:
        if isinstance(value := shared.value, Parcel) and value.block.segment is None:
            value.block = blocks.copied_block(value.block.chunks(), shared=True, pooled=False)
        self._shared[shared.handle] = shared
        for child in self._children.values():
            child.progress.count_shared_update()
        self.uplink.send(ValueReceived(shared.handle, shared.version))

    def _send_value(self, connection: Connection, load: Message) -> None:
        assert isinstance(load, LoadValue)
        shared = self._shared.get(load.handle)
        is_news = shared is not None and shared.version != load.version
        connection.send(
            shared if shared and is_news else ShareValue(load.handle, load.version, None)
        )
