"""The micro-batches that are with workers: timing them, and backing up those that are late."""

from functools import partial

from coordinator.core.closure import QUEUED
from coordinator.core.queue import Phase
from coordinator.core.scheduler import Scheduler
from coordinator.core.steps.micro_batches import MicroBatch
from coordinator.core.steps.paces import Paces

# A new worker's first micro-batch may be slow because it compiles. If that were stopped whenever a
# backup won, the worker would never get quicker. So it has this long to finish, for nothing.
WARM_UP_SECONDS = 600.0


class Running:
    """Owns a loop's running micro-batches, and the losers among rivals until those have stopped."""

    def __init__(self, scheduler: Scheduler, backups: bool | None, uses_replicas: bool) -> None:
        self.paces = Paces()
        self.by_worker: dict[int, MicroBatch] = {}
        self.uses_replicas = uses_replicas  # It is a guess until a step has shown it.
        self.maps_weights = True  # Until a micro-batch seems to have written to them.
        self._backups = backups  # With None, only a micro-batch on a silent host gets one.
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._fleet, self._queue = scheduler.fleet, scheduler.queue
        self._late: list[MicroBatch] = []
        self._to_stop: list[MicroBatch] = []
        self._warming_up: dict[MicroBatch, None] = {}

    def add(self, batch: MicroBatch) -> None:
        batch.sent_at, self.by_worker[batch.closure.worker] = self._timers.now, batch
        self._time(batch)

    def remove(self, batch: MicroBatch, seconds: float | None = None) -> None:
        """`seconds` is how long it took, if it has succeeded."""
        batch.timer.stop()
        self._warming_up.pop(batch, None)
        if self.by_worker.get(worker := batch.closure.worker) is batch:
            del self.by_worker[worker]
        if seconds is not None and batch.work.place is not None:
            is_first = not self.paces.typical
            self.paces.note(worker, seconds)
            for each in self.by_worker.values() if is_first else ():
                self._time(each)

    def note_loser(self, batch: MicroBatch) -> None:
        worker, is_queued = batch.closure.worker, batch.closure.state == QUEUED
        if is_queued or batch.is_backup or batch.work.place is None:
            self.remove(batch)
        else:  # It would have taken at least this long.
            is_warm = self.paces.is_warm(worker)
            self.remove(batch, self._timers.now - batch.sent_at if is_warm else None)
        if is_queued or self.paces.is_warm(worker):
            self._to_stop.append(batch)
        else:
            self._warming_up[batch] = None
            batch.timer = self._timers.after(WARM_UP_SECONDS, partial(self._to_stop.append, batch))

    def advance(self) -> None:
        for worker in self._fleet.suspects if self._backups is not False else ():
            if (batch := self.by_worker.get(worker.id)) is not None:
                self._back_up(batch, is_urgent=True)
        while self._late:
            self._back_up(self._late.pop(), is_urgent=False)
        self._stop_losers()

    def close(self) -> None:
        self._to_stop += self._warming_up
        self._stop_losers()

    def _time(self, batch: MicroBatch) -> None:
        _, _, place, shard, _ = batch.work
        is_alone = len(batch.rivals) == 1 and not batch.is_backup
        if self._backups and self.paces.typical and place is not None and is_alone:
            seconds = self.paces.allowance(batch.closure.worker) + (
                shard.move_seconds if shard else 0
            )
            batch.timer.stop()
            batch.timer = self._timers.at(
                batch.sent_at + seconds, partial(self._late.append, batch)
            )

    def _back_up(self, batch: MicroBatch, is_urgent: bool) -> None:
        closure, place = batch.closure, batch.work.place
        is_wanted = self.by_worker.get(closure.worker) is batch and not closure.is_stopping
        if (
            not is_wanted
            or self._queue.phase is not Phase.ACCEPTING
            or self._queue.is_draining(closure)
        ):
            return
        if not any(each.closure.state == QUEUED for each in batch.rivals):
            self._effects.log("backup_queued", rank=place and place.rank, **closure.describe())
            batch.back_up(is_urgent)

    def _stop_losers(self) -> None:
        while self._to_stop:
            if not (batch := self._to_stop.pop()).closure.is_settled:
                batch.cancel(batch.closure)
