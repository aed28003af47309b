"""Keeping one Ray actor for each host that the run should have."""

import secrets
import signal
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coordinator.clusters.base import HostProvider
from coordinator.clusters.host_process import HostProcess
from coordinator.clusters.listener import Listener
from coordinator.clusters.ray_actor import CoordinatorHost
from coordinator.extras import require
from coordinator.runtime.loop import Runtime
from workers.wire.transport.credentials import OFF, Credentials, TlsChoice
from workers.wire.transport.tcp import Address

LOOK_SECONDS = 0.1
RETRY_SECONDS = 5.0  # This pause follows a host's own failure, but not the loss of its node.
CALL_SECONDS = 60  # How long a host tries to connect. We listen before it starts.
EXIT_SECONDS = 10.0  # Hosts get this long to end by themselves, before Ray kills them.

_OWN_LABEL = "beside the script"


class RayHosts(HostProvider):
    """Places hosts as Ray actors. Calls to Ray may block, so a "keeper" thread makes them."""

    assigns_gpus = True

    def __init__(
        self,
        address: str,
        per_worker: dict[str, float],
        per_server: Mapping[str, float] | None,
        port: int,
        tls: TlsChoice,
    ) -> None:
        self._ray_address, self._port = address, port
        self._per_worker, self._per_server = per_worker, per_server
        self._token = secrets.token_hex(32)
        self._credentials = Credentials(self._token, tls=tls)
        self._is_open = False

    def open(self, workers: int | None) -> None:
        if self._is_open:
            raise RuntimeError("this cluster serves another coordinator; make one for each")
        self._ray = ray = _import_ray()
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect(ray, self._ray_address)
        try:
            address = Address(ray.util.get_node_ip_address(), self._port)
            self._listener = Listener(address, self._credentials)
        except BaseException:
            self._disconnect()
            raise
        self._workers = workers
        self._actors: dict[str, _Actor] = {}  # Keyed by label. Only the keeper thread uses this.
        self._own_host: HostProcess | None = None
        self._actor_class = ray.remote(CoordinatorHost)
        self._retry_at = 0.0
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="coordinator-ray", daemon=True)
        self._is_open = True

    async def serve(self, runtime: Runtime) -> None:
        self._runtime = runtime
        if gpus := runtime.connections.configure.gpus_per_worker:
            self._per_worker.setdefault("GPU", gpus)
        runtime.call(self._listener.start, runtime)
        self._keeper.start()

    def resize(self, workers: int) -> None:
        self._workers = workers

    async def close(self) -> None:
        import anyio

        self._listener.close()
        self._closing.set()
        with anyio.move_on_after(3 * EXIT_SECONDS):  # Ray itself may be gone.
            while self._keeper.is_alive():
                await anyio.sleep(0.01)
        self._is_open = False

    # On the keeper's thread

    def _keep(self) -> None:
        try:
            total = self._ray.cluster_resources()
            fits = [int(total.get(name, 0) / each) for name, each in self._per_worker.items()]
            # Ask for at least one worker, so that an autoscaler sees the demand.
            fitting = max(min(fits, default=1), 1)
            while True:
                self._reap()
                if not self._runtime.core.is_closed:
                    self._staff_servers()
                    self._staff("worker", fitting if self._workers is None else self._workers)
                if self._closing.wait(LOOK_SECONDS):
                    break
        except Exception as error:
            self._fail(f"Ray can no longer place hosts: {type(error).__name__}: {error}")
            self._closing.wait()  # The hosts that we have may go on working.
        try:
            self._release()
        finally:
            self._disconnect()

    def _reap(self) -> None:
        ray = self._ray
        labels = {actor.outcome: label for label, actor in self._actors.items()}
        for outcome in ray.wait(list(labels), num_returns=len(labels), timeout=0)[0]:
            ray.kill(self._actors.pop(labels[outcome]).handle)
            try:
                problem = ray.get(outcome)
            except ray.exceptions.RayActorError as error:
                # Losing an actor is routine, so only a failure to start is reported.
                problem = str(error) if getattr(error, "actor_init_failed", False) else None
            except ray.exceptions.OutOfMemoryError:
                problem = None  # Ray has killed it, as the kernel might have.
            except ray.exceptions.RayError as error:
                problem = str(error)
            self._host_ended(problem)
        if self._own_host is not None and self._own_host.has_ended():
            self._host_ended(self._own_host.close())
            self._own_host = None

    def _host_ended(self, problem: str | None) -> None:
        if problem:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._fail(f"a host on the Ray cluster has failed: {problem}")

    def _staff_servers(self) -> None:
        if self._per_server:
            self._staff("server", self._runtime.core.settings.servers)
        elif self._own_host is None and time.monotonic() >= self._retry_at:
            # Use a plain process, as Ray may kill an actor when a closure fills the node's memory.
            node = self._ray.get_runtime_context().get_node_id()
            arguments = [*self._arguments("server", _OWN_LABEL), f"--machine={node}"]
            self._own_host = HostProcess(arguments, self._token, hides_gpus=True)

    def _staff(self, command: str, count: int) -> None:
        labels = [label for label, actor in self._actors.items() if actor.command == command]
        if len(labels) > count:
            self._shrink(labels, len(labels) - count)
        elif time.monotonic() >= self._retry_at:
            for _ in range(count - len(labels)):
                self._place(command)

    def _arguments(self, command: str, label: str) -> list[str]:
        tls = self._credentials.tls
        arguments = [command, f"--connect={self._listener.address}", f"--label={label}"]
        choice = OFF if tls is None else tls.folder or ""
        arguments += [f"--timeout={CALL_SECONDS}", f"--tls={choice}"]
        return arguments + (["--workers=1", "--no-servers"] if command == "worker" else [])

    def _place(self, command: str) -> None:
        arguments = self._arguments(command, label := secrets.token_hex(8))
        options = _options(self._per_worker if command == "worker" else self._per_server or {})
        handle = self._actor_class.options(**options).remote()
        # An actor that has asked for no GPU may still inherit its node's list of them.
        hides_gpus = command == "server" and not options["num_gpus"]
        # As an argument, the token shows in neither a command line nor Ray's dashboard.
        outcome = handle.run.remote(arguments, self._token, hides_gpus)
        self._actors[label] = _Actor(command, handle, outcome)

    def _shrink(self, labels: list[str], surplus: int) -> None:
        spare = self._runtime.call(self._listener.dismiss, labels, surplus)
        for label, had_joined in spare.items():
            if had_joined:
                self._actors[label].command = None  # The host exits by itself; `_reap` removes it.
            else:
                self._ray.kill(self._actors.pop(label).handle)

    def _release(self) -> None:
        joined = self._listener.labels_seen
        ending = [actor.outcome for label, actor in self._actors.items() if label in joined]
        if self._own_host is not None:
            self._own_host.has_ended(EXIT_SECONDS if _OWN_LABEL in joined else 0)
            self._own_host.close()
        self._ray.wait(ending, num_returns=len(ending), timeout=EXIT_SECONDS)
        while self._actors:
            self._ray.kill(self._actors.popitem()[1].handle)

    def _fail(self, problem: str) -> None:
        self._runtime.call_soon(self._runtime.core.fail_start, problem, is_fatal=False)

    def _disconnect(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()


@dataclass
class _Actor:
    command: str | None  # None once the host has been dismissed.
    handle: Any
    outcome: Any


def _import_ray() -> Any:
    require("ray", "RayCluster", "ray")
    import ray

    return ray


def _connect(ray: Any, address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address)
    finally:
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray installs its own handler.
            signal.signal(signal.SIGTERM, on_sigterm)


def _options(resources: Mapping[str, float]) -> dict[str, Any]:
    custom = dict(resources)
    cpus, gpus, memory = custom.pop("CPU", 0), custom.pop("GPU", 0), custom.pop("memory", None)
    return {"num_cpus": cpus, "num_gpus": gpus, "memory": memory, "resources": custom}
