"""The plain placement, which the others build on."""

from collections.abc import Hashable, Sequence

from coordinator.core.closure import QUEUED, Closure, Dispatch
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from workers.common.errors import EndOfData
from workers.wire.protocol.base import Failure, Message, Payload
from workers.wire.protocol.worker import MAX_BATCH, BatchResult
from workers.wire.serialization import failures

SMALLEST_BATCH_DIVISOR = 12  # A twelfth of a full batch is about 3 ms of work.


class AnyWorker:
    """Runs closures on any idle worker, in batches, and gives each outcome straight to the queue.

    One of these serves all plain closures. `Placement` says what each member is for.
    """

    lane: Hashable = None
    is_called_off = awaits_caller = only_contributes = False
    is_repeatable = runs_alone = True

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._queue = scheduler.queue
        self._fleet = scheduler.fleet
        self._batches = scheduler.batches

    def start(self, head: Closure) -> Dispatch:
        # A batch is half of a fair share, so that batches shrink as the queue ends and the workers
        # finish together. But it is never so small that its round trip costs more than that gains.
        share = -(-self._scheduler.backlog.count // (2 * len(self._fleet.workers)))
        least = head.function.batch_size.count // SMALLEST_BATCH_DIVISOR
        self._batches.send(self._warmest_worker(), head, min(max(share, least), MAX_BATCH))
        return Dispatch.TAKEN

    def receive(self, message: Message) -> None:
        pass

    def accepts(self, result: BatchResult) -> bool:
        return True

    def note_write_fault(self) -> None:
        pass

    def finished(self, closures: Sequence[Closure], values: Sequence[Payload]) -> None:
        self._queue.mark_finished(closures, values)

    def failed(self, closure: Closure, failure: Failure, *, is_final: bool) -> None:
        self._queue.mark_failed(closure, failure)

    def ran_out_of_data(self, closure: Closure, failure: Failure | None) -> None:
        self._queue.mark_failed(closure, end_of_data(closure), is_end_of_data=True)

    def stopped(self, closure: Closure) -> None:
        self._queue.mark_cancelled(closure)

    def put_back(self, closures: Sequence[Closure], *, was_lost: bool) -> None:
        self._queue.put_back(closures)

    def cancel(self, closure: Closure) -> None:
        if closure.state == QUEUED:
            self._queue.mark_cancelled(closure)
        elif not self._batches.must_stop(closure):
            closure.is_stopping = True
            self._batches.interrupt(closure)

    def settled(self, closure: Closure) -> None:
        pass

    def _warmest_worker(self) -> Worker:
        """The idle worker that finished last, whose caches are still warm."""
        return next(reversed(self._fleet.idle.values()))


def end_of_data(closure: Closure) -> Failure:
    problem = f"{closure} ran out of data. `next_epoch()` starts a dataset again."
    return failures.capture(EndOfData(problem))
