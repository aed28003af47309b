"""Hosts that something else starts, and that dial in."""

import os
from functools import partial
from typing import TYPE_CHECKING, Self

from coordinator.clusters.base import Cluster
from coordinator.clusters.reception import Reception
from coordinator.clusters.spec import find_spec
from workers.wire.credentials import Credentials
from workers.wire.tcp import Address

if TYPE_CHECKING:
    from coordinator.runtime.loop import Runtime

PathLike = str | os.PathLike[str]


class ListeningCluster(Cluster):
    """Waits for `coordinator worker` and `coordinator server`, which may come and go at any time.

    Whoever has the token can run code in this process and on every host.

    Args:
        address: "HOST:PORT" to listen on. With no host it is every interface, and with port 0
            a free port, which `address` gives once the coordinator is open.
        token, token_file: The shared secret; by default COORDINATOR_TOKEN or
            COORDINATOR_TOKEN_FILE.
        tls: A folder with tls.crt, tls.key and, unless self-signed, ca.crt; by default
            COORDINATOR_TLS. Without one nothing is encrypted.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        token_file: PathLike | None = None,
        tls: PathLike | None = None,
    ) -> None:
        self._address = Address.parse(address)
        self._credentials = Credentials(token, token_file, tls)
        self._is_open = False

    @classmethod
    def from_environment(
        cls,
        spec: PathLike | None = None,
        *,
        token: str | None = None,
        token_file: PathLike | None = None,
        tls: PathLike | None = None,
    ) -> Self:
        """Listen where COORDINATOR_ADDRESS, TF_CONFIG or Slurm will have the hosts call.

        `spec` is a file in TF_CONFIG's form, to go by instead.
        """
        found = find_spec(spec)
        found.check_task("chief")
        address = found.coordinator
        # The name that hosts call may be a service's, and not one that this machine can bind.
        if found.source == "Slurm" or not address.is_loopback:
            address = Address("", address.port)
        return cls(str(address), token=token, token_file=token_file, tls=tls)

    @property
    def address(self) -> str:
        """Where it listens, as "HOST:PORT"."""
        if not self._address.port:
            raise RuntimeError("port 0 becomes a real port when a coordinator opens this cluster")
        return str(self._address)

    def _open(self, workers: int | None) -> None:
        if self._is_open:
            raise RuntimeError("this cluster serves another coordinator; make one for each")
        self._reception = Reception(self._address, self._credentials)
        self._address, self._is_open = self._reception.address, True

    async def _serve(self, runtime: "Runtime") -> None:
        runtime.call(partial(self._reception.start, runtime))

    async def _aclose(self) -> None:
        self._reception.close()
        self._is_open = False
