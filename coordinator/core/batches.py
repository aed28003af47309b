"""Sending a batch of closures to a worker, and calling it back."""

import random
from logging import DEBUG

from coordinator.core.closure import RUNNING, Closure
from coordinator.core.effects import Effects
from coordinator.core.fleet import Fleet
from coordinator.core.queue import ClosureQueue
from coordinator.core.records import Worker
from coordinator.core.settings import Settings
from coordinator.core.threads import Threads
from workers.wire.protocol.base import Payload
from workers.wire.protocol.supervisor import EVERY_INDEX, Recall
from workers.wire.protocol.worker import Deliver, RunBatch


class Batches:
    """What placements use to start and to interrupt closures."""

    def __init__(
        self, effects: Effects, settings: Settings, queue: ClosureQueue, fleet: Fleet
    ) -> None:
        self._effects = effects
        self._settings = settings
        self.seed = settings.seed
        self.threads = Threads(settings)
        self._queue = queue
        self._fleet = fleet

    def resume_from(self, checkpoint: int) -> None:
        """A resumed run numbers its closures from 0 again, and must not repeat their `rng`."""
        self.seed = random.Random(f"{self._settings.seed} {checkpoint}").getrandbits(63)

    def send(self, worker: Worker, first: Closure, most: int = 1) -> RunBatch:
        """Start `first`, and up to `most` closures in all. The caller may add to the message."""
        # This comes first, so that an interrupted `submit` can find which worker it had reached.
        worker.closures = closures = self._queue.take(first, worker.id, most)
        del self._fleet.idle[worker.id]
        worker.is_busy, worker.finished = True, 0
        worker.batch += 1
        message = RunBatch(
            worker.batch,
            self._queue.generation,
            self.seed,
            {each.function.key: each.function.code for each in closures},
            [(each.number, each.attempt, each.function.key, each.arguments) for each in closures],
            watched=len(closures) > 1 or first.options.timeout is not None,
        )
        if first.seed or closures[-1].seed:
            message.seeds = {each.number: each.seed for each in closures if each.seed}
        is_training = bool(message.seeds) or first.placement.only_contributes
        message.is_seeded = is_training and self._settings.seeds_steps
        message.threads = self.threads.for_worker(worker.host, self._fleet.planned)
        self._effects.send(worker.id, message)
        if self._effects.wants_detail():
            for each in closures:
                each.worker_index = worker.seat.index
                self._effects.log("closure_sent", DEBUG, **each.describe() | worker.describe())
        return message

    def deliver(
        self, closure: Closure, name: str | None, value: Payload | None, problem: str | None = None
    ) -> None:
        """Send a value to a closure, if it is running."""
        if closure.state == RUNNING and (worker := self._fleet.workers.get(closure.worker)):
            self._fleet.send(worker, Deliver(worker.batch, name, value, problem))

    def interrupt(self, closure: Closure) -> None:
        worker = self._fleet.workers.get(closure.worker)
        if worker is not None and closure in worker.closures:
            self._recall(worker, worker.finished + worker.closures.index(closure))

    def interrupt_all(self) -> None:
        for worker in self._fleet.workers.values():
            if worker.closures:
                self._recall(worker, EVERY_INDEX)

    def must_stop(self, closure: Closure) -> bool:
        is_called_off = closure.placement.is_called_off
        return closure.is_stopping or is_called_off or self._queue.is_draining(closure)

    def _recall(self, worker: Worker, index: int) -> None:
        self._effects.send(worker.host.id, Recall(worker.id, worker.batch, index))
        if not (worker.is_doomed or worker.kill_timer.is_running):
            self._fleet.kill_after(worker, self._settings.grace)
