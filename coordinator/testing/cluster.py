"""`SimulatedCluster`: what a test holds."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

import trio

from coordinator import checks
from coordinator.clusters.base import Cluster
from coordinator.runtime.loop import Runtime
from coordinator.testing.faults import FAULTS, Chaos
from coordinator.testing.processes import SimulatedHost, SimulatedProcess
from coordinator.testing.provider import SimulatedHosts
from coordinator.testing.targets import Host, Process, host_target, process_target
from coordinator.testing.world import World


class SimulatedCluster(Cluster):
    """For `open_coordinator(cluster=...)`, under trio's virtual clock. One seed, one run.

    Workers are spread over `hosts`, and servers have a host of their own. Without `server_host`
    they share the workers' hosts, so each of those keeps a replica. Only one simulated coordinator
    can be open at a time.
    """

    def __init__(self, seed: int = 0, *, hosts: int = 1, server_host: bool = True) -> None:
        self.seed = checks.count("seed", seed)
        self._provider = self._simulation = SimulatedHosts(
            self.seed, checks.count("hosts", hosts, 1), server_host
        )

    @property
    def history(self) -> list[str]:
        """The faults and the coordinator's events so far, each after its virtual time."""
        return self._simulation.history

    # Whom to hurt

    @property
    def hosts(self) -> tuple[Host, ...]:
        """Those of the workers. A server's is `server(index).host`."""
        return tuple(map(host_target, self._simulation.worker_hosts))

    def add_host(self) -> Host:
        """Another machine joins."""
        return host_target(self._simulation.add_host())

    @property
    def replicas(self) -> tuple[Process, ...]:
        """The servers that the coordinator counts as current replicas, the oldest first."""
        return tuple(map(process_target, self._processes("replica")))

    def worker(self, index: int) -> Process:
        """The process that is worker `index` now. Its replacement will be another."""
        return self._living("worker", index)

    def server(self, index: int = 0) -> Process:
        return self._living("server", index)

    # The network. What it drops is sent again as by TCP, after pauses that double.

    def outage(self, seconds: float, *, everywhere: bool = True) -> None:
        """Drop all packets between hosts, or else only those on the script's link."""
        simulation = self._simulation
        hosts = [simulation.script_host, *simulation.all_hosts]
        pairs = itertools.permutations(hosts, 2)
        ways = [each for each in pairs if everywhere or simulation.script_host in each]
        self._drop(ways, seconds, "every link" if everywhere else "the script's link")

    def cut(
        self, one: Host, other: Host, seconds: float = math.inf, *, both_ways: bool = True
    ) -> None:
        """Drop the packets from `one` to `other`, and by default those that come back."""
        way = self._host_of(one), self._host_of(other)
        what = f"the {'link between' if both_ways else 'way from'} {one.name}, {other.name}"
        self._drop([way, way[::-1]][: 1 + both_ways], seconds, what)

    def wall(self, host: Host, seconds: float = math.inf) -> None:
        """Let the host reach the script, but none of the hosts that there are now."""
        walled, pairs = self._host_of(host), itertools.permutations(self._simulation.all_hosts, 2)
        self._drop([each for each in pairs if walled in each], seconds, f"{host.name}'s network")

    def heal_network(self) -> None:
        self._world.record("the network is healed")
        self._world.drops.clear()

    # When

    def at(self, point: str, fault: Callable[[Process], object], *, nth: int | None = 1) -> None:
        """Call `fault` with the `nth` process from now to come to `point`; with None, each.

        The points are those that `coordinator.testing.point` names, and these:
            "start": a worker has been given closures, and has not begun them.
            "write": a worker has sent a write to a server.
            "written": the server's reply to that has come, and the closure has not seen it.
            "finish": a worker has run its closures, and has not said so.
            "fence": a server has been told of a cancel-all or a lost worker, and has not acted.
            "reduce": a replica has been told to add up a step with the others.
            "fetch": a server has asked another for a copy, or has got a part of a step from it.
            "apply": a replica has been sent a step or a write, and has not applied it.
            "applied": it has applied that, and has not said so.
            "share", "copy": a server has been told to hand out a copy, or to fetch one.
            "capture": a server has been told to take its state for a save.
        """
        checks.function("fault", fault)
        left = None if nth is None else checks.count("nth", nth, 1)
        hooks = self._world.points.setdefault(point, [])

        def hook(simulated: SimulatedProcess) -> None:
            nonlocal left
            process = process_target(simulated)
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
        when the block ends. Replicas go with their hosts, but one copy of each object is spared.
        With `servers`, nothing is spared, and objects may be lost.
        """
        if longest is None:
            longest = 2 * self._open_runtime().core.settings.heartbeat_timeout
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
        children = self._simulation.network.children.values()
        for processes in (children, world.processes):
            for process in processes:
                process.faults.frozen_until = max(
                    process.faults.frozen_until, world.now() + seconds
                )
            world.after(seconds, world.resume)
            world.run_for(world.latency())
        world.run_for(seconds)

    @property
    def _world(self) -> World:
        return self._simulation.world

    def _host_of(self, host: Host) -> SimulatedHost:
        return next(each for each in self._simulation.all_hosts if each.target is host)

    def _drop(self, ways: Iterable[tuple[SimulatedHost, ...]], seconds: float, what: str) -> None:
        self._world.record(f"{what} is down for {checks.seconds('seconds', seconds):g} s")
        for sender, receiver in ways:
            self._world.drop(sender.faults, receiver.faults, seconds)

    def _open_runtime(self) -> Runtime:
        if self._simulation.runtime is None:
            raise RuntimeError("no coordinator is open on this cluster; open one first")
        return self._simulation.runtime

    def _living(self, kind: str, index: int) -> Process:
        id = self._open_runtime().core.process_ids().get(f"{kind} {index}", 0)
        if (process := self._simulation.network.children.get(id)) is None:
            raise LookupError(
                f"there is no {kind} {index} at this moment. It may be starting or being "
                "replaced; `await trio.sleep(...)` lets virtual time pass."
            )
        return process_target(process)

    def _processes(self, kind: str) -> list[SimulatedProcess]:
        ids, children = self._open_runtime().core.process_ids(), self._simulation.network.children
        found = (children.get(id) for name, id in ids.items() if name.startswith(kind))
        return [each for each in found if each is not None]

    def _victims(self, servers: bool) -> list[Process]:
        simulation = self._simulation
        if simulation.runtime is None:
            return []
        children = simulation.network.children.values()
        spared = [] if servers else self._spared_hosts()
        return [
            process_target(each)
            for each in children
            if servers or (each.host in simulation.worker_hosts and each.host not in spared)
        ]

    def _spared_hosts(self) -> list[SimulatedHost]:
        """The hosts of the servers, and of one replica that no earlier fault may yet bring down."""
        core = self._open_runtime().core
        calm_since = self._world.now() - core.settings.heartbeat_timeout
        sound = [
            each
            for each in self._processes("replica")
            if all(
                max(at.last_end, at.felt_until) < calm_since
                for at in (each.faults, each.host_faults)
            )
            and not each.host.is_leaving
        ]
        if core.is_moving_servers or (core.statistics().replicas and not sound):
            return self._simulation.worker_hosts
        keeper = [self._world.random.choice(sound)] if sound else []
        return [each.host for each in (*keeper, *self._processes("server"))]


def _raise(error: Exception) -> None:
    """From the timeline, as in the process it would pass for the closure's own."""
    raise error
