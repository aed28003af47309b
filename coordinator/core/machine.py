"""The core as one state machine: events go in, `advance` follows, and `effects` come out."""

import itertools
import math
from collections.abc import Callable
from logging import WARNING

from coordinator.core.closure import FAILED, Closure
from coordinator.core.dispatch import Dispatcher
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet, Host, Worker
from coordinator.core.losses import Losses
from coordinator.core.queue import ClosureQueue
from coordinator.core.residents import Residents
from coordinator.core.servers import Server, Servers
from coordinator.core.settings import Settings
from coordinator.core.stalls import Stalls
from workers.cancellation import CancellationManager
from workers.wire import failures
from workers.wire.messages import (
    Exited,
    Failure,
    Fenced,
    Flushed,
    Kill,
    Leaving,
    Listening,
    Message,
    Offer,
    Prepared,
    Ran,
    Reply,
    Sealed,
    Spawned,
    Stored,
    Timing,
    Warn,
)

TICK_SECONDS = 0.25  # at the longest


class Machine:
    def __init__(
        self,
        settings: Settings,
        effects: Effects,
        new_manager: Callable[[], CancellationManager] = CancellationManager,
    ) -> None:
        self.settings = settings
        self.effects = effects
        self.ids = itertools.count(1)
        self.queue = ClosureQueue(
            effects, settings.max_queued, settings.max_queued_bytes, new_manager
        )
        self.fleet = Fleet(effects, settings, self.ids, self.fail_start)
        self.servers = Servers(effects, settings, self.ids, self.fleet, self.queue)
        self.residents = Residents(effects, self.fleet, self.servers)
        self.dispatcher = Dispatcher(effects, settings, self.queue, self.fleet)
        self.losses = Losses(effects, self.queue, self.fleet, self.servers, self.dispatcher)
        self.is_finished = False
        self._stopped_generation = self._generation_fence = 0
        self._stalls = Stalls(effects, settings, self.queue, self.fleet, self.fail_start)
        self._abandon_at = math.inf

    # Events

    def receive(self, peer: int, message: Message, now: float) -> None:
        if (worker := self.fleet.workers.get(peer)) is not None:
            if worker.is_connected:
                self._from_worker(worker, message, now)
        elif (host := self.fleet.hosts.get(peer)) is not None:
            host.last_heard = now
            self._from_host(host, message, now)
        elif (server := self.servers.by_id.get(peer)) is not None:
            self._from_server(server, message, now)
        elif isinstance(message, Offer) and peer in self.fleet.absent:
            self._returned(self.fleet.absent.pop(peer), message, now)
        elif isinstance(message, Offer):
            self._offered(Host(peer, message, now))

    def expects(self, peer: int) -> bool:
        """Whether a worker or server of this id may connect."""
        if (worker := self.fleet.workers.get(peer)) is not None:
            return worker.state == "starting" and not worker.is_connected
        return peer in self.servers.by_id and not self.servers.by_id[peer].is_connected

    def awaits_host(self, peer: int) -> bool:
        return peer in self.fleet.absent

    def connected(self, peer: int) -> None:
        if (worker := self.fleet.workers.get(peer)) is not None:
            self.fleet.connected(worker)
            self.residents.welcome_worker(worker)
        else:
            self.servers.connected(self.servers.by_id[peer])

    def refuse(self, peer: int, cause: str) -> None:
        """The runtime cannot take the connection of a new worker or server."""
        if (worker := self.fleet.workers.get(peer)) is not None:
            worker.refusal = cause
            self.fleet.kill(worker, cause)
        elif (server := self.servers.by_id.get(peer)) is not None:
            self.servers.lose(server, cause)

    def disconnected(self, peer: int, now: float) -> None:
        if (worker := self.fleet.workers.get(peer)) is not None:
            self.fleet.disconnected(worker, now)
        elif (host := self.fleet.hosts.get(peer)) is not None:
            self._lose_host(host, "lost its supervisor", now, may_return=host.offer.is_remote)
        elif (server := self.servers.by_id.get(peer)) is not None:
            self.servers.disconnected(server, now)

    def give_up_host(self, peer: int, now: float) -> None:
        """It is known that nothing is left of this host's processes."""
        if (host := self.fleet.hosts.get(peer) or self.fleet.absent.get(peer)) is not None:
            self._lose_host(host, "lost its supervisor", now)

    def fail_start(self, failure: Failure) -> None:
        if not self.queue.is_closed:
            self.queue.cancel_all(failure, settle_as=FAILED)

    def resize(self, workers: int, now: float) -> None:
        if not self.queue.is_closed:
            self.fleet.resize(workers, now)

    def close(self, now: float) -> None:
        if not self.queue.is_closed:
            self.queue.close()
            self.fleet.resize(0, now)
            # One grace for closures, one for `per_worker` clean-up, and time to miss a host.
            limit = 2 * self.settings.grace + self.settings.heartbeat_timeout
            self._abandon_at = self.effects.tick_by(now + limit)

    def abandon(self) -> None:
        """Finish now. The runtime hangs up on every host, which then kills what it has."""
        self.queue.close()
        for closure in self._attempts():
            if not closure.is_settled:
                self.queue.mark_cancelled(closure)
        self._close_servers()
        for worker in self.fleet.workers.values():
            worker.closures = []
        self.fleet.absent.clear()
        for held in (self.fleet.workers, self.fleet.idle, self.fleet.hosts, self.residents):
            held.clear()
        self.losses.unconfirmed.clear()
        self.dispatcher.gangs.waiting.clear()
        self.queue.is_recovering, self.is_finished = False, True

    def withdraw(self, closure: Closure) -> None:
        """Repair the books after an exception, such as Ctrl-C, broke into a submission."""
        for worker in self.fleet.workers.values():
            if closure in worker.closures:
                worker.closures, worker.is_connected = [], False
                self.effects.hang_up(worker.id)  # it may have had half a frame
                self.fleet.kill(worker, "was killed because a send to it was interrupted")
        self.queue.withdraw(closure, self._attempts())

    # Consequences

    def advance(self, now: float, has_listened: bool = True) -> None:
        """Draw every conclusion that the events so far allow.

        `now` leaves out the time for which this process was paused, as it heard nobody then.
        A deadline passes only if the caller `has_listened`: the answer may be waiting unread.
        """
        if self.is_finished:
            return
        queue = self.queue
        if has_listened and now >= self.effects.deadline:
            self._tick(now)
        if self.losses.unconfirmed:
            self.losses.resolve(now)
        if self.fleet.needs_placing:
            self.fleet.place(now)
        self.dispatcher.dispatch(now)
        if queue.is_recovering:
            self._recover(now)
        if queue.just_settled:
            self.servers.release_settled(now)
        if queue.is_closed:
            self._finish(now)

    def _recover(self, now: float) -> None:
        queue = self.queue
        if queue.is_winding_down:
            if queue.queued or queue.inflight:
                return
            queue.cancel_all()
        if queue.generation != self._stopped_generation:
            self._stopped_generation = queue.generation
            self.dispatcher.stop_all(now)
            self._generation_fence = self.servers.fence(now)
        is_quiet = not queue.draining and self.servers.have_confirmed(self._generation_fence)
        if is_quiet and queue.cancellation_manager.is_cancelled:
            queue.renew()

    def _finish(self, now: float) -> None:
        if not self.fleet.workers:
            self._close_servers()
        is_empty = not any(host.processes for host in self.fleet.hosts.values())
        if is_empty or now >= self._abandon_at:
            self.abandon()

    def _tick(self, now: float) -> None:
        limit = self.settings.heartbeat_timeout
        # A pause of this process counts against others up to the next tick, so ticks are frequent.
        self.effects.deadline = now + min(TICK_SECONDS, limit / 5, self.settings.server_timeout / 5)
        self.effects.is_due(self._abandon_at, now)
        for host in [*self.fleet.hosts.values(), *self.fleet.absent.values()]:
            if self.effects.is_due(host.last_heard + limit, now):
                self._lose_host(host, f"was on a host that was silent for {limit:g} s", now)
        self.servers.tick(now)
        self.dispatcher.tick(now)
        self.fleet.tick(now)
        self._stalls.tick(now)

    # Messages

    def _from_worker(self, worker: Worker, message: Message, now: float) -> None:
        match message:
            case Ran():
                self.dispatcher.ran(worker, message, now)
            case Prepared(failure):
                self.fleet.prepared(worker, failure, now)
            case Warn(text):
                self.effects.warn(text)
            case _:
                self.dispatcher.heard(worker, message)

    def _from_host(self, host: Host, message: Message, now: float) -> None:
        workers, servers = self.fleet.workers, self.servers.by_id
        match message:
            case Sealed(id, claim) if id in workers:
                self.dispatcher.sealed(workers[id], claim, now)
            case Spawned(id, pid) if (process := workers.get(id) or servers.get(id)) is not None:
                process.pid = pid
            case Timing(id) if id in workers:
                self.dispatcher.retime(workers[id], message, now)
            case Flushed(id):
                host.processes.discard(id)
            case Exited(id):
                if id in workers:
                    self.losses.exited(workers[id], message, now)
                elif id in servers:
                    self.servers.lose(servers[id], message.cause)
            case Stored(handle, version):
                self.residents.stored(host, handle, version)
            case Leaving():
                host.is_leaving = True
                self.effects.note("host_leaving", host=host.offer.host)
                for worker in list(workers.values()):
                    if worker.host is host:
                        self.fleet.retire(worker, now)

    def _from_server(self, server: Server, message: Message, now: float) -> None:
        match message:
            case Reply():
                self.servers.replied(server, message)
            case Fenced(number):
                self.servers.fenced(server, number, now)
            case Listening(address):
                self.servers.listening(server, address)

    def _offered(self, host: Host) -> None:
        if (failure := host.offer.failure) is not None:
            self.effects.hang_up(host.id)
            problem = f"host {host.offer.host} could not start: {failures.summary(failure)}"
            self.fleet.cannot_use(host, problem, failure)
            return
        self.fleet.hosts[host.id], self.fleet.needs_placing = host, True
        self.effects.note("host_joined", host=host.offer.host, workers=host.offer.workers)
        self.residents.welcome_host(host)
        self.servers.place()

    def _returned(self, host: Host, offer: Offer, now: float) -> None:
        for id in sorted(host.processes.difference(offer.servers)):
            if id in self.servers.by_id:
                self.servers.lose(self.servers.by_id[id], "died while its host was out of reach")
        for id in offer.servers:
            if id not in self.servers.by_id:
                self.effects.send(host.id, Kill(id, "was given up"))
        host.processes, host.last_heard = set(offer.servers), now
        self._offered(host)

    def _lose_host(self, host: Host, cause: str, now: float, *, may_return: bool = False) -> None:
        """Its workers are lost at once. If it `may_return`, its servers are kept for it."""
        fleet, servers = self.fleet, self.servers
        if fleet.hosts.pop(host.id, None) and (host.processes or not host.is_leaving):
            self.effects.note("host_lost", WARNING, host=host.offer.host)
        fleet.absent.pop(host.id, None)
        its_servers = [each for each in servers.by_id.values() if each.host is host]
        if may_return and any(server.has_connected for server in its_servers):
            fleet.absent[host.id], host.last_heard = host, now
            self.effects.tick_by(now + self.settings.heartbeat_timeout)
        else:
            self.effects.hang_up(host.id)
        for server in its_servers:
            if not server.has_connected:
                servers.place_again(server)
            elif host.id not in fleet.absent:
                servers.lose(server, cause)
        for worker in [each for each in fleet.workers.values() if each.host is host]:
            self.losses.out_of_reach(worker, cause, now)

    def _close_servers(self) -> None:
        for server in list(self.servers.by_id.values()):
            self.servers.lose(server, "was closed with the coordinator", on_purpose=True)

    def _attempts(self) -> list[Closure]:
        workers = [*self.fleet.workers.values(), *(loss.worker for loss in self.losses.unconfirmed)]
        running = [closure for worker in workers for closure in worker.closures]
        return [*running, *self.dispatcher.gangs.waiting]
