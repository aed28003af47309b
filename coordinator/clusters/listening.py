"""A cluster whose hosts are started by someone else, and connect to the coordinator."""

import os
from typing import Self

from coordinator.clusters.base import Cluster, HostProvider
from coordinator.clusters.listener import Listener
from coordinator.clusters.spec import find_spec
from coordinator.runtime.loop import Runtime
from workers.wire.transport.credentials import Credentials, TlsChoice
from workers.wire.transport.tcp import Address

PathLike = str | os.PathLike[str]


class ListeningCluster(Cluster):
    """Waits for `coordinator worker` and `coordinator server`, which may come and go at any time.

    Whoever has the token can run code in this process and on every host.

    Args:
        address: "HOST:PORT" to listen on. With no host it is every interface, and with port 0
            a free port, which `address` gives once the coordinator is open.
        token, token_file: The shared secret; by default COORDINATOR_TOKEN or
            COORDINATOR_TOKEN_FILE.
        tls: False turns encryption off, for a network that you trust. A folder with tls.crt,
            tls.key and, unless self-signed, ca.crt has those checked too. By default
            COORDINATOR_TLS, or else encryption that needs only the token.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        token_file: PathLike | None = None,
        tls: TlsChoice = None,
    ) -> None:
        self._provider = self._hosts = _DiallingHosts(
            Address.parse(address), Credentials(token, token_file, tls)
        )

    @classmethod
    def from_environment(
        cls,
        spec: PathLike | None = None,
        *,
        token: str | None = None,
        token_file: PathLike | None = None,
        tls: TlsChoice = None,
    ) -> Self:
        """Listen where COORDINATOR_ADDRESS, TF_CONFIG or Slurm will have the hosts call.

        `spec` names a file in TF_CONFIG's format, which is used instead of the environment.
        """
        found = find_spec(spec)
        found.check_task("chief")
        address = found.coordinator
        # Hosts may dial a name, such as a Kubernetes service's, that this machine cannot bind.
        if found.source == "Slurm" or not address.is_loopback:
            address = Address("", address.port)
        return cls(str(address), token=token, token_file=token_file, tls=tls)

    @property
    def address(self) -> str:
        """Where it listens, as "HOST:PORT"."""
        if not self._hosts.address.port:
            raise RuntimeError("port 0 becomes a real port when a coordinator opens this cluster")
        return str(self._hosts.address)


class _DiallingHosts(HostProvider):
    assigns_gpus = True

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = address
        self._credentials = credentials
        self._is_open = False

    def open(self, workers: int | None) -> None:
        if self._is_open:
            raise RuntimeError("this cluster serves another coordinator; make one for each")
        self._listener = Listener(self.address, self._credentials)
        self.address, self._is_open = self._listener.address, True

    async def serve(self, runtime: Runtime) -> None:
        runtime.call(self._listener.start, runtime)

    async def close(self) -> None:
        self._listener.close()
        self._is_open = False
