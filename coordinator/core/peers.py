"""What the core makes of its peers: hosts, workers and servers that connect, speak and vanish."""

from collections.abc import Iterator
from functools import partial
from logging import WARNING

from coordinator.core.dispatch import Dispatcher
from coordinator.core.effects import Pending
from coordinator.core.losses import Losses
from coordinator.core.records import Host, Worker
from coordinator.core.resources import Resources
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.cuts import Cuts
from coordinator.core.servers.requests import Server
from coordinator.core.servers.router import Router
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing
from workers.wire.protocol.base import Message, Reply, Request, Unreachable
from workers.wire.protocol.server import Fenced, Listening
from workers.wire.protocol.supervisor import (
    BatchClosed,
    Exited,
    Flushed,
    Kill,
    Leaving,
    Offer,
    Spawned,
    Timing,
    ValueReceived,
)
from workers.wire.protocol.worker import BatchResult, Prepared, Report, Warn
from workers.wire.serialization import failures


class PeerEvents:
    """The core's way in for the network. It passes each event to the part that it concerns.

    It also owns the hosts that are *absent*: those whose connection has broken, and whose servers
    are kept for `heartbeat_timeout` in case they dial again. A current replica is kept for longer,
    unless its host is known to be dead. `Outages` ends that wait.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        ids: Iterator[int],
        staffing: Staffing,
        router: Router,
        resources: Resources,
        dispatcher: Dispatcher,
        losses: Losses,
    ) -> None:
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._fleet = scheduler.fleet
        self._heartbeat_timeout = settings.heartbeat_timeout
        self._ids = ids
        self._staffing = staffing
        self._servers, self._replicas = router.servers, router.replicas
        self._resources = resources
        self._dispatcher = dispatcher
        self._losses = losses
        self._cuts = Cuts(scheduler, settings, staffing, router)
        self._absent: dict[int, Host] = {}

    # Connections

    def new_host_id(self) -> int:
        return next(self._ids)

    def expects(self, peer: int) -> bool:
        """Whether a connection is wanted from this worker, server or absent host."""
        if (worker := self._fleet.workers.get(peer)) is not None:
            return worker.state == "starting" and not worker.is_connected
        if (server := self._servers.by_id.get(peer)) is not None:
            return not server.is_connected
        return peer in self._absent

    def connected(self, peer: int) -> None:
        if (worker := self._fleet.workers.get(peer)) is not None:
            self._fleet.connected(worker)
            self._replicas.welcome(worker)
            self._resources.welcome_worker(worker)
        else:
            self._servers.connected(self._servers.by_id[peer])

    def refuse(self, peer: int, cause: str) -> None:
        """The runtime cannot take the connection of a new worker or server."""
        if (worker := self._fleet.workers.get(peer)) is not None:
            worker.refusal = cause
            self._fleet.kill(worker, cause)
        elif (server := self._servers.by_id.get(peer)) is not None:
            self._servers.lose(server, cause)

    def is_worker(self, peer: int) -> bool:
        return peer in self._fleet.workers

    def disconnected(self, peer: int) -> None:
        if (worker := self._fleet.workers.get(peer)) is not None:
            self._fleet.disconnected(worker)
        elif (host := self._staffing.hosts.get(peer)) is not None:
            self._lose_host(host, "lost its supervisor", may_return=host.offer.is_remote)
        elif (server := self._servers.by_id.get(peer)) is not None:
            self._servers.disconnected(server)

    def give_up_host(self, peer: int) -> None:
        """It is known that nothing is left of this host's processes."""
        if (host := self._staffing.hosts.get(peer) or self._absent.get(peer)) is not None:
            self._lose_host(host, "lost its supervisor")

    def note_hang_up(self, peer: int, has_hung_up: bool = True) -> None:
        """The host's process seems to have ended. Unless it dials again, its replica is dead."""
        if (host := self._staffing.hosts.get(peer) or self._absent.get(peer)) is not None:
            host.has_hung_up = has_hung_up

    def dismiss_host(self, peer: int) -> bool:
        """Give the host nothing more, and return true, if nothing on it is needed."""
        if (host := self._staffing.hosts.get(peer)) is None:
            return False
        members = self._replicas.members
        if not host.workers and any(each.host is not host for each in self._replicas.counted):
            for replica in [each for each in members.all if each.host is host]:
                host.is_leaving = True
                members.replace(replica, "has left with its host")
        if host.processes:
            return False
        self._from_host(host, Leaving())
        return True

    # Messages

    def receive(self, peer: int, message: Message) -> None:
        if (worker := self._fleet.workers.get(peer)) is not None:
            if worker.is_connected:
                self._from_worker(worker, message)
        elif (host := self._staffing.hosts.get(peer)) is not None:
            host.last_heard = self._timers.now
            if host.is_suspected:
                self._replicas.suspicions.trust(host)
            self._from_host(host, message)
        elif (server := self._servers.by_id.get(peer)) is not None:
            self._from_server(server, message)
        elif isinstance(message, Offer) and peer in self._absent:
            self._on_return(self._absent.pop(peer), message)
        elif isinstance(message, Offer):
            self._on_offer(Host(peer, message, self._timers.now))

    def ask_host(self, host: Host, request: Request) -> Pending:
        """If the host is lost first, the reply has neither a value nor a failure."""
        request.number = next(self._ids)
        self._effects.send(host.id, request)
        return host.requests.setdefault(request.number, Pending(request))

    def _from_worker(self, worker: Worker, message: Message) -> None:
        match message:
            case BatchResult():
                self._servers.edits += message.has_written
                self._dispatcher.on_result(worker, message)
            case Report():
                self._dispatcher.on_report(worker, message)
            case Prepared(failure):
                self._fleet.prepared(worker, failure)
            case Warn(text, is_for_log):
                (self._effects.notice if is_for_log else self._effects.warn)(text)
            case Unreachable():
                self._cuts.report(worker.host, None, message)
            case _ if worker.closures:
                worker.closures[0].placement.receive(message)

    def _from_host(self, host: Host, message: Message) -> None:
        workers, servers = self._fleet.workers, self._servers.by_id
        match message:
            case BatchClosed(id, claim) if id in workers:
                self._dispatcher.on_batch_closed(workers[id], claim)
            case Timing(id) if id in workers:
                self._dispatcher.on_timing(workers[id], message)
            case Spawned(id, pid) if id in workers:
                self._staffing.launched(workers[id], pid)
            case Spawned(id, pid) if id in servers:
                servers[id].pid = pid
            case Exited(id) if id in workers:
                self._losses.exited(workers[id], message)
            case Exited(id) if id in servers:
                self._servers.lose(servers[id], message.cause)
            case Flushed(id):
                host.processes.discard(id)
                self._servers.has_news |= host.is_leaving
            case ValueReceived(handle, version):
                self._resources.received(host, handle, version)
            case Reply(number) if number in host.requests:
                self._effects.answer(host.requests.pop(number), message)
            case Leaving():
                host.is_leaving = True
                self._effects.log("host_leaving", host=host.offer.host)
                for worker in host.workers.values():
                    self._fleet.retire(worker)
                self._servers.place()

    def _from_server(self, server: Server, message: Message) -> None:
        match message:
            case Reply():
                self._servers.replied(server, message)
            case Fenced(number):
                self._servers.fenced(server, number)
            case Listening(address):
                self._servers.listening(server, address)
            case Unreachable() if server.host is not None:
                self._cuts.report(server.host, server, message)

    # A host's coming and going

    def _on_offer(self, host: Host) -> None:
        if (failure := host.offer.failure) is not None:
            self._effects.hang_up(host.id)
            problem = f"host {host.offer.host} could not start: {failures.summary(failure)}"
            self._staffing.cannot_use(host, problem, failure)
            return
        self._effects.log("host_joined", host=host.offer.host, workers=host.offer.workers)
        self._staffing.add_host(host)
        self._resources.welcome_host(host)
        self._replicas.suspicions.welcome(host)
        self._servers.place()
        self._check_silence(host)

    def _on_return(self, host: Host, offer: Offer) -> None:
        servers = self._servers.by_id
        for id in sorted(host.processes.difference(offer.servers) & servers.keys()):
            self._servers.lose(servers[id], "died while its host was out of reach")
        for id in offer.servers:
            if id not in servers:
                self._effects.send(host.id, Kill(id, "was given up"))
        host.processes, host.last_heard = set(offer.servers), self._timers.now
        host.has_hung_up = False
        self._on_offer(host)

    def _check_silence(self, host: Host) -> None:
        """A message only notes its time. The timer then finds that it should wait longer."""
        host.silence.stop()
        limit = self._heartbeat_timeout
        if (deadline := host.last_heard + limit) > self._timers.now:
            host.silence = self._timers.at(deadline, partial(self._check_silence, host))
            return
        cause, is_kept = f"was on a host that was silent for {limit:g} s", False
        if host.offer.is_remote and not host.has_hung_up:
            for server in self._servers_on(host):
                if self._replicas.is_worth_keeping(server):
                    is_kept = True
                elif server.has_connected:
                    self._servers.lose(server, cause)
        if is_kept and host.id not in self._absent:
            self._effects.hang_up(host.id)
        self._lose_host(host, cause, may_return=is_kept)
        if is_kept:
            self._check_silence(host)

    def _servers_on(self, host: Host) -> list[Server]:
        return [each for each in self._servers.by_id.values() if each.host is host]

    def _lose_host(self, host: Host, cause: str, *, may_return: bool = False) -> None:
        """Its workers are lost at once. If it `may_return`, its servers are kept for it."""
        if self._absent.pop(host.id, None) is None:
            self._staffing.remove_host(host)
            if host.processes or not host.is_leaving:
                self._effects.log("host_lost", WARNING, host=host.offer.host)
        its_servers = self._servers_on(host)
        if may_return and any(server.has_connected for server in its_servers):
            self._absent[host.id], host.last_heard = host, self._timers.now
        else:
            host.silence.stop()
            self._effects.hang_up(host.id)
        for server in its_servers:
            if not server.has_connected:
                self._servers.place_again(server)
            elif host.id not in self._absent:
                self._servers.lose(server, cause)
        for worker in list(host.workers.values()):
            self._losses.out_of_reach(worker, cause)
        while host.requests:
            number, pending = host.requests.popitem()
            self._effects.answer(pending, Reply(number))
