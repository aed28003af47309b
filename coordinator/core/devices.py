"""Telling a broken GPU from a closure that breaks GPUs.

The error looks the same either way. So the closure runs on another worker, while the first one is
*benched*: it gets no work, but its process stays, so that no new worker is given its device. If the
error follows the closure, it is the closure's own. If not, the first worker is to blame. It is
replaced once, since the fault may have been its process's, and the next time it stays benched.
"""

from logging import WARNING

from coordinator.core.closure import SUCCEEDED, Closure
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from workers.wire.protocol.base import Failure
from workers.wire.serialization import failures

TRIES = 3  # A closure's third error of a device is raised.


class Devices:
    """Owns the benched workers."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._effects, self._queue = scheduler.effects, scheduler.queue
        self._fleet, self._batches = scheduler.fleet, scheduler.batches
        # Each has the closure that will decide, and its error. With None, it has been decided.
        self._benched: dict[Worker, tuple[Closure, str] | None] = {}

    def excuses(self, worker: Worker, failure: Failure) -> bool:
        """The worker's first closure has met an error of the device. Whether it will run again."""
        closure = worker.closures[0]
        closure.device_errors += 1
        is_wanted = closure.failure is None and not self._batches.must_stop(closure)
        if not (is_wanted and closure.placement.runs_alone and closure.device_errors < TRIES):
            return False
        if self._fleet.usable > 1:
            worker.is_benched, self._benched[worker] = True, (closure, failures.summary(failure))
        closure.attempt += 1
        self._queue.totals.retried += 1
        self._effects.log("closure_retried", WARNING, **closure.describe() | worker.describe())
        return True

    def review(self) -> None:
        if self._benched and not self._fleet.usable:
            self.try_again()
        for worker, case in list(self._benched.items()):
            if worker.id not in self._fleet.workers:
                del self._benched[worker]
            elif case is not None and case[0].is_settled:
                self._judge(worker, *case)

    def try_again(self) -> None:
        for worker in list(self._benched):
            self._replace(worker)

    def _judge(self, worker: Worker, closure: Closure, error: str) -> None:
        suspects = worker.host.suspect_ranks
        if closure.state != SUCCEEDED:
            self._replace(worker)
        elif worker.local_rank not in suspects:
            suspects.add(worker.local_rank)
            self._replace(worker)
        else:
            self._benched[worker] = None
            self._effects.warn(
                f"{worker} is set aside until the next `resize`, and the others go on. It keeps "
                f"raising errors of its device that they do not, the last being {error}"
            )

    def _replace(self, worker: Worker) -> None:
        del self._benched[worker]
        if worker.id in self._fleet.workers:
            self._fleet.kill(worker, "was replaced after an error of its device")
