"""`SimulatedCluster`: what a test holds."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import trio

from coordinator.api import checks
from coordinator.clusters.base import Cluster
from coordinator.core.effects import Event
from coordinator.runtime.loop import Runtime
from coordinator.testing.faults import FAULTS, Chaos
from coordinator.testing.hosts import Network, supervise
from coordinator.testing.processes import Host, Process
from coordinator.testing.sockets import Selector, connect
from coordinator.testing.world import MAX_LATENCY, World
from workers.wire.switchboard import Switchboard


class SimulatedCluster(Cluster):
    """For `open_coordinator(cluster=...)`, under trio's virtual clock. One seed, one run.

    Workers are spread over `hosts`, and servers have a host of their own. Only one simulated
    coordinator can be open at a time.
    """

    _starts_at_once = _has_virtual_time = True

    def __init__(self, seed: int = 0, *, hosts: int = 1) -> None:
        self.seed = checks.count("seed", seed)
        self._host_count = checks.count("hosts", hosts, 1)
        self._runtime: Runtime | None = None

    @property
    def history(self) -> list[str]:
        """The faults and the coordinator's events so far, each after its virtual time."""
        return self._world.history if "_world" in vars(self) else []

    # Whom to hurt

    @cached_property
    def hosts(self) -> tuple[Host, ...]:
        """Those of the workers. A server's is `server(index).host`."""
        return tuple(Host(self._world, f"host-{at}") for at in range(self._host_count))

    def worker(self, index: int) -> Process:
        """The process that is worker `index` now. Its replacement will be another."""
        workers = self._open_runtime().machine.fleet.workers.values()
        return self._living("worker", index, {each.slot.index: each.id for each in workers})

    def server(self, index: int = 0) -> Process:
        servers = self._open_runtime().machine.servers.by_id.values()
        return self._living("server", index, {each.index: each.id for each in servers})

    # When

    def at(self, point: str, fault: Callable[[Process], object], *, nth: int | None = 1) -> None:
        """Call `fault` with the `nth` process from now to come to `point`; with None, each.

        The points are those that `coordinator.testing.point` names, and these:
            "start": a worker has been given closures, and has not begun them.
            "write": a worker has sent a write to a server.
            "written": the server's reply to that has come, and the closure has not seen it.
            "finish": a worker has run its closures, and has not said so.
            "fence": a server has been told of a cancel-all or a lost worker, and has not acted.
        """
        checks.function("fault", fault)
        left = None if nth is None else checks.count("nth", nth, 1)
        hooks = self._world.points.setdefault(point, [])

        def hook(process: Process) -> None:
            nonlocal left
            if left is not None:
                if left := left - 1:
                    return
                hooks.remove(hook)
            self._world.record(f"{process.name} is at {point!r}")
            try:
                fault(process)
            except Exception as error:
                self._world.after(0, lambda error=error: _raise(error))  # type: ignore[misc]

        hooks.append(hook)

    async def reached(self, point: str, *, nth: int = 1, timeout: float = 3600.0) -> Process:
        """Wait for the `nth` process from now to come to `point`. It stays until the next await.

        Raises `TimeoutError` after `timeout` seconds of virtual time.
        """
        limit = checks.seconds("timeout", timeout)
        send, receive = trio.open_memory_channel[Process](1)
        self.at(point, send.send_nowait, nth=checks.count("nth", nth, 1))
        with trio.move_on_after(limit):
            return await receive.receive()
        raise TimeoutError(
            f"{point!r} was not reached {nth} time(s) in {limit:g} s of virtual time. The points "
            f"reached so far are {sorted(self._world.points_seen)}; check the name, or raise "
            "`timeout`."
        )

    @contextmanager
    def chaos(
        self,
        every: float = 1.0,
        *,
        faults: Collection[str] = FAULTS,
        longest: float | None = None,
        servers: bool = False,
    ) -> Iterator[None]:
        """Within the block, hurt a worker or its host about `every` so many seconds, by seed.

        A fault lasts at most `longest`, by default twice `heartbeat_timeout`, and all are healed
        when the block ends. With `servers`, those are hurt too, and their objects may be lost.
        """
        if longest is None:
            longest = 2 * self._open_runtime().machine.settings.heartbeat_timeout
        chaos = Chaos(self._world, lambda: self._victims(servers), every, faults, longest)
        try:
            yield
        finally:
            chaos.stop()

    def stall(self, seconds: float) -> None:
        """Stop the coordinator's own process for `seconds`, while the hosts carry on."""
        self._world.run_for(checks.seconds("seconds", seconds))

    def pause(self, seconds: float) -> None:
        """Stop every process for `seconds`, children first, as a scheduler suspends a job."""
        world, seconds = self._world, checks.seconds("seconds", seconds)
        world.record(f"every process is paused for {seconds:g} s")
        children = self._network.children.values()
        for processes in (children, world.processes):
            for process in processes:
                process._frozen_until = max(process._frozen_until, world.now() + seconds)
            world.after(seconds, world.resume)
            world.run_for(world.latency())
        world.run_for(seconds)

    # As a cluster

    def _default_workers(self) -> int:
        return 2

    def _default_seed(self) -> int:
        return self.seed

    def _open(self, workers: int | None) -> None:
        world, exits = self._world, ExitStack()
        exits.enter_context(world.in_charge())
        self._exits = exits
        self._coordinator = Process(world, Host(world, "the test's host"), "the coordinator")
        self._selector = Selector()

    def _switchboard(self) -> Switchboard:
        return Switchboard(self._selector, connect(self._coordinator, self._coordinator))

    async def _serve(self, runtime: Runtime) -> None:
        self._runtime, self._network = runtime, Network(runtime, self._coordinator)
        runtime.observers.append(self._record)
        scratch = tempfile.mkdtemp(prefix="coordinator-")
        self._exits.callback(shutil.rmtree, scratch, ignore_errors=True)
        servers = Host(self._world, "server-host")
        for host in (*self.hosts, servers):
            supervise(host, self._network, f"{scratch}/{host.name}", for_servers=host is servers)
        # Hear every host's offer at once, or the first would get all the workers.
        self._world.run_for(MAX_LATENCY)
        runtime.call(runtime.board.run_posted)
        self._world.run_for(2 * MAX_LATENCY)

    async def _wait_for(self, board: Switchboard, deadline: float) -> None:
        await self._world.run_until(self._selector.readable.__len__, deadline)

    async def _aclose(self) -> None:
        runtime, self._runtime = self._runtime, None
        with self._exits:
            self._world.end()
        if runtime is not None and runtime.crash is not None:
            raise runtime.crash  # a test must not pass over it

    @cached_property
    def _world(self) -> World:
        # Not in `__init__`, which a fixture may call before trio runs.
        return World(self.seed)

    def _open_runtime(self) -> Runtime:
        if self._runtime is None:
            raise RuntimeError("no coordinator is open on this cluster; open one first")
        return self._runtime

    def _living(self, kind: str, index: int, ids: dict[int, int]) -> Process:
        if (process := self._network.children.get(ids.get(index, 0))) is None:
            raise LookupError(
                f"there is no {kind} {index} at this moment. It may be starting or being "
                "replaced; `await trio.sleep(...)` lets virtual time pass."
            )
        return process

    def _victims(self, servers: bool) -> list[Process]:
        children = self._network.children.values() if self._runtime else ()
        return [each for each in children if servers or each.host in self.hosts]

    def _record(self, event: Event) -> None:
        fields = " ".join(f"{name}={value!r}" for name, value in event.fields.items())
        self._world.record(f"{event.name} {fields}")


def _raise(error: Exception) -> None:
    """From the timeline, as in the process it would pass for the closure's own."""
    raise error
