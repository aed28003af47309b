"""Reading a dataset's shards on a worker."""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from workers.handover import Handover
from workers.wire.messages import Lease, Reading
from workers.worker.attempts import Attempt
from workers.worker.context import here, is_upstream
from workers.worker.residents import Resident

if TYPE_CHECKING:
    from workers.worker.loop import Worker

_END, _NOT_YET = object(), object()


@dataclass(frozen=True)
class Shard:
    """Which part of a dataset to make. `seed` differs for every shard and epoch."""

    index: int
    count: int
    epoch: int
    seed: int


class DatasetReader(Resident):
    def __init__(self, make: Callable[[Shard], Iterable[Any]], count: int) -> None:
        self._make = make
        self._count = count
        self._cursors: dict[int, Cursor] = {}

    def get(self) -> "Records":
        attempt = self.worker.current()
        assert attempt is not None
        (lease,) = (lease for lease in self.worker.run.leases if lease.dataset == self.handle)
        records = attempt.records[self.handle] = Records(self.worker, attempt, self._cursor(lease))
        return records

    def close(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()

    def _cursor(self, lease: Lease) -> "Cursor":
        shard = Shard(lease.shard, self._count, lease.epoch, lease.seed)
        if any(cursor.shard.epoch != shard.epoch for cursor in self._cursors.values()):
            self.close()
        cursor = self._cursors.get(shard.index)
        if cursor is None or not cursor.move_to(shard, lease.position):
            if cursor is not None:
                cursor.close()
            cursor = Cursor(self.worker, self._make, shard, lease.position)
            self._cursors[shard.index] = cursor
        return cursor


class Cursor:
    """A place in a shard. The user's iterator runs on a thread, where no interrupt reaches it."""

    def __init__(
        self, worker: "Worker", make: Callable[[Shard], Iterable[Any]], shard: Shard, position: int
    ) -> None:
        self.shard = shard
        self._position = position
        self._is_fetching = self._is_spent = False
        system = worker.birth.system
        self._wanted: Handover[int | None] = system.queue()
        self._fetched: deque[tuple[Any, BaseException | None]] = deque()
        self._bell: Handover[None] = system.queue()
        system.start_thread(partial(self._fetch, worker, make))

    def move_to(self, shard: Shard, position: int) -> bool:
        """Skip forward, or return False if the shard has to be made again."""
        behind = position < self._position or (self._is_fetching and position != self._position)
        if self._is_spent or behind or shard != self.shard:
            return False
        self._position = position
        return True

    def ask(self, asker: Attempt) -> None:
        self._asker = asker
        if not self._is_fetching:
            self._is_fetching = True
            self._wanted.put(self._position)

    def wait(self, seconds: float) -> bool:
        """Whether the record has come. It stays here until `take`, whatever interrupts this."""
        try:
            while not self._fetched:
                self._bell.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def take(self) -> Any:
        if not self._fetched:
            return _NOT_YET  # or another of the closure's threads or tasks was quicker
        record, error = self._fetched.popleft()
        self._is_fetching = False
        self._is_spent = record is _END
        if self._is_spent:
            self._fetched.append((record, error))
            self._is_fetching = True
        else:
            self._position += 1
        if error is not None:
            raise error
        return record

    @property
    def is_at_end(self) -> bool:
        """After `wait`. An error is not the end: it is for the closure to meet."""
        record, error = self._fetched[0]
        return record is _END and error is None

    def close(self) -> None:
        self._wanted.put(None)

    def _fetch(self, worker: "Worker", make: Callable[[Shard], Iterable[Any]]) -> None:
        here.worker = worker
        is_upstream.set(True)
        records, passed = None, 0
        while (position := self._wanted.get()) is not None:
            record, error = _END, None
            try:
                if records is None:
                    records = iter(make(self.shard))
                for _ in range(position - passed):
                    # Skipping forward is our recovery, and no part of the closure's `timeout`.
                    worker.restart_timeout(self._asker)
                    if next(records, _END) is _END:
                        break
                else:
                    if position > passed:
                        worker.restart_timeout(self._asker)
                    record = next(records, _END)
            except BaseException as raised:
                error = raised
            passed = position + 1
            self._fetched.append((record, error))
            self._bell.put(None)
            if record is _END:
                return


class Records:
    """What a closure gets for a dataset: an iterator over the shard that it has leased."""

    def __init__(self, worker: "Worker", attempt: Attempt, cursor: Cursor) -> None:
        self.shard = cursor.shard
        self._worker = worker
        self._cursor = cursor
        self._attempt = attempt
        self._reading = Reading(taken=0, exhausted=False)
        self._lock = worker.birth.system.lock()

    def __iter__(self) -> "Records":
        return self

    def __next__(self) -> Any:
        while (record := self._take()) is _NOT_YET:
            self._fetch()
        if record is _END:
            raise StopIteration
        return record

    def __aiter__(self) -> "Records":
        return self

    async def __anext__(self) -> Any:
        while (record := self._take()) is _NOT_YET:
            self._ask()
            await self._worker.birth.system.offload(self._cursor.wait, self._worker.PATIENCE)
        if record is _END:
            raise StopAsyncIteration
        return record

    def _final_reading(self) -> Reading:
        """Once the attempt has ended. A thread of its may be in the middle of taking a record."""
        with self._lock:
            return self._reading

    def _require_one(self) -> None:
        """Before the closure begins. If it found the shard empty itself, it might still write or
        fail, and its run on the next shard would then have its writes taken for repeats.
        """
        self._fetch()
        if self._cursor.is_at_end:
            next(self)

    def _fetch(self) -> None:
        self._ask()
        while not self._cursor.wait(self._worker.PATIENCE):
            self._worker.check_cancelled()
            self._ask()

    def _ask(self) -> None:
        with self._turn():
            self._cursor.ask(self._attempt)

    def _take(self) -> Any:
        with self._turn():
            if (record := self._cursor.take()) is not _NOT_YET:
                self._reading.exhausted = record is _END
                self._reading.taken += record is not _END
        return record

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._worker.gate.hold(), self._lock:
            self._attempt.require_running("this iterator")
            yield
