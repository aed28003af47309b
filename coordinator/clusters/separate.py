"""Several hosts on this one machine, for `coordinator chaos --hosts` to take away."""

import math
import secrets

from coordinator.clusters.base import HostProvider
from coordinator.clusters.host_process import HostProcess
from coordinator.clusters.listener import Listener
from coordinator.runtime.loop import Runtime
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.tcp import Address

EXIT_SECONDS = 10.0  # Hosts get this long to end by themselves.


class SeparateHosts(HostProvider):
    """Runs each host as a real `coordinator worker` process, which connects over loopback."""

    def __init__(self, count: int) -> None:
        self.processes: list[HostProcess] = []
        self._count = count
        self._token = secrets.token_hex(32)

    def default_workers(self) -> int:
        return self._count

    def open(self, workers: int | None) -> None:
        self._workers_each = math.ceil((workers or 1) / self._count)
        self._listener = Listener(Address("127.0.0.1", 0), Credentials(self._token, tls=False))

    async def serve(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.call(self._listener.start, runtime)
        self._start(self._count)

    def resize(self, workers: int) -> None:
        self._runtime.call_soon(self._start, math.ceil(workers / self._workers_each))

    async def close(self) -> None:
        import anyio

        self._listener.close()
        with anyio.move_on_after(EXIT_SECONDS):
            while not all(each.has_ended() for each in self.processes):
                await anyio.sleep(0.01)
        while self.processes:
            self.processes.pop().close()

    def _start(self, count: int) -> None:
        arguments = ["worker", f"--connect={self._listener.address}", "--timeout=5", "--tls=off"]
        while len(self.processes) < count:
            command = [*arguments, f"--workers={self._workers_each}"]
            self.processes.append(HostProcess(command, self._token, hides_gpus=False))
