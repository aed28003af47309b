"""What every worker and host must have before it takes work, newcomers included."""

from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Host, Worker
from coordinator.core.servers import Servers
from workers.wire.messages import Forget, Install, Payload, Store


class Residents:
    def __init__(self, effects: Effects, fleet: Fleet, servers: Servers) -> None:
        self._effects = effects
        self._fleet = fleet
        self._servers = servers
        self._installs: dict[int, Install] = {}  # in creation order: one may use an earlier one
        self._stores: dict[int, Store] = {}

    def install(self, handle: int, resident: Payload) -> None:
        self._installs[handle] = Install(handle, resident)
        self._fleet.broadcast(self._installs[handle], prepares=True)

    def store(self, handle: int, value: Payload) -> int:
        """Give every host a new version of a shared value, and return its number."""
        version = self._stores[handle].version + 1 if handle in self._stores else 0
        self._stores[handle] = Store(handle, version, value)
        for host in self._fleet.hosts:
            self._effects.send(host, self._stores[handle])
        return version

    def stored(self, host: Host, handle: int, version: int) -> None:
        if handle in self._stores:
            host.stored[handle] = version
            self._supplied(host, handle)

    def is_everywhere(self, handle: int, version: int) -> bool:
        return all(host.stored.get(handle, -1) >= version for host in self._fleet.hosts.values())

    def forget(self, handle: int) -> None:
        if self._installs.pop(handle, None) is not None:
            self._fleet.broadcast(Forget(handle))
        if self._stores.pop(handle, None) is not None:
            for host in self._fleet.hosts.values():
                host.stored.pop(handle, None)
                self._supplied(host, handle)
                self._effects.send(host.id, Forget(handle))

    def welcome_host(self, host: Host) -> None:
        """It gets no worker until it has these, as they may travel slower than a `Spawn`."""
        host.stored, host.lacks = {}, set(self._stores)
        for store in self._stores.values():
            self._effects.send(host.id, store)

    def welcome_worker(self, worker: Worker) -> None:
        self._fleet.tell(worker, self._servers.directory())
        for install in self._installs.values():
            self._fleet.tell(worker, install, prepares=True)

    def clear(self) -> None:
        self._installs.clear()
        self._stores.clear()

    def _supplied(self, host: Host, handle: int) -> None:
        if handle in host.lacks:
            host.lacks.remove(handle)
            self._fleet.needs_placing = True
