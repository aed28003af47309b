"""A micro-batch on its worker: gathering its contributions, and sending them when it ends.

A model's dense gradients are written to a slot, and only the slot's ticket is sent.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from workers.common.machine import gpus, heap
from workers.common.remote.hosted import Call
from workers.common.remote.methods import Access
from workers.common.waiting.queues import InterruptSafeQueue
from workers.process.arguments import SpawnArguments
from workers.process.interrupts import InterruptGuard
from workers.steps.sums import Sum
from workers.wire.protocol.base import Payload
from workers.wire.protocol.steps import BucketsReady, Contribution, Form, Target, Written
from workers.wire.protocol.worker import REPLICATED, BatchResult, Rerun, StepRank
from workers.wire.serialization.payloads import pack, unpack
from workers.worker.attempts import Attempt, Attempts, Draft
from workers.worker.servers import Outgoing, ServerConnections

# A kernel that writes to read-only memory poisons the context, but a copy into it gives only this.
_REFUSED_COPY = "CUDA error: invalid argument"


class RunAgain(Exception):
    """The attempt's `rerun` says why."""


class MicroBatches:
    def __init__(
        self,
        arguments: SpawnArguments,
        attempts: Attempts,
        servers: ServerConnections,
        guard: InterruptGuard,
    ) -> None:
        self._arguments = arguments
        self._attempts = attempts
        self._servers = servers
        self._guard = guard
        self._lock = threading.RLock()
        self._announcements: InterruptSafeQueue[Callable[[], object]] | None = None

    def run(self, closure: Callable[[], Any], result: BatchResult) -> Any:
        """After the closure, this looks one record ahead in each of its shards.

        Knowing whether a shard has another record lets the coordinator hand out the next step's
        shards all at once, and still in the order of a serial loop.
        """
        attempt = self._attempts.running()
        assert attempt is not None
        self._servers.network_seconds = 0.0
        try:
            returned = closure()
        except Exception as error:
            if self._arguments.progress.has_mapped_weights:
                result.is_poisoned = gpus.is_poisoned()
                if result.is_poisoned or _REFUSED_COPY in str(error):
                    attempt.rerun = Rerun.FAULTED
            if attempt.rerun or attempt.has_run_out(error):
                self._send(attempt, result)
            raise
        self._send(attempt, result)
        for reader in attempt.readers.values():
            reader.look_ahead()
        return returned

    def contribute(self, calls: Sequence[Call], attempt: Attempt) -> None:
        """Each value is packed at once, because the closure may go on to change what it passed."""
        for call in calls:
            target, total = _target_of(call), Sum.of(_value_of(call), call.weight)
            with self.writing(attempt, f"this call of {call.name}"):
                if (earlier := attempt.contributions.get(target)) is None:
                    attempt.contributions[target] = pack(total)  # A single one is sent like this.
                else:
                    earlier = earlier if isinstance(earlier, Sum) else unpack(earlier)
                    attempt.contributions[target] = earlier + unpack(pack(total))

    @contextmanager
    def writing(self, attempt: Attempt, what: str) -> Iterator[None]:
        """Keeps a thread that the closure has left running away from what has been reported."""
        with self._guard.mask(), self._lock:
            attempt.require_running(what)
            if attempt.has_reported:
                raise RuntimeError(f"{what} came after its micro-batch had returned")
            yield

    def announce(self, attempt: Attempt, call: Call, draft: Draft, buckets: list[int]) -> None:
        """Tell the server of these buckets once the device has written them. This does not wait."""
        written = Written(draft.flat.form, draft.flat.origin, draft.ticket)
        outgoing = self._outgoing(BucketsReady, attempt, _target_of(call), [written], buckets)
        if self._announcements is None:
            self._announcements = queue = self._arguments.system.queue()
            self._arguments.system.start_thread(partial(_run_all, queue))
        self._announcements.put(draft.flat.device.mark())
        self._announcements.put(partial(self._servers.post, outgoing))

    def of(self, attempt: Attempt) -> "StepAttempt":
        return StepAttempt(self, attempt, self._arguments, self._servers)

    # Sending

    def _send(self, attempt: Attempt, result: BatchResult) -> None:
        with self._lock:
            attempt.has_reported = True
        if attempt.rerun:
            result.rerun = attempt.rerun
            raise RunAgain from None
        totals = {
            at: pack(each) if isinstance(each, Sum) else each
            for at, each in attempt.contributions.items()
        }
        homes = sorted({self._servers.home(each.handle) for each in totals})
        if not self._deliver(attempt, totals, has_slots=True):
            # All are sent again, since a step's holder must be one replica for all its objects.
            self._deliver(attempt, totals, has_slots=False)
        attempt.contributions, attempt.drafts = {}, {}
        result.holder, result.contributed_to = self._servers.holder, homes
        result.network_seconds = self._servers.network_seconds

    def _deliver(self, attempt: Attempt, totals: dict[Target, Payload], has_slots: bool) -> bool:
        outgoing = []
        for target, total in totals.items():
            drafts = attempt.drafts.get(target, {}).values()
            flats = [_written(each, has_slots) for each in drafts if each.is_written]
            outgoing.append(self._outgoing(Contribution, attempt, target, flats, total))
        return all(self._servers.exchange(outgoing, attempt, is_write=True))

    def _outgoing(self, kind: Any, attempt: Attempt, target: Target, *rest: object) -> Outgoing:
        at, stamp = _place(attempt), self._servers.stamp(attempt)
        message = kind(0, stamp, target, at.round, at.rank, at.ranks, at.goal, *rest)
        return Outgoing(target.handle, target.name, message)


