"""The `metrics` option. Figures are read only when Prometheus asks, so closures are not slowed."""

from collections import Counter
from collections.abc import Iterator
from http.server import ThreadingHTTPServer
from socket import AF_INET, AF_INET6
from socketserver import TCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.logs import log
from coordinator.runtime.loop import Runtime
from workers.wire.transport.tcp import Address

LOOPBACK = "127.0.0.1"
REQUEST_SECONDS = 10.0
MAX_CONNECTIONS = 16

_GAUGES = {
    "global_step": "How many steps have been applied.",
    "replicas": "Current copies of the replicated objects.",
    "generation": "How many cancel-alls there have been.",
    "queued": "Closures waiting for a worker.",
    "queued_bytes": "The size of the waiting closures' arguments.",
    "inflight": "Closures that workers have been given in this generation.",
    "draining": "Closures of an older generation that have yet to stop.",
}
_COUNTERS = {
    "scheduled": "Closures accepted.",
    "succeeded": "Closures that returned a value.",
    "failed": "Closures that failed.",
    "cancelled": "Closures that were cancelled.",
    "retried": "Attempts repeated because a worker was lost.",
    "workers_lost": "Workers that died, were killed or fell out of reach.",
}
_STATES = {
    "workers": ("starting", "idle", "busy", "stopping", "set aside"),
    "servers": ("starting", "serving", "catching up", "replica"),
}


class Metrics(Collector):
    def __init__(self, target: object) -> None:
        self._runtime: Runtime | None = None
        is_users = isinstance(target, CollectorRegistry)
        self._registry = target if isinstance(target, CollectorRegistry) else CollectorRegistry()
        try:
            self._registry.register(self)
        except ValueError:
            raise ValueError(
                "the `metrics` registry already has a coordinator's metrics; close that "
                "coordinator, or give this one a registry of its own"
            ) from None
        self._server = None if is_users else _Server(_address(target), self._registry)

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        if (server := self._server) is not None:
            runtime.poller.watch(server.socket, server.handle_request)
            log.info("metrics_served", host=server.server_address[0], port=server.server_address[1])

    def close(self) -> None:
        self._registry.unregister(self)
        if self._server is not None:
            self._server.server_close()

    def describe(self) -> Iterator[Metric]:
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"coordinator_{name}", meaning)

    def collect(self) -> Iterator[Metric]:
        if self._runtime is None:
            return
        now = self._runtime.read(self._runtime.core.statistics)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"coordinator_{name}", meaning, getattr(now, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"coordinator_{name}", meaning, getattr(now, name))
        for name, states in _STATES.items():
            family = GaugeMetricFamily(f"coordinator_{name}", "By state.", labels=["state"])
            counts = Counter(process.state for process in getattr(now, name))
            for state in states:
                family.add_metric([state], counts[state])
            yield family


class _Server(ThreadingHTTPServer):
    """Accepts on the coordinator's loop, as stopping `serve_forever` would wait for its poll."""

    timeout = 0

    def __init__(self, address: tuple[str, int], registry: CollectorRegistry) -> None:
        self.address_family = AF_INET6 if ":" in address[0] else AF_INET
        self._connections: set[object] = set()
        handler = type("Handler", (MetricsHandler.factory(registry),), {"timeout": REQUEST_SECONDS})
        try:
            super().__init__(address, handler)
        except OSError as error:
            problem = f"`metrics` cannot listen at {address[0]}:{address[1]}: {error.strerror}"
            raise OSError(error.errno, f"{problem}. Choose another address.") from None

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # This skips HTTPServer's reverse DNS look-up.

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # A scraper that hangs up is not the user's problem.


def _address(target: object) -> tuple[str, int]:
    remedy = "a port, 'HOST:PORT' or a prometheus_client registry"
    if isinstance(target, bool) or not isinstance(target, int | str):
        raise TypeError(f"`metrics` must be {remedy}, not {target!r}")
    try:
        host, port = Address.parse(str(target) if ":" in str(target) else f":{str(target).strip()}")
    except ValueError:
        raise ValueError(f"`metrics` must be {remedy}, not {target!r}") from None
    return host or LOOPBACK, port
