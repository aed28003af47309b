"""Ray places the hosts: each is an actor that runs `coordinator worker` or `coordinator server`.

Closures, results and writes do not go through Ray. The hosts dial in like any others.
"""

import math
import re
from collections.abc import Mapping

from coordinator import checks
from coordinator.clusters.base import Cluster
from coordinator.clusters.ray_hosts import RayHosts
from workers.wire.transport.credentials import TlsChoice


class RayCluster(Cluster):
    """Runs on a Ray cluster, one of whose nodes this process must be on.

    Args:
        address: As for `ray.init`. Ignored if this process is already connected to Ray.
        resources_per_worker: Such as `{"CPU": 4, "GPU": 1}`. One CPU unless it says otherwise.
        resources_per_server: If given, Ray places the servers too. By default they stay on this
            node, so that losing another node never loses the model.
        port: The port to listen on, at this node's address; by default a free one.
        tls: As for `ListeningCluster`. Every node must have a folder at the same path.
    """

    def __init__(
        self,
        address: str = "auto",
        *,
        resources_per_worker: Mapping[str, float] | None = None,
        resources_per_server: Mapping[str, float] | None = None,
        port: int = 0,
        tls: TlsChoice = None,
    ) -> None:
        if address.startswith("ray://"):
            raise ValueError(
                "hosts cannot call back through Ray Client. Run the script on a node of the "
                "cluster, for instance with `ray job submit`."
            )
        per_worker = _resources("resources_per_worker", resources_per_worker or {})
        per_server = resources_per_server and _resources(
            "resources_per_server", resources_per_server
        )
        self._provider = RayHosts(address, per_worker, per_server, checks.count("port", port), tls)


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
