"""Giving queued closures to idle workers, and taking in what comes back.

A worker has one batch at a time, and answers it once with `BatchResult`. Before that, its
supervisor may send `BatchClosed`, with the values so far and how many closures have started. The
two come over different connections, so either may be first. A late `BatchClosed` is ignored.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from functools import partial

from coordinator.core.closure import Closure, Dispatch
from coordinator.core.devices import Devices
from coordinator.core.effects import Topic
from coordinator.core.records import Worker
from coordinator.core.scheduler import Scheduler
from workers.common.errors import ClosureTimeout
from workers.wire.protocol.base import Payload
from workers.wire.protocol.supervisor import Claim, Timing
from workers.wire.protocol.worker import MAX_BATCH, BatchResult, Ending, Report
from workers.wire.serialization import failures

BATCH_SECONDS = 0.04  # This is long enough to hide a round trip, and too short to be closed early.
MAX_REPORTS = 1024  # Beyond this many unread reports of one closure, the oldest are dropped.


class Dispatcher:
    """Follows each batch from its start to its end, and tells the placements what it learns."""

    def __init__(self, scheduler: Scheduler, devices: Devices) -> None:
        self._devices = devices
        self._effects, self._timers = scheduler.effects, scheduler.timers
        self._queue, self._backlog = scheduler.queue, scheduler.backlog
        self._fleet, self._batches = scheduler.fleet, scheduler.batches
        self._reports = itertools.count()

    def dispatch(self) -> None:
        while self._fleet.idle and self._backlog.count:
            for head in self._backlog.heads():
                if (outcome := head.placement.start(head)) is Dispatch.TAKEN:
                    break
                if outcome is Dispatch.RESERVES:
                    return
            else:
                return

    def cancel(self, closure: Closure) -> None:
        if closure.number < 0:  # It is still waiting for room, and `put` will see this.
            closure.is_stopping = True
        elif not closure.is_settled:
            closure.placement.cancel(closure)

    # From the worker

    def on_result(self, worker: Worker, result: BatchResult) -> None:
        if worker.closures:
            self._resize_batches(worker, result)
            if not self._runs_again(worker, result) and worker.closures[0].placement.accepts(
                result
            ):
                self.take_values(worker, result.values)
                if result.ending != Ending.NOT_STARTED:
                    self._on_ending(worker, result)
        self.take_back(worker, keep=0)
        worker.is_busy = False
        worker.timeout_timer.stop()
        if result.is_poisoned and not worker.is_benched:
            self._fleet.kill(worker, "was replaced because its CUDA context was poisoned")
        self._fleet.release(worker)

    def on_report(self, worker: Worker, report: Report) -> None:
        for closure in worker.closures:
            if closure.number == report.closure:
                closure.reports = closure.reports or deque(maxlen=MAX_REPORTS)
                closure.reports.append((next(self._reports), report.value))
                self._effects.changed.append((Topic.REPORT, closure))
                return

    # From its supervisor

    def on_batch_closed(self, worker: Worker, claim: Claim) -> None:
        if not worker.is_busy or claim.batch != worker.batch:
            return
        self.take_values(worker, claim.values)
        self.take_back(worker, keep=max(claim.started - worker.finished, 0))
        if not (claim.loading or worker.timeout_timer.is_running):
            self._start_timeout(worker)

    def on_timing(self, worker: Worker, timing: Timing) -> None:
        if timing.batch == worker.batch and worker.timeout_timer.is_running:
            worker.timeout_timer.stop()
            if timing.is_running:
                self._start_timeout(worker)

    # Parts of a batch

    def take_values(self, worker: Worker, values: Sequence[Payload]) -> None:
        """`values` begin at the start of the batch, so some may have been taken already."""
        if not (values := values[worker.finished :]):
            return
        finished = worker.closures[: len(values)]
        del worker.closures[: len(values)]
        worker.finished += len(values)
        worker.timeout_timer.stop()
        placement = finished[0].placement
        if finished[0].failure is not None:  # It timed out, and then returned all the same.
            placement.stopped(finished.pop(0))
            values = values[1:]
        if finished:
            placement.finished(finished, values)

    def take_back(self, worker: Worker, keep: int) -> None:
        """Put back all but the first `keep` of the worker's closures, as those will not start."""
        if rest := worker.closures[keep:]:
            del worker.closures[keep:]
            rest[0].placement.put_back(rest, was_lost=False)
        if not (worker.is_doomed or any(map(self._batches.must_stop, worker.closures))):
            worker.kill_timer.stop()

    def _runs_again(self, worker: Worker, result: BatchResult) -> bool:
        """If the device may be to blame for the batch's error, put that closure back."""
        if not (result.is_device_error and result.failure):
            return False
        self.take_values(worker, result.values)
        if not self._devices.excuses(worker, result.failure):
            return False
        self.take_back(worker, keep=1)
        closure = worker.closures.pop()
        closure.placement.put_back([closure], was_lost=True)
        return True

    def _on_ending(self, worker: Worker, result: BatchResult) -> None:
        closure, failure = worker.closures.pop(0), result.failure
        if failure is not None:
            where = f"Raised by {closure}, attempt {closure.attempt}, on {worker}."
            failure.origin = f"{failure.origin} {where}".lstrip()
        if closure.failure is not None or result.ending == Ending.INTERRUPTED:
            closure.placement.stopped(closure)
        elif result.ending == Ending.END_OF_DATA:
            closure.placement.ran_out_of_data(closure, failure)
        else:
            assert failure is not None
            closure.placement.failed(closure, failure, is_final=False)

    def _resize_batches(self, worker: Worker, result: BatchResult) -> None:
        """Batches at most double, and shrink at once when calls turn out slow or large."""
        done = max(len(result.values), 1)
        fits = int(BATCH_SECONDS * done / max(result.seconds, 1e-9))
        was_cut_short = worker.finished + len(worker.closures) > len(result.values)
        for size in {closure.function.batch_size for closure in worker.closures}:
            wanted = done if was_cut_short else max(size.count, 2 * done)
            size.count = max(1, min(wanted, fits, MAX_BATCH))

    def _start_timeout(self, worker: Worker) -> None:
        if worker.closures and (timeout := worker.closures[0].options.timeout) is not None:
            worker.timeout_timer = self._timers.after(timeout, partial(self._time_out, worker))

    def _time_out(self, worker: Worker) -> None:
        if not worker.closures or self._batches.must_stop(closure := worker.closures[0]):
            return
        limit = closure.options.timeout
        error = ClosureTimeout(f"{closure} ran for more than {limit:g} s on {worker}")
        closure.failure = failures.capture(error)
        self.cancel(closure)
        if not closure.options.isolate:
            self._queue.cancel_all(closure.failure)
