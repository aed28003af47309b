"""One closure that runs a micro-batch, and what its outcome means for its round.

A micro-batch that is late, or is on a silent host, gets a *backup*: another closure that does the
same work. They are *rivals*, and the first to end counts. The servers use only the attempt that
they are told to accept, so it does not matter what the loser has sent them.
"""

from collections.abc import Hashable, Sequence
from typing import Protocol

import msgspec

from coordinator.core.closure import CANCELLED, FAILED, RUNNING, Closure, Dispatch
from coordinator.core.datasets import after
from coordinator.core.placements.any_worker import AnyWorker
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.steps import skips
from coordinator.core.steps.rounds import Held, RunningShard, Work
from coordinator.core.timers import NO_TIMER
from workers.wire.protocol.base import Failure, Message
from workers.wire.protocol.worker import REPLICATED, BatchResult, Reading, Rerun, StepRank, Taken

_FROM_DATASET = (
    "It was not skipped, since the dataset has raised and cannot be read on. Catch the error in "
    "the dataset's function."
)


class Lane(Hashable, Protocol):
    """Where queued micro-batches wait for a worker."""

    seed: int

    def add(self, batch: "MicroBatch", *, to_front: bool, is_spare: bool = False) -> None: ...
    def remove(self, batch: "MicroBatch") -> None: ...
    def start_one(self) -> Dispatch: ...


class Watcher(Protocol):
    """What follows micro-batches while they run."""

    maps_weights: bool

    def add(self, batch: "MicroBatch") -> None: ...
    def remove(self, batch: "MicroBatch", seconds: float | None = None) -> None: ...
    def note_loser(self, batch: "MicroBatch") -> None: ...


