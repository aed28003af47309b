"""The real supervisor on a simulated host, and the launcher and network that it is given."""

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
from workers.wire.link import Link
from workers.wire.messages import Spawn
from workers.wire.switchboard import Switchboard
from workers.worker.loop import Worker

FIRST_PID = 10_000_000  # above any real one, in case a test hands it to `os.kill`
RESTART_SECONDS = 0.1


class Network:
    """Everyone dials, as on a real cluster. There is no handshake."""

    def __init__(self, runtime: Runtime, coordinator: Process) -> None:
        self.children: dict[int, Process] = {}  # the living, by the core's ids
        self._runtime = runtime
        self._coordinator = coordinator
        self._listeners: dict[str, tuple[Process, Switchboard, Callable[[Link], object]]] = {}

    def join(self, supervisor: Process) -> Link:
        runtime = self._runtime
        return _dial(supervisor, self._coordinator, runtime.post, runtime.peers.add_host)

    def dial_coordinator(self, id: int) -> Link:
        admit = partial(self._runtime.peers.add_process, id)
        return _dial(_caller(), self._coordinator, self._runtime.post, admit)

    def listen(self, board: Switchboard, admit: Callable[[Link], object]) -> str:
        address = f"server-{len(self._listeners)}"
        self._listeners[address] = _caller(), board, admit
        return address

    def dial(self, address: str) -> Link:
        server, board, admit = self._listeners[address]
        if not server.is_alive:
            raise ConnectionRefusedError(address)
        return _dial(_caller(), server, board.post, admit)


def supervise(host: Host, network: Network, scratch: str, *, for_servers: bool) -> None:
    """Start a supervisor on `host`, and another whenever that one ends."""
    world = host._world
    process = Process(world, host, f"the supervisor of {host.name}")

    def live() -> None:
        supervisor = Supervisor(
            network.join(process),
            scratch,
            partial(_Launcher, process, network),
            network=network,
            workers=0 if for_servers else None,
            takes_servers=for_servers,
            system=VirtualSystem(process),
        )
        supervisor.examiners = _NoExaminers(supervisor.board, supervisor.line)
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

    def configure(self, env: dict[str, str], workers: int) -> None:
        pass  # the environment is the test's own

    def launch(self, birth: Birth, spawn: Spawn) -> int:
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

    def look(self, now: float) -> None:
        for child in tuple(self._children.values()):
            limit = self._supervisor.config.heartbeat_timeout
            if child._frozen_since + limit < now < child._frozen_until:
                child._end(f"was frozen for more than {limit:g} s")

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
    post: Callable[[Callable[[], object]], object],
    admit: Callable[[Link], object],
) -> Link:
    near, far = connect(caller, callee)
    near.carry(partial(post, lambda: admit(Link(far))))
    return MarkedLink(near)


def _caller() -> Process:
    process = current_process.get()
    assert process is not None
    return process
