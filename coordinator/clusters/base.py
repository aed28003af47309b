"""The base classes of clusters, whose only job is to supply a coordinator with hosts."""

import os
from collections.abc import Callable

from coordinator.runtime.driver import Driver
from coordinator.runtime.loop import Runtime


def random_id() -> int:
    return int.from_bytes(os.urandom(7))


class HostProvider:
    """Starts or admits supervisors, and hands their connections to the runtime."""

    starts_at_once = False  # Whether a new coordinator waits until its workers exist.
    is_one_machine = False
    is_in_process = False  # Whether workers and servers are threads of the user's process.
    assigns_gpus = False  # Whether the cluster itself gives each worker its own GPUs.
    host_timeout: float | None = None  # If set, it replaces `start_timeout` while no host is there.
    driver = Driver()

    def default_workers(self) -> int | None:
        """How many workers to use if the user does not say. None means all that hosts offer."""
        return None

    def default_seed(self) -> int:
        return random_id()

    def open(self, workers: int | None) -> None:
        """This runs on the user's thread before the loop starts, so its errors reach the user."""

    async def serve(self, runtime: Runtime) -> None:
        """Pass links to `runtime.connections`, until cancelled."""

    def resize(self, workers: int) -> None:
        """This is called from any thread, and must not wait."""

    async def close(self) -> None:
        """This is called after every connection has been closed. It must leave nothing behind."""


# `coordinator run` and `chaos` put a factory here, for the coordinators that have no cluster.
stand_ins: list[Callable[[], HostProvider]] = []


class Cluster:
    """The public face of a `HostProvider`, which keeps the provider's methods out of the API."""

    _provider: HostProvider


def provider_of(cluster: Cluster) -> HostProvider:
    return cluster._provider  # noqa: SLF001
