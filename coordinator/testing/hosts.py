"""The real supervisor on a simulated host, and the launcher and network that it is given."""

import errno
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from coordinator.runtime.loop import Runtime
from coordinator.testing.points import MarkedLink
from coordinator.testing.processes import (
    RESTART_SECONDS,
    SimulatedHost,
    SimulatedProcess,
    current_process,
)
from coordinator.testing.sockets import SimulatedLink, connect
from coordinator.testing.system import VirtualSystem
from coordinator.testing.world import path_between
from workers.process.arguments import SpawnArguments
from workers.process.uplink import REDIAL_SECONDS
from workers.server.loop import Server
from workers.supervisor.loop import Supervisor
from workers.supervisor.probes import ProbeProcesses
from workers.wire.protocol.supervisor import Configure, Spawn
from workers.wire.transport.link import Link
from workers.wire.transport.poller import Poller
from workers.worker.loop import Worker

FIRST_PID = 10_000_000  # It is above any real pid, in case a test hands one to `os.kill`.


class Network:
    """Everyone dials, as on a real cluster. There is no handshake."""

    is_remote = True

    def __init__(self, runtime: Runtime, coordinator: SimulatedProcess) -> None:
        # These are the living ones, by the core's ids.
        self.children: dict[int, SimulatedProcess] = {}
        self._runtime = runtime
        self._coordinator = coordinator
        self._listeners: dict[str, tuple[SimulatedProcess, Poller, Callable[[Link], object]]] = {}
        # The values are the core's ids for the supervisors.
        self._hosts: dict[SimulatedProcess, int] = {}

    def dial_coordinator(self, id: int) -> Link:
        return self._call(id, 1)[0]

    def dial_twice(self, id: int | None) -> tuple[Link, Link]:
        control, bulk = self._call(id, 2)
        return control, bulk

    def listen(self, poller: Poller, admit: Callable[[Link], object]) -> str:
        address = f"server-{len(self._listeners)}"
        self._listeners[address] = _caller(), poller, admit
        return address

    def dial(self, address: str) -> Link:
        server, poller, admit = self._listeners[address]
        if not _gets_through(_caller(), server):
            raise ConnectionError(f"{address} does not answer")
        if not server.is_alive or _caller().world.is_resetting(path_between(_caller(), server)):
            raise ConnectionRefusedError(address)
        return _dial(_caller(), server, 1, poller.call_soon, lambda links: admit(links[0]))[0]

    def _call(self, id: int | None, count: int) -> list[Link]:
        caller, connections = _caller(), self._runtime.connections
        path = path_between(caller, self._coordinator)
        while not _gets_through(caller, self._coordinator) or caller.world.is_resetting(path):
            time.sleep(REDIAL_SECONDS)

        def admit(links: list[Link]) -> None:
            if id is not None:
                connections.add_process(id, links)
            elif caller in self._hosts:
                connections.reconnect_host(self._hosts[caller], links)
            else:
                self._hosts[caller] = connections.add_host(links)

        def hang_up() -> None:
            self._runtime.core.peers.note_hang_up(self._hosts.get(caller, 0))

        post = self._runtime.poller.call_soon
        links: Any = _dial(caller, self._coordinator, count, post, admit)
        if id is None and caller not in self._hosts:  # This stands for the keep-alive connection.
            caller.on_end.append(lambda *_: links[0].socket.follow(partial(post, hang_up)))
        return list(links)


