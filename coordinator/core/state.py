"""The core as a whole: commands and messages go in, `advance` follows, and effects come out."""

import itertools
from collections.abc import Callable, Sequence

from coordinator.core.backlog import Backlog
from coordinator.core.barriers import Barriers
from coordinator.core.batches import Batches
from coordinator.core.closure import CANCELLED, Closure
from coordinator.core.datasets import Datasets
from coordinator.core.devices import Devices
from coordinator.core.dispatch import Dispatcher
from coordinator.core.effects import Effects, Pending
from coordinator.core.fleet import Fleet
from coordinator.core.hosting import Hosting
from coordinator.core.losses import Losses
from coordinator.core.peers import PeerEvents
from coordinator.core.placements.any_worker import AnyWorker
from coordinator.core.placements.gangs import Gang
from coordinator.core.placements.partial_runs import PartialRunState
from coordinator.core.placements.shards import ShardRequest
from coordinator.core.queue import ClosureQueue, Phase
from coordinator.core.resources import Resources
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.directory import Directory
from coordinator.core.servers.moves import Moves
from coordinator.core.servers.replicas.group import Replicas
from coordinator.core.servers.requests import Servers
from coordinator.core.servers.router import Router
from coordinator.core.settings import Settings
from coordinator.core.staffing import Staffing
from coordinator.core.steps.loop import StepLoop
from coordinator.core.steps.plan import StepPlan
from coordinator.core.steps.timing import Timing
from coordinator.core.timers import Timers
from coordinator.core.training import Training
from coordinator.core.watchdog import Watchdog
from workers.wire.protocol.base import Failure
from workers.wire.protocol.supervisor import Diagnose, DumpStack
from workers.wire.protocol.worker import Signature