class StepAttempt:
    """One attempt of a micro-batch, as a model's blocks see it."""

    def __init__(
        self,
        batches: MicroBatches,
        attempt: Attempt,
        arguments: SpawnArguments,
        servers: ServerConnections,
    ) -> None:
        self._attempt, self._servers, self._place = attempt, servers, _place(attempt)
        self.worker, self.round = arguments.id, self._place.round
        # Whether it may be given memory that it would be a fault to write to.
        self.may_map = self._place.maps_weights and arguments.is_own_process
        self._progress = arguments.progress
        self.writing = partial(batches.writing, attempt)
        self.announce = partial(batches.announce, attempt)

    def note_mapped(self) -> None:
        self._progress.note_mapped_weights()
        heap.keep_freed_memory()  # Each backward pass allocates the same gradients again.

    def streams(self, handle: int) -> bool:
        return self._place.streams and self._servers.home(handle) == REPLICATED

    def drafts(self, call: Call) -> dict[Form, Draft]:
        return self._attempt.drafts.setdefault(_target_of(call), {})

    def run_again(self, why: Rerun) -> None:
        """Whatever the closure goes on to do, this attempt will not count."""
        self._attempt.rerun = why


def _place(attempt: Attempt) -> StepRank:
    assert isinstance(attempt.batch.role, StepRank)
    return attempt.batch.role


def _written(draft: Draft, has_slots: bool) -> Written:
    from workers.arenas.flats import as_block

    flat = draft.flat
    present = flat.present.to_bytes(-(-flat.present.bit_length() // 8))
    data = None if has_slots and draft.ticket else as_block(flat.memory)
    return Written(flat.form, flat.origin, draft.ticket, present, data)


def _run_all(jobs: InterruptSafeQueue[Callable[[], object]]) -> None:
    while True:
        jobs.get()()


def _target_of(call: Call) -> Target:
    if call.access not in (Access.MEAN, Access.SUM):
        raise RuntimeError(
            f"a micro-batch cannot call {call.name}, which is an ordinary write. Mark the "
            "method @coordinator.accumulated, or @coordinator.read_only if it changes nothing; "
            "or make the call in the body of the loop."
        )
    return Target(call.remote.handle, call.method, call.remote.name, call.access is Access.MEAN)


def _value_of(call: Call) -> Any:
    if len(values := [*call.arguments[0], *call.arguments[1].values()]) != 1:
        raise TypeError(
            f"{call.name} is accumulated, so it takes one argument and not {len(values)}. "
            "Put several values in a tuple or a dict."
        )
    return values[0]