class MicroBatch(AnyWorker):
    """The placement of that closure. Making one puts the closure in the queue."""

    only_contributes = True

    def __init__(
        self,
        scheduler: Scheduler,
        waiting: Lane,
        running: Watcher,
        work: Work,
        before: Closure | None = None,
    ) -> None:
        """`before` is an earlier closure for the same work, whose losses this one takes over."""
        super().__init__(scheduler)
        self.lane = self._waiting = waiting
        self.work = work
        self.rivals = [self]
        self.is_backup = self.has_lost = False
        self.planned: int | None = None  # The worker that its round's shares give it to.
        self.passed_over_at: float | None = None  # When an idle worker first left it to its home.
        self.sent_at, self.timer = 0.0, NO_TIMER
        self.closure = closure = msgspec.structs.replace(work.template, placement=self)
        self._running = running
        self._result: BatchResult | None = None
        self._taken: dict[int, Reading | None] = {}  # What the attempt has said of each dataset.
        self._hosts_lost_before = 0
        self._was_overlapped = False
        if before is not None:
            closure.attempt, closure.crashes = before.attempt + 1, before.crashes
            closure.excused, closure.hosts_lost = before.excused, before.hosts_lost
        work.round.unsettled[closure] = None
        self._queue.put(closure, needs_room=False)
        scheduler.barriers.exempt(closure)  # `join` and `save` ignore the work of steps.

    @property
    def home(self) -> int | None:
        shard = self.work.shard
        if self.is_backup:
            return None
        return self.planned or (shard.group.home(shard.index) if shard else None)

    def back_up(self, is_urgent: bool) -> None:
        backup = MicroBatch(self._scheduler, self._waiting, self._running, self.work, self.closure)
        backup.is_backup, backup.rivals = True, self.rivals
        self.rivals.append(backup)
        self._waiting.add(backup, to_front=True, is_spare=not is_urgent)

    def send(self, worker: Worker) -> None:
        _, round, place, shard, leases = self.work
        if place is not None:
            place = msgspec.structs.replace(place, goal=0, streams=False)
            place.maps_weights = self._running.maps_weights and not self._was_overlapped
        if place is not None and round.shares is not None:
            place.streams = self.is_backup or round.shares.start(place.rank, worker.id)
            place.goal = 1 if self.is_backup else round.shares.goal(place.rank)
        self._taken, self._hosts_lost_before = {}, self.closure.hosts_lost
        message = self._batches.send(worker, self.closure)
        message.role, message.leases, message.seed = place, leases, self._waiting.seed
        if shard is not None and not self.is_backup:
            shard.group.move(shard.index, worker.id, self._fleet)
        self._running.add(self)

    def start(self, head: Closure) -> Dispatch:
        return self._waiting.start_one()

    def receive(self, message: Message) -> None:
        if isinstance(message, Taken):
            self._taken[message.dataset] = message.reading

    def accepts(self, result: BatchResult) -> bool:
        self._result = result
        self._was_overlapped |= result.rerun == Rerun.OVERLAPPED
        if result.rerun == Rerun.FAULTED:
            self.note_write_fault()
        return True

    def note_write_fault(self) -> None:
        if self._running.maps_weights:
            self._running.maps_weights = False
            self._scheduler.effects.warn(
                f"{self.closure.name!r} seems to write to a parameter. From now on each of this "
                "loop's blocks gets a copy of the weights, which takes time and memory."
            )

    def ran_out_of_data(self, closure: Closure, failure: Failure | None) -> None:
        if failure is None:  # It keeps its contributions, and gives no value.
            has_contributed = self._result is not None and self._result.contributed_to
            self._queue.mark_finished([closure], [None])
            if closure.records and not has_contributed:
                self._scheduler.effects.warn(
                    f"a micro-batch of {closure.name!r} ran out of records before it had "
                    "contributed anything, so those that it took were not trained on. Use each "
                    "record before taking the next, or take several with `itertools.islice`."
                )
        else:
            self._queue.mark_failed(closure, failure)

    def put_back(self, closures: Sequence[Closure], *, was_lost: bool) -> None:
        self._running.remove(self)
        self.closure.is_stopping |= self.has_lost
        self._queue.put_back(closures)
        if not self.closure.is_settled:
            self._waiting.add(self, to_front=True)

    def settled(self, closure: Closure) -> None:
        # The garbage collector cannot see a cycle that goes through a closure.
        result, self._result, closure.placement = self._result, None, AnyWorker(self._scheduler)
        has_succeeded = closure.state not in (FAILED, CANCELLED) and result is not None
        self._waiting.remove(self)
        self._running.remove(self, result.seconds if result and has_succeeded else None)
        if self.has_lost:
            return
        round = self.work.round
        del round.unsettled[closure]
        self.rivals.remove(self)
        failure = closure.failure if closure.state == FAILED else None
        if failure is not None and self._leaves_it_to_a_rival(failure):
            self._close_shard()
            return
        for rival in self.rivals:
            rival._lose()  # noqa: SLF001
        self.rivals.clear()
        if failure is not None:
            if not self._skip(closure, failure):
                round.failure = round.failure or failure
        elif result is None or not has_succeeded:
            round.is_cancelled = True
        else:
            self._count(closure, result)

    def _leaves_it_to_a_rival(self, failure: Failure) -> bool:
        """Its worker may be to blame. If not, the rival will fail too."""
        if skips.is_timeout(failure) and skips.is_among(failure, self.work.round.skip):
            return any(each.closure.state == RUNNING or not each.is_backup for each in self.rivals)
        return self.is_backup and bool(self.rivals)

    def _skip(self, closure: Closure, failure: Failure) -> bool:
        _, round, place, shard, leases = self.work
        if place is None or not skips.is_among(failure, round.skip):
            return False
        if None in self._taken.values():
            skips.noted(failure, _FROM_DATASET)
            return False
        readings = [self._taken.get(each.dataset) or Reading(0, False) for each in leases]
        self._count(closure, BatchResult([], 0.0, readings=readings))
        round.skipped[place.rank] = failure
        round.is_misplanned |= closure.hosts_lost > self._hosts_lost_before
        if shard is not None:
            shard.is_known = False
        return True

    def _lose(self) -> None:
        self.has_lost = True
        del self.work.round.unsettled[self.closure]
        self._close_shard()
        self._running.note_loser(self)

    def _close_shard(self) -> None:
        shard, worker = self.work.shard, self.closure.worker
        if shard is not None and self.is_backup and worker != shard.group.home(shard.index):
            shard.group.close_on(shard.index, worker, self._fleet)

    def _count(self, closure: Closure, result: BatchResult) -> None:
        _, round, place, shard, _ = self.work
        round.servers.update(result.contributed_to)
        round.busy_seconds += result.seconds
        round.network_seconds += result.network_seconds
        start = shard and RunningShard(shard.group, shard.index, shard.positions)
        if shard is not None:
            closure.records = sum(reading.taken for reading in result.readings)
            shard.positions = after(shard.positions, result.readings)
            shard.move_seconds = sum(reading.move_seconds for reading in result.readings)
            shard.is_busy, shard.is_known = False, True
            if self.is_backup:
                shard.group.move(shard.index, closure.worker, self._fleet)
        if place is not None:
            round.closures[place.rank] = closure
            self._file(closure, place, result, start)

    def _file(
        self, closure: Closure, place: StepRank, result: BatchResult, start: RunningShard | None
    ) -> None:
        _, round, _, shard, leases = self.work
        end = shard.positions if shard else ()
        if (before := round.held.pop(place.rank, None)) is not None:
            round.is_misplanned |= [each[:2] for each in before.end] != [each[:2] for each in end]
        elif shard is not None and closure.records:
            round.positions[shard.index] = end
        if REPLICATED in result.contributed_to:
            round.held[place.rank] = Held(result.holder, place, leases, start, end)
        round.unaccepted[place.rank] = result.contributed_to
