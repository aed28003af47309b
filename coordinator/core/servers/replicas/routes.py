"""Which replica each worker reads from and contributes to."""

from coordinator.core.fleet import Fleet
from coordinator.core.records import Host, Worker
from coordinator.core.servers.replicas.members import Replica, machine_of
from workers.wire.protocol.worker import Address, UseReplica


class Routes:
    """A worker uses the replica on its own machine. Failing that, it uses one within reach."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._usable: list[Replica] = []
        self._by_machine: dict[object, Replica] = {}
        self._told: dict[int, Replica] = {}
        self._lineage = 0

    def update(self, usable: list[Replica], version: int) -> None:
        """With none that is usable, the workers wait where they are."""
        if usable and usable != self._usable:
            self._usable = usable
            self._by_machine = {machine_of(each.host): each for each in usable}
            self._told = {id: each for id, each in self._told.items() if id in self._fleet.workers}
            for worker in self._fleet.workers.values():
                self.tell(worker, version)

    def review(self, host: Host, version: int) -> None:
        """What the host can reach has changed."""
        for worker in host.workers.values():
            self.tell(worker, version)

    def tell(self, worker: Worker, version: int) -> None:
        if not (self._usable and worker.is_connected):
            return
        replica = self._by_machine.get(machine_of(worker.host))
        if replica is None:
            cut_from = worker.host.cut_from
            near = [each for each in self._usable if each.host not in cut_from] or self._usable
            staying = [each for each in near if not each.host.is_leaving] or near
            replica = staying[worker.seat.index % len(staying)]
        if self._told.get(worker.id) is not replica:
            self._told[worker.id] = replica
            address = Address(replica.server.id, replica.address, self._lineage)
            self._fleet.send(worker, UseReplica(address, version))

    def replica_of(self, worker: Worker) -> Replica | None:
        return self._told.get(worker.id)

    def has_own(self, worker: Worker) -> bool:
        return machine_of(worker.host) in self._by_machine

    def lose_all(self) -> None:
        self._usable, self._by_machine, self._told = [], {}, {}
        self._lineage += 1
        self._fleet.broadcast(UseReplica(None, 0))
