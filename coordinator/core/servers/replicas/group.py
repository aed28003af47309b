"""All the replicas together, which the rest of the core asks as if they were one server.

Requests take their turns in one queue, as they would on a server. Only what changes nothing goes
past it: adding up a step, and writing the files of a save.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from logging import WARNING

from coordinator.core.effects import Pending
from coordinator.core.records import Host, Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.directory import Directory
from coordinator.core.servers.replicas.exchanges import Exchanges, Reduction
from coordinator.core.servers.replicas.jobs import Jobs, Loading
from coordinator.core.servers.replicas.log import Log
from coordinator.core.servers.replicas.members import Members, Replica, machine_of
from coordinator.core.servers.replicas.outages import Outages
from coordinator.core.servers.replicas.routes import Routes
from coordinator.core.servers.replicas.suspicions import Suspicions
from coordinator.core.servers.requests import Server, Servers
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing
from coordinator.core.timers import NO_TIMER
from coordinator.core.watchdog import WARN_SECONDS
from workers.common.errors import MissingDevice, ServerLost
from workers.wire.protocol.base import Reply, Request
from workers.wire.protocol.replicas import Change
from workers.wire.protocol.server import Capture, Commit, Create, Drop, Invoke, ReadPiece, WriteFile
from workers.wire.protocol.steps import ApplyStep, DiscardSteps, PrepareStep
from workers.wire.serialization import failures

Poll = Callable[[], Reply | None]  # It gives a request's reply, once there is one.

BUILD_TRIES = 5  # They are limited, since building the object may be what ends its servers.

_LOST = "the last current replica was lost. Restore a checkpoint to bring its objects back."


class Replicas:
    """Owns the requests for replicated objects. No replica is started before the first of them."""

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        servers: Servers,
        staffing: Staffing,
        directory: Directory,
    ) -> None:
        self.members = Members(scheduler, servers, staffing, directory)
        self.exchanges = Exchanges(servers, self.members)
        self.jobs = Jobs(servers, self.members)
        self.suspicions = Suspicions(scheduler, settings, servers, staffing)
        self.outages = Outages(scheduler, settings, self.members)
        self.objects: set[int] = set()
        self.is_in_use = False
        self._log = Log(scheduler, servers, self.members, directory)
        self._routes = Routes(scheduler.fleet)
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._fleet = scheduler.fleet
        self._settings = settings
        self._warn_of_wait = staffing.warn_unless_hosts_are_due
        self._servers = servers
        self._directory = directory
        self._queue: deque[Pending] = deque()
        self._poll: Poll | None = None  # For the first in the queue, once it has begun.
        self._beside: dict[Pending, Poll] = {}  # Those that do not queue.
        self._lost_builds = 0
        self._host_deadline = self._host_warning = NO_TIMER

    @property
    def counted(self) -> list[Replica]:
        """The current replicas. One that came too late for the step in hand is about to lag."""
        exchange = self.exchanges.open
        members = exchange.members if exchange else {}
        return [each for each in self.members.ready if each in members or not members]

    @property
    def is_threatened(self) -> bool:
        return bool(self.objects) and all(each.host.is_leaving for each in self.counted)

    def groups(self) -> list[list[int]]:
        """The workers that a step should be planned for, grouped by the replica that each uses.

        There are none if no replicas have anything to exchange.
        """
        groups: dict[Replica, list[int]] = {each: [] for each in self.counted}
        if len(groups) < 2:
            return []
        self.exchanges.expect_steps()
        for worker in self._fleet.workers.values():
            is_fit = worker.was_ready and worker.takes_work
            replica = self._routes.replica_of(worker)
            if is_fit and replica in groups and not self.awaits_replica(worker):
                groups[replica].append(worker.id)
        return [each for each in groups.values() if each]

    def awaits_replica(self, worker: Worker) -> bool:
        """Whether its machine is catching up, so that weights and gradients would cross links."""
        seat = self.members.seats.get(machine_of(worker.host))
        if seat is None or seat.is_barred or seat.is_cut_off:
            return False
        return not self._routes.has_own(worker)

    def is_worth_keeping(self, server: Server) -> bool:
        """Whether a server that is out of reach is a replica that could still carry on alone."""
        replica = self.members.by_server.get(server.id)
        return bool(self.objects) and replica is not None and replica.is_current

    # Requests

    def ask(self, request: Request) -> Pending:
        if not self.is_in_use:
            self._timers.after(self._settings.heartbeat_timeout, self._call_roll)
            self.suspicions.begin()
        pending, self.is_in_use = Pending(request), True
        self._servers.note_news()
        if isinstance(request, PrepareStep):
            self.exchanges.open = exchange = Reduction(request.round)
            self._beside[pending] = partial(self._prepare, exchange)
        elif isinstance(request, WriteFile | ReadPiece):
            writer = self.jobs.replicas(request.job)[:1]
            sent = {each: self._servers.send(each.server, request) for each in writer}
            self._beside[pending] = partial(_first_reply, writer, sent)
        else:
            self._queue.append(pending)
        return pending

    def discard_steps(self, below: int) -> None:
        self.exchanges.discard(below)
        self._servers.note_news()
        for replica in self.members.admitted:
            self._servers.send(replica.server, DiscardSteps(0, below))

    def welcome(self, worker: Worker) -> None:
        self._routes.tell(worker, self._log.last)

    def reroute(self, host: Host) -> None:
        self._routes.review(host, self._log.last)

    def close(self) -> None:
        self.is_in_use = False
        self._fail_all("the replicas were closed with the coordinator.")

    # Consequences

    def advance(self) -> None:
        servers, members = self._servers, self.members
        while self.is_in_use and servers.has_news:
            servers.has_news, servers.awaited = False, []
            self._log.check()
            members.update()
            if self.objects and not any(each.is_current for each in members.all):
                self._lose_state()
            for pending, poll in list(self._beside.items()):
                if (reply := poll()) is not None:
                    del self._beside[pending]
                    self._effects.answer(pending, reply)
            self._take_turns()
            self.exchanges.review()
            self.outages.review()
            self._routes.update(self.counted, self._log.last)
            self._wait_for_host(bool(self._queue) and not members.all)

    def _take_turns(self) -> None:
        while True:
            if self._poll is None and self.exchanges.open is None:
                self.members.admit(self._log.last, bool(self.objects))
                self.members.let_go_of_leaving()
            if not self._queue:
                return
            request = self._queue[0].request
            assert request is not None
            self._poll = self._poll or self._begin(request)
            if self._poll is None or (reply := self._poll()) is None:
                return
            self._poll = None
            if self._is_worth_another_try(request, reply):
                continue
            self._effects.answer(self._queue.popleft(), reply)
            if isinstance(request, ApplyStep) and not (reply.value or reply.failure):
                # Workers may be waiting to read the entry that nobody applied, or a later one.
                self._queue.appendleft(Pending(Drop(0, 0)))

    def _is_worth_another_try(self, request: Request, reply: Reply) -> bool:
        """Hosts that go while the first object is being built take no state with them.

        Nor is it an error that hosts without workers lack the device. Others may yet come.
        """
        kind = reply.failure and reply.failure.kind
        is_lost, is_first = (
            kind == ServerLost.__name__,
            isinstance(request, Create) and not self.objects,
        )
        admitted = self.members.admitted
        if is_first and kind == MissingDevice.__name__ and admitted:
            for replica in (spare := [each for each in admitted if each.host.offer.workers == 0]):
                replica.seat.is_barred = True
                self.members.fail(replica, reply)
            return spare == admitted
        self._lost_builds = (self._lost_builds + 1) % BUILD_TRIES if is_lost and is_first else 0
        return self._lost_builds > 0

    def _begin(self, request: Request) -> Poll | None:
        """None if the request cannot begin yet."""
        if isinstance(request, Invoke | Capture) and request.handle not in self.objects:
            return lambda: _lost(_LOST)
        if isinstance(request, Commit) and not request.handles:
            self.jobs.end(request.job)
            return lambda: Reply(0)
        if isinstance(request, Drop | ApplyStep) and not self.objects:
            self._directory.follow(request)
            return lambda: _lost(_LOST)
        # New objects are built on all hosts at once, which is quicker than copying them.
        is_gathering = not self.objects and any(
            not each.server.address for each in self.members.all
        )
        if is_gathering or not self.members.has_ready:
            return None
        if isinstance(request, Invoke) and not request.is_edit:
            return self._read(request)
        if isinstance(request, Capture):
            sent = self.jobs.send(request)
            return partial(_first_reply, self.jobs.replicas(request.job)[:1], sent)
        if isinstance(request, Loading):
            return partial(self._load, request.job, self.jobs.send(request))
        assert isinstance(request, Change)
        return self._change(request)

    def _read(self, request: Invoke) -> Poll:
        asked: dict[Replica, Pending] = {}

        def poll() -> Reply | None:
            if not any(each.is_ready for each in asked) and (ready := self.members.ready):
                asked.clear()
                copy = Invoke(
                    0, request.handle, request.method, request.arguments, seed=request.seed
                )
                asked[ready[0]] = self._servers.send(ready[0].server, copy)
            return next((each.reply for at, each in asked.items() if not at.is_gone), None)

        return poll

    def _load(self, job: int, sent: dict[Replica, Pending]) -> Reply | None:
        reply = self.jobs.merge(job, sent)
        is_empty = reply is not None and not (reply.value or reply.failure)
        return (
            _lost("the replicas were lost during the restore. Restore again.")
            if is_empty
            else reply
        )

    def _prepare(self, exchange: Reduction) -> Reply | None:
        if self.exchanges.open is not exchange:
            return Reply(0)
        if (reply := self.exchanges.advance(exchange)) is not None and reply.value is None:
            self.exchanges.open = None
        return reply

    def _change(self, change: Change) -> Poll:
        prepared = None
        if isinstance(change, Invoke | ApplyStep):  # Replicas must draw the same random numbers.
            change.seed = change.seed or f"{self._settings.seed} entry {self._log.last}"
        if isinstance(change, ApplyStep):
            members = self.exchanges.open.members if self.exchanges.open else {}
            prepared = [each for each in members if not each.is_gone]
        elif isinstance(change, Commit):
            loaded = [each for each in self.jobs.replicas(change.job) if not each.is_gone]
            for replica in self.members.admitted:
                if replica not in loaded:
                    self.members.replace(replica, "took no part in a restore")
        self._log.append(change, prepared)
        return partial(self._decide, change)

    def _decide(self, change: Change) -> Reply | None:
        if (reply := self._log.decide()) is None:
            return None
        if isinstance(change, ApplyStep):
            self.exchanges.discard(change.round + bool(reply.value or reply.failure))
        elif not (reply.value or reply.failure):
            reply = _lost(_LOST)
        if isinstance(change, Commit):
            self.jobs.end(change.job)
        if reply.failure is None:
            self._directory.follow(change)
            self._servers.edits += isinstance(change, Invoke)
            match change:
                case Create(handle=handle):
                    self.objects.add(handle)
                case Drop(handle=handle):
                    self.objects.discard(handle)
                case Commit(handles=handles):
                    self.objects.update(handles)
        elif isinstance(change, Commit):
            self._directory.lost.update(change.handles)
        return reply

    # Losing replicas

    def _call_roll(self) -> None:
        """Replace a replica that has been silent for `server_timeout` while another has answered.

        Its host may be well, so nothing else would notice. If all are silent, a method is slow.
        """
        self._timers.after(self._settings.heartbeat_timeout, self._call_roll)
        number = self._servers.ping(each.server for each in self.members.all)
        check = partial(self._check_roll, number, self._timers.now)
        self._timers.after(self._settings.server_timeout, check)
        if (exchange := self.exchanges.open) is not None:
            warn = partial(self._warn_if_stuck, exchange, exchange.members)
            self._timers.after(self._settings.server_timeout, warn)

    def _warn_if_stuck(self, exchange: Reduction, members: dict[Replica, Pending]) -> None:
        """A link that drops only large packets looks sound to both of its kernels' probes."""
        late = [each for each, pending in members.items() if pending.reply is None]
        is_same = self.exchanges.open is exchange and exchange.members is members
        if is_same and late and all(each.is_reachable for each in members):
            hosts = ", ".join(f"{each.host.offer.host} at {each.address}" for each in late)
            self._effects.warn(
                f"the replicas have been adding up one step for over `server_timeout` "
                f"({self._settings.server_timeout:g} s), and wait for {hosts}. Unless the network "
                "is that slow, check that it carries large packets (its MTU)."
            )

    def _check_roll(self, number: int, called_at: float) -> None:
        answered = [each for each in self.members.ready if each.server.confirmed >= number]
        for replica in self.members.admitted if answered else ():
            could_answer = not replica.host.is_suspected and replica.host.trusted_at <= called_at
            if could_answer and replica.copy is None and replica.server.confirmed < number:
                limit = self._settings.server_timeout
                cause = f"did not answer within `server_timeout` ({limit:g} s)"
                self.members.replace(replica, cause, is_its_fault=True)

    def _lose_state(self) -> None:
        self._effects.log("replicas_lost", WARNING)
        self._directory.lost |= self.objects
        self.objects = set()
        self.members.start_afresh()
        self._routes.lose_all()
        self._fail_all(_LOST)

    def _fail_all(self, problem: str) -> None:
        self._log.forget()
        self.exchanges.open = self._poll = None
        unanswered, self._queue, self._beside = [*self._beside, *self._queue], deque(), {}
        for pending in unanswered:
            if isinstance(request := pending.request, Drop):
                self._directory.follow(request)
            self._effects.answer(pending, _lost(problem))

    def _wait_for_host(self, is_waiting: bool) -> None:
        limit, within = self._settings.limit_for(has_host=False)
        if not is_waiting:
            self._host_deadline.stop()
            self._host_warning.stop()
        elif not self._host_deadline.is_running:
            warning = (
                "a replicated object is waiting for a host that takes servers, and will fail after "
                f"{within}. Start a host without `--no-servers`."
            )
            self._host_deadline = self._timers.after(limit, self._give_up)
            warn = partial(self._warn_of_wait, partial(self._effects.warn, warning))
            self._host_warning = self._timers.after(min(WARN_SECONDS, limit / 2), warn)

    def _give_up(self) -> None:
        self._servers.lacks_hosts = True
        _, within = self._settings.limit_for(has_host=False)
        self._fail_all(f"no replica found a host within {within}.")


def _first_reply(replicas: list[Replica], sent: dict[Replica, Pending]) -> Reply | None:
    if not replicas or replicas[0].is_gone:
        return _lost("a replica was lost during the save. Restore the last checkpoint.")
    return sent[replicas[0]].reply


def _lost(problem: str) -> Reply:
    return Reply(0, failure=failures.capture(ServerLost(problem)))