class CoordinatorState(Hosting):
    """Owns every part of the core, and shows none of them.

    The methods here are the commands that the rest of the library may give. Messages come in by
    `peers`. The runtime holds its lock around each call, and calls `advance` afterwards.
    """

    def __init__(
        self, settings: Settings, wants_detail: Callable[[], bool] = lambda: False
    ) -> None:
        self.settings = settings
        self.effects = effects = Effects(wants_detail)
        self.is_closed = False  # Whether closing has begun.
        self.is_finished = False  # Whether it has ended.

        ids = itertools.count(1)
        self._timers = timers = Timers()
        self._backlog = Backlog(settings.max_queued, settings.max_queued_bytes)
        self._barriers = Barriers(effects)
        self._queue = queue = ClosureQueue(effects, self._backlog, self._barriers)
        self._fleet = fleet = Fleet(effects, timers, settings)
        self._batches = Batches(effects, settings, queue, fleet)
        self._scheduler = scheduler = Scheduler(
            effects, timers, queue, self._backlog, self._barriers, fleet, self._batches
        )
        self._staffing = staffing = Staffing(effects, timers, settings, ids, fleet, queue)
        self._directory = Directory(settings.servers)
        self._servers = servers = Servers(scheduler, settings, ids, staffing, self._directory)
        self._replicas = Replicas(scheduler, settings, servers, staffing, self._directory)
        self._router = router = Router(servers, self._replicas)
        self._moves = Moves(effects, servers, self._directory)
        self._resources = Resources(effects, fleet, staffing, servers)
        self._devices = Devices(scheduler)
        self._dispatcher = dispatcher = Dispatcher(scheduler, self._devices)
        self._losses = Losses(scheduler, staffing, servers, dispatcher)
        self._watchdog = Watchdog(scheduler, settings, staffing)
        self.peers = PeerEvents(
            scheduler, settings, ids, staffing, router, self._resources, dispatcher, self._losses
        )
        self._datasets = Datasets()
        self._any_worker = AnyWorker(scheduler)
        self._held_back: dict[Closure, None] = {}  # Gang members that have ended before the rest.
        self._open_runs = set()
        self._training = Training(settings.seed, settings.seeds_globals, settings.seeds_steps)
        self._timing = Timing(scheduler)
        self._steps = self._checkpointer = None
        self._fenced_generation = self._generation_fence = 0
        self._callers_saved_at: float | None = None

    # Time

    @property
    def deadline(self) -> float:
        """When `advance` must next be called, if nothing happens before."""
        return self._timers.next_deadline

    def set_time(self, now: float) -> None:
        """`now` leaves out the time for which this process was paused, as it heard nobody then."""
        self._timers.now = now

    def advance(self, has_listened: bool = True) -> None:
        """Draw every conclusion that the commands and messages so far allow.

        Timers fire only if the caller `has_listened`, since an answer may be waiting unread.
        """
        if self.is_finished:
            return
        if has_listened:
            self._timers.fire()
        self._losses.resolve()
        self._staffing.fill()
        self._devices.review()
        if self._checkpointer is self._moves:
            self._moves.advance()
            if not self._moves.are_under_way:
                self.release_hold(self._moves)
        self._advance_steps()
        self._fleet.suspects.clear()
        self._dispatcher.dispatch()
        if self.is_draining:
            self._drain()
        if self.effects.settled and self._servers.by_id:
            self._servers.release(self.effects.settled)
        if self.is_closed and not self._fleet.workers:
            self._replicas.close()
            self._servers.close()
            if not any(host.processes for host in self._staffing.hosts.values()):
                self.abandon()

    def _advance_steps(self) -> None:
        """A step asks the replicas, and their answer may already be at hand."""
        while True:
            self._replicas.advance()
            if self._steps is not None:
                self._steps.advance()
                if self._steps.is_closed and not self._steps.is_applying:
                    self._steps = None  # Its plan would keep the user's handles alive.
                    self._replicas.outages.saved_at = self._callers_saved_at
            if not (self._replicas.is_in_use and self._servers.has_news):
                return

    def _drain(self) -> None:
        """Steps 2 and 3 of the protocol in `queue`."""
        queue = self._queue
        if queue.phase is Phase.WINDING_DOWN:
            if self._backlog.count or queue.inflight:
                return
            queue.cancel_all()
        if queue.generation != self._fenced_generation:
            self._fenced_generation = queue.generation
            self._batches.interrupt_all()
            self._generation_fence = self._servers.fence()
        if (
            queue.has_drained
            and not self.is_applying
            and self._servers.have_confirmed(self._generation_fence)
        ):
            queue.finish_draining()

    # Closures

    def submit(self, closure: Closure) -> bool:
        """Returns false, with nothing queued, if there is no room or an error is unreported."""
        if closure.datasets:
            closure.placement = ShardRequest(
                self._scheduler, self._datasets.group(closure.datasets)
            )
        else:
            closure.placement = self._any_worker
        is_queued = self._queue.put(closure, closure.options.needs_room)
        if is_queued and self._training.step:
            self._give_seed(closure)
        return is_queued

    def start_at_once(self, closure: Closure) -> bool:
        """Send off a closure that has just been submitted, if that changes nothing else."""
        if self._backlog.count != 1 or closure.datasets or closure.is_settled:
            return False
        self._dispatcher.dispatch()
        return True

    def withdraw(self, closure: Closure) -> None:
        """Undo a `submit` or `start_at_once` that an exception, such as Ctrl-C, has broken into."""
        for worker in self._fleet.workers.values():
            if closure in worker.closures:
                worker.closures, worker.is_connected = [], False
                self.effects.hang_up(worker.id)  # It may have been sent half a message.
                self._fleet.kill(worker, "was killed because a send to it was interrupted")
        closure.state = CANCELLED
        self.effects.settled.append(closure)
        self._backlog.recount()
        self._queue.recount(self._attempts())

    def submit_gang(self, members: Sequence[Closure], has_rendezvous: bool) -> bool:
        """Queue all the members or none. There need be room only for the first."""
        if not self.accepts(members[0].size):
            return False
        limit = self.settings.start_timeout
        gang = Gang(
            self._scheduler, self._staffing, members, has_rendezvous, limit, self._held_back
        )
        is_cancelled = any(member.is_stopping for member in members)
        for member in members:
            member.is_stopping = False
            self._queue.put(member, needs_room=False)
            self._give_seed(member)
        if is_cancelled:
            gang.cancel()
        return True

    def open_partial_run(self, closure: Closure, signature: Signature) -> PartialRunState | None:
        if not self.accepts(closure.size):
            return None
        closure.placement = run = PartialRunState(
            self._scheduler, closure, signature, self._open_runs
        )
        self._open_runs.add(run)
        self._queue.put(closure)
        self._give_seed(closure)
        self._barriers.exempt(closure)
        return run

    def close_partial_runs(self) -> None:
        for run in list(self._open_runs):
            run.close()

    def cancel(self, closures: Sequence[Closure]) -> None:
        for closure in closures:
            self._dispatcher.cancel(closure)

    def _give_seed(self, closure: Closure) -> None:
        if self._training.step:
            closure.seed = self._training.seed_for_closure(closure.options.in_epoch)

    # Steps

    def open_steps(self, plan: StepPlan) -> StepLoop | None:
        """Close the loop before, and open another unless that one is still applying a step."""
        self.close_steps()
        if self.is_applying:
            return None
        datasets = plan.micro_batch.datasets
        group = self._datasets.group(datasets) if datasets else None
        self._training.begin_loop(self.needs_restore)
        self._batches.threads.is_training = True
        self._replicas.outages.saved_at = self._callers_saved_at
        self._steps = StepLoop(
            self._scheduler, self._router, self._training, self._timing, plan, group
        )
        return self._steps

    def finish_steps(self) -> None:
        self._training.finished = self._training.loop
        self.note_edit()

    def note_fallback(self, loop: int) -> None:
        """That loop has a checkpoint of about this moment, to which it would go back."""
        if self._steps is not None and loop == self._training.loop:
            self._replicas.outages.saved_at = self._timers.now
            self._servers.note_news()

    def note_callers_checkpoint(self, has_one: bool) -> None:
        """The same for a caller that saves by itself, across all its loops until it says not."""
        self._callers_saved_at = self._timers.now if has_one else None
        self._replicas.outages.saved_at = self._callers_saved_at
        self._servers.note_news()

    def note_failed_steps(self) -> None:
        self._training.has_loop_failed = True

    def close_steps(self) -> None:
        if self._steps is not None:
            self._steps.close()

    # Generations

    def cancel_all(self) -> int:
        """Returns the new generation."""
        self._queue.cancel_all()
        return self._queue.generation

    def manager_cancelled(self) -> None:
        self._queue.manager_cancelled()

    def report_error(self, since: int, only: Failure | None = None) -> Failure | None:
        """As `ClosureQueue.report_error`. With `only`, any other error stays unreported."""
        return self._queue.report_error(since) if only in (None, self._queue.error) else None

    # Workers

    def resize(self, workers: int) -> None:
        if not self.is_closed:
            self._staffing.resize(workers)
            self._devices.try_again()

    def set_env(self, index: int, env: dict[str, str] | Failure) -> None:
        self._staffing.set_env(index, env)

    def fail_start(self, problem: str, *, is_fatal: bool = True) -> None:
        """The cluster cannot bring hosts. Unless `is_fatal`, workers that exist may carry on."""
        if is_fatal or (self._backlog.count and not self._fleet.workers):
            self._staffing.fail(problem)
        elif not self.is_closed:
            self.effects.warn(problem)

    def warn(self, text: str) -> None:
        self.effects.warn(text)

    def diagnose(self, seconds: float, probes: dict[str, bytes]) -> list[tuple[str, Pending]]:
        hosts, ask = self._staffing.hosts.values(), self.peers.ask_host
        return [(host.offer.host, ask(host, Diagnose(0, seconds, probes))) for host in hosts]

    def dump_stack(self, index: int) -> list[Pending]:
        workers = [each for each in self._fleet.workers.values() if each.seat.index == index]
        return [self.peers.ask_host(each.host, DumpStack(0, each.id)) for each in workers]

    # The end

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.close_steps()
            self._queue.close()
            self._staffing.resize(0)
            # It allows for closures, workers and servers to stop in turn, and for a silent host.
            limit = 3 * self.settings.grace + self.settings.heartbeat_timeout
            self._timers.after(limit, self.abandon)

    def abandon(self) -> None:
        """Finish now. The runtime hangs up on every host, which then kills what it has."""
        self.close()
        for closure in self._attempts():
            if not closure.is_settled:
                self._queue.mark_cancelled(closure)
        self._replicas.close()
        self._servers.close()
        for worker in self._fleet.workers.values():
            worker.closures = []
        for peers in (self._fleet.workers, self._fleet.idle, self._staffing.hosts):
            peers.clear()
        for part in (self._resources, self._losses, self._held_back, self._timers):
            part.clear()
        self._steps = None
        if self._queue.phase is Phase.CLOSING:
            self._queue.manager_cancelled()
            self._queue.finish_draining()
        self.is_finished = True

    def _attempts(self) -> list[Closure]:
        running = [each for worker in self._fleet.workers.values() for each in worker.closures]
        return [*running, *self._losses.attempts(), *self._held_back]
