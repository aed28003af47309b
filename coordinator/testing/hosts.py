"""The real supervisor on a simulated host, and the launcher and network that it is given."""

import errno
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from coordinator.runtime.loop import Runtime
from coordinator.testing.points import MarkedLink
from coordinator.testing.processes import Host, Process, current_process
from coordinator.testing.sockets import connect
from coordinator.testing.system import VirtualSystem
from workers.birth import Birth
from workers.server.loop import Server
from workers.supervisor.examiners import Examiners
from workers.supervisor.loop import Supervisor
from workers.uplink import REDIAL_SECONDS
from workers.wire.link import Link
from workers.wire.messages import Configure, Spawn
from workers.wire.switchboard import Switchboard
from workers.worker.loop import Worker

FIRST_PID = 10_000_000  # above any real one, in case a test hands it to `os.kill`
RESTART_SECONDS = 0.1


class Network:
    """Everyone dials, as on a real cluster. There is no handshake."""

    is_remote = True

    def __init__(self, runtime: Runtime, coordinator: Process) -> None:
        self.children: dict[int, Process] = {}  # the living, by the core's ids
        self._runtime = runtime
        self._coordinator = coordinator
        self._listeners: dict[str, tuple[Process, Switchboard, Callable[[Link], object]]] = {}
        self._hosts: dict[Process, int] = {}  # the core's id for each supervisor

    def dial_coordinator(self, id: int) -> Link:
        return self._call(id, 1)[0]

    def dial_twice(self, id: int | None) -> tuple[Link, Link]:
        control, bulk = self._call(id, 2)
        return control, bulk

    def listen(self, board: Switchboard, admit: Callable[[Link], object]) -> str:
        address = f"server-{len(self._listeners)}"
        self._listeners[address] = _caller(), board, admit
        return address

    def dial(self, address: str) -> Link:
        server, board, admit = self._listeners[address]
        if not server.is_alive or _caller()._world.is_resetting(_caller(), server):
            raise ConnectionRefusedError(address)
        return _dial(_caller(), server, 1, board.post, lambda links: admit(links[0]))[0]

    def _call(self, id: int | None, count: int) -> list[Link]:
        caller, peers = _caller(), self._runtime.peers
        while caller._world.is_resetting(caller, self._coordinator):
            time.sleep(REDIAL_SECONDS)

        def admit(links: list[Link]) -> None:
            if id is not None:
                peers.add_process(id, links)
            elif caller in self._hosts:
                peers.reconnect_host(self._hosts[caller], links)
            else:
                self._hosts[caller] = peers.add_host(links)

        return _dial(caller, self._coordinator, count, self._runtime.post, admit)


def supervise(host: Host, network: Network, scratch: str, *, for_servers: bool) -> None:
    """Start a supervisor on `host`, and another whenever that one ends."""
    world = host._world
    process = Process(world, host, f"the supervisor of {host.name}")

    def live() -> None:
        supervisor = Supervisor(
            network.dial_twice(None),
            scratch,
            partial(_Launcher, process, network),
            network=network,
            workers=0 if for_servers else None,
            takes_servers=for_servers,
            system=VirtualSystem(process),
        )
        supervisor.examiners = _NoExaminers(supervisor.board, supervisor.uplink.send)
        host._on_evict = partial(supervisor.board.post, supervisor.leave)
        supervisor.serve()
        process._end("exited with code 0")

    again = partial(supervise, host, network, scratch, for_servers=for_servers)
    process._on_end.append(lambda *_: world.after(RESTART_SECONDS, again))
    process._start(live)


class _NoExaminers(Examiners):
    def _launch(self) -> NoReturn:
        raise OSError("a simulated host cannot be examined")


class _Launcher:
    def __init__(self, process: Process, network: Network, supervisor: Supervisor) -> None:
        self._host, self._world = process.host, process._world
        self._network = network
        self._supervisor = supervisor
        self._children: dict[int, Process] = {}

    def configure(self, config: Configure, workers: int) -> None:
        pass  # the environment is the test's own

    def launch(self, birth: Birth, spawn: Spawn) -> int:
        if not birth.is_server and self._world.now() < self._host._failing_starts_until:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        pid = FIRST_PID + birth.id
        kind = "server" if birth.is_server else "worker"
        child = Process(self._world, self._host, f"{kind} with pid {pid}")
        to_supervisor: Any = birth.to_supervisor
        to_supervisor.hand_to(child)
        self._children[birth.id] = self._network.children[birth.id] = child
        child._on_end.append(partial(self._bury, birth.id))
        child._start(partial(_live, child, replace(birth, system=VirtualSystem(child))))
        return pid

    def interrupt(self, id: int) -> None:
        if (child := self._children.get(id)) is not None:
            child._is_signalled = True
            child._stir()

    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None:
        if (child := self._children.get(id)) is not None:
            child._end(cause, evicted)

    def peek(self, id: int, answer: Callable[[str], object]) -> None:
        answer("A simulated process has no stack to show.")

    def is_stopped(self, id: int) -> bool:
        return id in self._children and self._world.now() < self._children[id]._frozen_until

    def look(self) -> None:
        pass

    def close(self) -> None:
        for id in tuple(self._children):
            self.kill(id, "was killed with its supervisor")

    def _bury(self, id: int, cause: str, evicted: bool) -> None:
        del self._children[id], self._network.children[id]
        exited = partial(self._supervisor.exited, id, cause, evicted, "")
        self._world.after(self._world.latency(), partial(self._supervisor.board.post, exited))


def _live(process: Process, birth: Birth) -> None:
    if birth.is_server:
        Server(birth).serve()
    else:
        process._worker = worker = Worker(birth)
        worker.serve()
    process._end("exited with code 0")


def _dial(
    caller: Process,
    callee: Process,
    count: int,
    post: Callable[[Callable[[], object]], object],
    admit: Callable[[list[Link]], object],
) -> list[Link]:
    """Open `count` connections, which the callee gets together."""
    pairs = [connect(caller, callee) for _ in range(count)]
    pairs[0][0].carry(partial(post, lambda: admit([Link(far) for _, far in pairs])))
    return [MarkedLink(near) for near, _ in pairs]


def _caller() -> Process:
    process = current_process.get()
    assert process is not None
    return process
