"""What a coordinator gets from a simulated cluster: its hosts, and a virtual clock to run on."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

from coordinator.clusters.base import HostProvider
from coordinator.core import Event
from coordinator.runtime.driver import Driver
from coordinator.runtime.loop import Runtime
from coordinator.runtime.modes import Alarm, Blocking, Mode
from coordinator.testing.hosts import Network, supervise
from coordinator.testing.processes import SimulatedHost, SimulatedProcess, wait
from coordinator.testing.sockets import Selector, connect
from coordinator.testing.world import MAX_LATENCY, World
from workers.wire.transport.poller import Poller

# TCP's pauses shrink with a test's `heartbeat_timeout`. At the default they are the real ones.
RETRIES_A_TIMEOUT = 50


class _OnSimulatedThread(Blocking):
    def __init__(self, process: SimulatedProcess) -> None:
        self._process = process

    def now(self) -> float:
        return self._process.world.now()

    def alarm(self) -> Alarm:
        wake_ups: list[None] = []

        def wake() -> None:
            wake_ups.append(None)
            self._process.stir()

        async def sleep(seconds: float) -> None:
            wait(wake_ups.__len__, seconds)

        return wake, sleep


class VirtualDriver(Driver):
    is_virtual = True

    def __init__(self, coordinator: SimulatedProcess) -> None:
        self._coordinator = coordinator
        self._selector = Selector()

    def poller(self) -> Poller:
        return Poller(self._selector, connect(self._coordinator, self._coordinator))

    def start_thread(self, work: Callable[[], object]) -> None:
        self._coordinator.start(work)

    def thread_mode(self) -> Mode:
        return _OnSimulatedThread(self._coordinator)

    async def wait(self, poller: Poller, deadline: float) -> None:
        await self._coordinator.world.run_until(self._selector.readable.__len__, deadline)


class SimulatedHosts(HostProvider):
    starts_at_once = True
    network: Network

    def __init__(self, seed: int, host_count: int, has_server_host: bool) -> None:
        self.runtime: Runtime | None = None  # It is set while a coordinator is open.
        self.all_hosts: list[SimulatedHost] = []
        self._seed = seed
        self._host_count = host_count
        self._has_server_host = has_server_host

    @cached_property
    def world(self) -> World:
        # This is not made in `__init__`, which a fixture may call before trio runs.
        return World(self._seed)

    @cached_property
    def worker_hosts(self) -> list[SimulatedHost]:
        return [SimulatedHost(self.world, f"host-{at}") for at in range(self._host_count)]

    @property
    def history(self) -> list[str]:
        return self.world.history if "world" in vars(self) else []

    @property
    def script_host(self) -> SimulatedHost:
        return self._coordinator.host

    def default_workers(self) -> int:
        return 2

    def default_seed(self) -> int:
        return self._seed

    def open(self, workers: int | None) -> None:
        exits = ExitStack()
        exits.enter_context(self.world.in_charge())
        self._exits = exits
        host = SimulatedHost(self.world, "the test's host")
        self._coordinator = SimulatedProcess(host, "the coordinator")
        self.driver = VirtualDriver(self._coordinator)

    async def serve(self, runtime: Runtime) -> None:
        self.runtime, self.network = runtime, Network(runtime, self._coordinator)
        runtime.observers.append(self._record)
        self.world.first_retry = runtime.core.settings.heartbeat_timeout / RETRIES_A_TIMEOUT
        self._scratch = tempfile.mkdtemp(prefix="coordinator-")
        self._exits.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        for host in self.worker_hosts:
            self._supervise(host)
        if self._has_server_host:
            self._supervise(SimulatedHost(self.world, "server-host"))
        # The coordinator hears every host's offer at once, or the first would get all the workers.
        self.world.run_for(MAX_LATENCY)
        runtime.call(runtime.poller.run_pending)
        self.world.run_for(2 * MAX_LATENCY)

    def add_host(self) -> SimulatedHost:
        host = SimulatedHost(self.world, f"host-{len(self.worker_hosts)}")
        self.worker_hosts.append(host)
        if self.runtime is not None:
            self._supervise(host)
        return host

    def _supervise(self, host: SimulatedHost) -> None:
        has_workers = host in self.worker_hosts
        self.all_hosts.append(host)
        takes_servers = not (has_workers and self._has_server_host)
        scratch = f"{self._scratch}/{host.faults.name}"
        supervise(host, self.network, scratch, has_workers, takes_servers)

    async def close(self) -> None:
        runtime, self.runtime = self.runtime, None
        with self._exits:
            self.world.end()
        if runtime is not None and runtime.crash is not None:
            raise runtime.crash  # A test must not pass over it.

    def _record(self, event: Event) -> None:
        fields = " ".join(f"{name}={value!r}" for name, value in event.fields.items())
        self.world.record(f"{event.name} {fields}")
