"""Ray places the hosts: each is an actor that runs `coordinator worker` or `coordinator server`.

Closures, results and writes do not go through Ray. The hosts dial in like any others.
"""

import math
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from coordinator.api import checks
from coordinator.clusters.base import Cluster
from coordinator.clusters.reception import Reception
from coordinator.core.fleet import start_error
from coordinator.extras import require
from workers.wire.credentials import TLS, TOKEN, TOKEN_FILE, Credentials
from workers.wire.tcp import Address

if TYPE_CHECKING:
    from coordinator.runtime.loop import Runtime

LOOK_SECONDS = 0.1
RETRY_SECONDS = 5.0  # after a host has failed, as opposed to being lost with its node
CALL_SECONDS = 60  # that a host tries to reach us; we were listening before it started
EXIT_SECONDS = 10.0  # for hosts to end by themselves before Ray kills them
TAIL_BYTES = 2000


class RayCluster(Cluster):
    """Runs on a Ray cluster, one of whose nodes this process must be on.

    Args:
        address: As for `ray.init`. If this process is connected to Ray already, that stands.
        resources_per_worker: Such as `{"CPU": 4, "GPU": 1}`. One CPU unless it says otherwise.
        resources_per_server: By default the servers stay on this node, so that losing another
            never takes the model with it. With this, Ray places them too.
        port: To listen on, at this node's address; by default a free one.
        tls: A TLS folder that every node has at this path; by default COORDINATOR_TLS.
    """

    def __init__(
        self,
        address: str = "auto",
        *,
        resources_per_worker: Mapping[str, float] | None = None,
        resources_per_server: Mapping[str, float] | None = None,
        port: int = 0,
        tls: str | os.PathLike[str] | None = None,
    ) -> None:
        if address.startswith("ray://"):
            raise ValueError(
                "hosts cannot call back through Ray Client. Run the script on a node of the "
                "cluster, for instance with `ray job submit`."
            )
        self._ray_address, self._port = address, checks.count("port", port)
        self._per_worker = _resources("resources_per_worker", resources_per_worker or {})
        self._per_server = resources_per_server and _resources(
            "resources_per_server", resources_per_server
        )
        self._token = secrets.token_hex(32)
        self._credentials = Credentials(self._token, tls=tls)
        self._is_open = False

    def _open(self, workers: int | None) -> None:
        if self._is_open:
            raise RuntimeError("this cluster serves another coordinator; make one for each")
        self._ray = ray = _import_ray()
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect(ray, self._ray_address)
        try:
            address = Address(ray.util.get_node_ip_address(), self._port)
            self._reception = Reception(address, self._credentials)
        except BaseException:
            self._disconnect()
            raise
        self._workers = workers
        self._actors: dict[str, _Actor] = {}  # by label; the keeper's alone
        self._actor_class = ray.remote(CoordinatorHost)
        self._retry_at = 0.0
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="coordinator-ray", daemon=True)
        self._is_open = True

    async def _serve(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        if gpus := runtime.peers.configure.gpus_per_worker:
            self._per_worker.setdefault("GPU", gpus)
        runtime.call(partial(self._reception.start, runtime))
        self._keeper.start()  # any call to Ray may block

    def _resize(self, workers: int) -> None:
        self._workers = workers

    async def _aclose(self) -> None:
        import anyio

        self._reception.close()
        self._closing.set()
        with anyio.move_on_after(2 * EXIT_SECONDS):  # Ray itself may be gone
            while self._keeper.is_alive():
                await anyio.sleep(0.01)
        self._is_open = False

    # On the keeper's thread

    def _keep(self) -> None:
        try:
            total = self._ray.cluster_resources()
            fits = [int(total.get(name, 0) / each) for name, each in self._per_worker.items()]
            fitting = max(min(fits, default=1), 1)  # one, at least, for an autoscaler to see
            while True:
                self._bury()
                if not self._runtime.machine.queue.is_closed:
                    self._staff("server", self._runtime.machine.settings.servers)
                    self._staff("worker", fitting if self._workers is None else self._workers)
                if self._closing.wait(LOOK_SECONDS):
                    break
        except Exception as error:
            self._fail(f"Ray can no longer place hosts: {type(error).__name__}: {error}")
            self._closing.wait()  # those that we have may go on working
        try:
            self._release()
        finally:
            self._disconnect()

    def _bury(self) -> None:
        ray = self._ray
        labels = {actor.outcome: label for label, actor in self._actors.items()}
        for outcome in ray.wait(list(labels), num_returns=len(labels), timeout=0)[0]:
            ray.kill(self._actors.pop(labels[outcome]).handle)
            try:
                problem = ray.get(outcome)
            except ray.exceptions.RayActorError as error:
                # Being lost is routine. Failing before it could run is not.
                problem = str(error) if getattr(error, "actor_init_failed", False) else None
            except ray.exceptions.RayError as error:
                problem = str(error)
            if problem:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                self._fail(f"a host that Ray placed has failed: {problem}")

    def _staff(self, command: str, count: int) -> None:
        if command == "server" and not self._per_server:
            count = 1  # it holds any number
        labels = [label for label, actor in self._actors.items() if actor.command == command]
        if len(labels) > count:
            self._shrink(labels, len(labels) - count)
        elif time.monotonic() >= self._retry_at:
            for _ in range(count - len(labels)):
                self._place(command)

    def _place(self, command: str) -> None:
        ray, label, tls = self._ray, secrets.token_hex(8), self._credentials.tls
        arguments = [command, f"--connect={self._reception.address}", f"--label={label}"]
        arguments += [f"--timeout={CALL_SECONDS}", *([f"--tls={tls.folder}"] if tls else [])]
        if command == "worker":
            arguments += ["--workers=1", "--no-servers"]
            options = _options(self._per_worker)
        elif self._per_server:
            options = _options(self._per_server)
        else:
            here = ray.get_runtime_context().get_node_id()
            pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(here, soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": pin}
        handle = self._actor_class.options(**options).remote()
        # As an argument, the token shows in neither a command line nor Ray's dashboard.
        self._actors[label] = _Actor(command, handle, handle.run.remote(arguments, self._token))

    def _shrink(self, labels: list[str], surplus: int) -> None:
        spare = self._runtime.call(partial(self._reception.dismiss, labels, surplus))
        for label, had_joined in spare.items():
            if had_joined:
                self._actors[label].command = None  # it cleans up and ends, and is then buried
            else:
                self._ray.kill(self._actors.pop(label).handle)

    def _release(self) -> None:
        joined = self._reception.labels_seen
        ending = [actor.outcome for label, actor in self._actors.items() if label in joined]
        self._ray.wait(ending, num_returns=len(ending), timeout=EXIT_SECONDS)
        while self._actors:
            self._ray.kill(self._actors.popitem()[1].handle)

    def _fail(self, problem: str) -> None:
        runtime, machine = self._runtime, self._runtime.machine

        def tell() -> None:
            if machine.queue.queued and not machine.fleet.workers:
                machine.fail_start(start_error(problem))
            elif not machine.queue.is_closed:
                runtime.effects.calls.append(partial(warnings.warn, problem, RuntimeWarning))

        runtime.post(tell)

    def _disconnect(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()


@dataclass
class _Actor:
    command: str | None  # None once it is dismissed
    handle: Any
    outcome: Any


class CoordinatorHost:
    """The actor. Its child inherits the GPUs and the thread limit that Ray has assigned."""

    def run(self, arguments: list[str], token: str) -> str | None:
        """Returns the host's last words if it fails."""
        env = {name: value for name, value in os.environ.items() if name not in (TOKEN_FILE, TLS)}
        command = [sys.executable, "-m", "coordinator", *arguments, f"--parent={os.getpid()}"]
        with tempfile.TemporaryFile() as errors:
            code = subprocess.call(command, env=env | {TOKEN: token}, stderr=errors)
            errors.seek(max(errors.tell() - TAIL_BYTES, 0))
            last_words = errors.read().decode(errors="replace").strip()
        return f"on {socket.gethostname()}: {last_words}" if code > 0 else None


def _import_ray() -> Any:
    require("ray", "RayCluster", "ray")
    import ray
    import ray.util.scheduling_strategies

    return ray


def _connect(ray: Any, address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address)
    finally:
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray puts in its own
            signal.signal(signal.SIGTERM, on_sigterm)


def _resources(name: str, given: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(given, Mapping) or not all(
        isinstance(kind, str) and isinstance(amount, int | float) and 0 <= amount < math.inf
        for kind, amount in given.items()
    ):
        raise ValueError(f"`{name}` must be like {{'CPU': 4, 'GPU': 1}}, not {given!r}")
    for kind in given:
        if kind not in ("CPU", "GPU") and (near := re.fullmatch("(?i)(?:num_)?([cg]pu)s?", kind)):
            raise ValueError(
                f"Ray would wait for a resource named {kind!r}; write {near[1].upper()!r}"
            )
    return {kind: amount for kind, amount in {"CPU": 1, **given}.items() if amount}


def _options(resources: Mapping[str, float]) -> dict[str, Any]:
    custom = dict(resources)
    cpus, gpus, memory = custom.pop("CPU", 0), custom.pop("GPU", 0), custom.pop("memory", None)
    return {"num_cpus": cpus, "num_gpus": gpus, "memory": memory, "resources": custom}
