"""What every worker and host must have before it takes work, including those that join later."""

from coordinator.core.effects import Effects, Topic
from coordinator.core.fleet import Fleet
from coordinator.core.records import Host, Worker
from coordinator.core.servers.requests import Servers
from coordinator.core.staffing import Staffing
from workers.wire.protocol.base import Forget, Payload
from workers.wire.protocol.supervisor import ShareValue
from workers.wire.protocol.worker import Install


class Resources:
    """Owns the description of each handle's resource, and the latest of each shared value."""

    def __init__(
        self, effects: Effects, fleet: Fleet, staffing: Staffing, servers: Servers
    ) -> None:
        self._effects = effects
        self._fleet = fleet
        self._staffing = staffing
        self._servers = servers
        self._installs: dict[int, Install] = {}  # They are in order, as one may use an earlier one.
        self._shared: dict[int, ShareValue] = {}

    def install(self, install: Install) -> None:
        self._installs[install.handle] = install
        self._fleet.broadcast(install, prepares=True)

    def share(self, handle: int, value: Payload | None) -> int:
        """Give every host a new version of a shared value, and return the version's number."""
        version = self._shared[handle].version + 1 if handle in self._shared else 0
        self._shared[handle] = ShareValue(handle, version, value)
        for host in self._staffing.hosts:
            self._effects.send(host, self._shared[handle])
        return version

    def shared_values(self) -> dict[int, Payload | None]:
        return {handle: each.value for handle, each in self._shared.items()}

    def put_back(self, values: dict[int, Payload | None]) -> dict[int, int]:
        """Undo each `share` since `shared_values`. Returns the new versions, by handle."""
        return {
            handle: self.share(handle, value)
            for handle, value in values.items()
            if handle in self._shared and self._shared[handle].value is not value
        }

    def received(self, host: Host, handle: int, version: int) -> None:
        if handle in self._shared:
            host.versions[handle] = version
            self._supplied(host, handle)
            self._effects.changed.append(Topic.FLEET)

    def is_everywhere(self, handle: int, version: int) -> bool:
        hosts = reversed(self._staffing.hosts.values())  # The last to be sent it tends to be last.
        return all(host.versions.get(handle, -1) >= version for host in hosts)

    def forget(self, handle: int) -> None:
        if self._installs.pop(handle, None) is not None:
            self._fleet.broadcast(Forget(handle))
        if self._shared.pop(handle, None) is not None:
            for host in self._staffing.hosts.values():
                host.versions.pop(handle, None)
                self._supplied(host, handle)
                self._effects.send(host.id, Forget(handle))

    def welcome_host(self, host: Host) -> None:
        """The host gets no worker until it has the shared values, which may travel slowly."""
        host.versions, host.lacks = {}, set(self._shared)
        for shared in self._shared.values():
            self._effects.send(host.id, shared)

    def welcome_worker(self, worker: Worker) -> None:
        self._fleet.send(worker, self._servers.addresses())
        for install in self._installs.values():
            self._fleet.send(worker, install, prepares=True)

    def clear(self) -> None:
        self._installs.clear()
        self._shared.clear()

    def _supplied(self, host: Host, handle: int) -> None:
        if handle in host.lacks:
            host.lacks.remove(handle)
            self._staffing.consider(host)