def supervise(
    host: SimulatedHost, network: Network, scratch: str, has_workers: bool, takes_servers: bool
) -> None:
    """Start a supervisor on `host`, and another whenever that one ends."""
    world, host.down_seconds, host.is_leaving = host.world, RESTART_SECONDS, False
    process = SimulatedProcess(host, f"the supervisor of {host.faults.name}")

    def live() -> None:
        supervisor = Supervisor(
            network.dial_twice(None),
            scratch,
            partial(_Launcher, process, network),
            network=network,
            workers=None if has_workers else 0,
            takes_servers=takes_servers,
            system=VirtualSystem(process),
        )
        supervisor.probes = _NoProbes(supervisor.poller, supervisor.uplink.send)
        host.on_evict = partial(supervisor.poller.call_soon, supervisor.leave)
        supervisor.serve()
        process.end("exited with code 0")

    again = partial(supervise, host, network, scratch, has_workers, takes_servers)
    process.on_end.append(lambda *_: world.after(host.down_seconds, again))
    process.start(live)


class _NoProbes(ProbeProcesses):
    def _launch(self) -> NoReturn:
        raise OSError("a simulated host cannot be examined")


class _Launcher:
    def __init__(self, process: SimulatedProcess, network: Network, supervisor: Supervisor) -> None:
        self._host, self._world = process.host, process.world
        self._network = network
        self._supervisor = supervisor
        self._children: dict[int, SimulatedProcess] = {}

    def configure(self, config: Configure, workers: int) -> None:
        pass  # The environment is the test's own, and is left alone.

    def launch(self, arguments: SpawnArguments, spawn: Spawn) -> int:
        if not arguments.is_server and self._world.now() < self._host.faults.failing_starts_until:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        pid = FIRST_PID + arguments.id
        kind = "server" if arguments.is_server else "worker"
        child = SimulatedProcess(self._host, f"{kind} with pid {pid}")
        to_supervisor: Any = arguments.to_supervisor
        to_supervisor.hand_to(child)
        self._children[arguments.id] = self._network.children[arguments.id] = child
        child.on_end.append(partial(self._reap_one, arguments.id))
        child.start(partial(_live, child, replace(arguments, system=VirtualSystem(child))))
        return pid

    def interrupt(self, id: int) -> None:
        if (child := self._children.get(id)) is not None:
            child.is_signalled = True
            child.stir()

    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None:
        if (child := self._children.get(id)) is not None:
            child.end(cause, evicted)

    def dump_stack(self, id: int, answer: Callable[[str], object]) -> None:
        answer("A simulated process has no stack to show.")

    def is_stopped(self, id: int) -> bool:
        return id in self._children and self._world.now() < self._children[id].faults.frozen_until

    def poll(self) -> None:
        pass

    def close(self) -> None:
        for id in tuple(self._children):
            self.kill(id, "was killed with its supervisor")

    def _reap_one(self, id: int, cause: str, evicted: bool) -> None:
        del self._children[id], self._network.children[id]
        exited = partial(self._supervisor.exited, id, cause, evicted, "")
        self._world.after(self._world.latency(), partial(self._supervisor.poller.call_soon, exited))


def _live(process: SimulatedProcess, arguments: SpawnArguments) -> None:
    if arguments.is_server:
        process.server = server = Server(arguments)
        server.serve()
    else:
        process.worker = worker = Worker(arguments)
        worker.serve()
    process.end("exited with code 0")


def _dial(
    caller: SimulatedProcess,
    callee: SimulatedProcess,
    count: int,
    post: Callable[[Callable[[], object]], object],
    admit: Callable[[list[Link]], object],
) -> list[Link]:
    """Open `count` connections, which the callee gets together."""
    pairs = [connect(caller, callee) for _ in range(count)]
    pairs[0][0].carry(partial(post, lambda: admit([SimulatedLink(far) for _, far in pairs])))
    return [MarkedLink(near) for near, _ in pairs]


def _gets_through(caller: SimulatedProcess, callee: SimulatedProcess) -> bool:
    """A dial tries twice, and then waits a little longer in vain."""
    world = caller.world
    for retries in (5, 2.5):
        if world.parted_since(caller.host_faults, callee.host_faults) == math.inf:
            return True
        time.sleep(retries * world.first_retry)
    return False


def _caller() -> SimulatedProcess:
    process = current_process.get()
    assert process is not None
    return process
