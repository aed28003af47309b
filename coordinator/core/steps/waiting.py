"""The choice of a worker for each queued micro-batch."""

import itertools
from collections import OrderedDict
from collections.abc import Callable

from coordinator.core.closure import Dispatch
from coordinator.core.datasets import first_in_both
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from coordinator.core.steps.micro_batches import MicroBatch
from coordinator.core.steps.paces import ALIKE
from coordinator.core.steps.running import Running
from coordinator.core.timers import NO_TIMER

CANDIDATES = 8  # So that the cost stays flat, a helper is the quickest of this many idle workers.
_SPARE = 0  # It is the home of backups that only a worker with nothing else to do should run.


class Waiting:
    """Owns the queued micro-batches of one loop, each filed under its *home*.

    That is the worker that it is planned for, or else the one that has its shard open. An idle
    worker with nothing of its own *helps* another. Where there is a plan, it does so only if it
    would be quicker, since that splits a span.

    Moving a shard to another worker takes time, and so does waiting for its home. A shard waits
    until its waits add up to what a move would take, and then moves. So a replacement worker soon
    gets its share, while a short delay never moves a shard that is costly to move.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        running: Running,
        seed: int,
        awaits_replica: Callable[[Worker], bool],
    ) -> None:
        self.seed = seed
        self._running = running
        self._fleet, self._timers = scheduler.fleet, scheduler.timers
        self._awaits_replica = awaits_replica
        self._by_home: OrderedDict[int | None, OrderedDict[MicroBatch, None]] = OrderedDict()
        self._homes: dict[MicroBatch, int | None] = {}
        self._wake_up = NO_TIMER

    def add(self, batch: MicroBatch, *, to_front: bool = False, is_spare: bool = False) -> None:
        home = _SPARE if is_spare else batch.home if batch.home in self._fleet.workers else None
        self._homes[batch] = home
        self._by_home.setdefault(home, OrderedDict())[batch] = None
        self._by_home[home].move_to_end(batch, last=not to_front)

    def remove(self, batch: MicroBatch) -> None:
        if batch in self._homes:
            del self._by_home[home := self._homes.pop(batch)][batch]
            if not self._by_home[home]:
                del self._by_home[home]

    def start_one(self) -> Dispatch:
        idle = self._fleet.idle
        if (home := first_in_both(idle, self._by_home)) is not None:
            batch, worker = next(iter(self._by_home[home])), idle[home]
            if (shard := batch.work.shard) is not None and batch.passed_over_at is not None:
                shard.waited_seconds += self._timers.now - batch.passed_over_at
            self._by_home.move_to_end(home)  # So the first home is the one that has taken longest.
        elif (helper := self._helper()) and (found := self._work_for(helper)):
            batch, worker = found, helper
        else:
            return Dispatch.WAITS
        self.remove(batch)
        batch.send(worker)
        return Dispatch.TAKEN

    def _helper(self) -> Worker | None:
        """A worker whose machine is catching up helps only if nobody else is at work."""
        idle, is_needed = reversed(self._fleet.idle.values()), not self._running.by_worker
        fit = (each for each in idle if is_needed or not self._awaits_replica(each))
        some = itertools.islice(fit, CANDIDATES)
        return min(
            some,
            key=lambda each: (self._awaits_replica(each), self._running.paces.of(each.id)),
            default=None,
        )

    def _work_for(self, helper: Worker) -> MicroBatch | None:
        busiest = next((home for home in self._by_home if home), None)
        for home in (None, busiest, _SPARE):
            if home in self._by_home:
                batch = next(iter(self._by_home[home]))
                if not (home and self._should_wait(batch, home, helper)):
                    return batch
        return None

    def _should_wait(self, batch: MicroBatch, home: int, helper: Worker) -> bool:
        worker, shard, now = self._fleet.workers.get(home), batch.work.shard, self._timers.now
        if worker and worker.takes_work:
            if (due := self._help_is_due(batch, home, helper)) <= now and shard is not None:
                if batch.passed_over_at is None:
                    batch.passed_over_at = now
                due = batch.passed_over_at + shard.move_seconds - shard.waited_seconds
            if due > now:
                if due < self._wake_up.when:
                    self._wake_up = self._timers.at(due, lambda: None)  # The core then asks again.
                return True
        if shard is not None:
            shard.waited_seconds = 0.0
        return False

    def _help_is_due(self, batch: MicroBatch, home: int, helper: Worker) -> float:
        """Now, if the helper would be quicker. Otherwise when the home is late."""
        paces, now, ahead = self._running.paces, self._timers.now, self._running.by_worker.get(home)
        if batch.work.round.shares is None or ahead is None:
            return now
        pace = paces.of(home)
        ends = max(ahead.sent_at + pace, now) + len(self._by_home[home]) * pace
        is_quicker = now + ALIKE * paces.of(helper.id) <= ends
        return now if is_quicker else ahead.sent_at + paces.allowance(home)
