"""A worker's place in one shard of a dataset."""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from workers.common.handles import RunningWorker, Shard, this_thread
from workers.common.queues import InterruptSafeQueue
from workers.process.system import System
from workers.worker.attempts import in_dataset_function

END, NOT_YET = object(), object()


class Cursor:
    """Owns the user's iterator, which runs on a thread of its own where no interrupt reaches it.

    The closure's side asks for a record, waits, and takes it. A record that has been fetched
    stays here until it is taken, so a closure that is cancelled while it waits loses nothing.
    """

    def __init__(
        self, make: Callable[[Shard], Iterable[Any]], shard: Shard, position: int, system: System
    ) -> None:
        self.shard = shard
        self._position = position
        self._is_fetching = self._has_ended = False
        self._wanted: InterruptSafeQueue[int | None] = system.queue()
        self._fetched: deque[tuple[Any, BaseException | None]] = deque()
        self._wake_up: InterruptSafeQueue[None] = system.queue()
        self._on_skip: Callable[[], object] = lambda: None
        system.start_thread(partial(self._fetch, this_thread.worker, make))

    def move_to(self, shard: Shard, position: int) -> bool:
        """Skip forward, or return False if the shard has to be made again."""
        is_behind = position < self._position or (self._is_fetching and position != self._position)
        if self._has_ended or is_behind or shard != self.shard:
            return False
        self._position = position
        return True

    def ask(self, on_skip: Callable[[], object]) -> None:
        """Start fetching the next record. `on_skip` is called while earlier ones are skipped."""
        self._on_skip = on_skip
        if not self._is_fetching:
            self._is_fetching = True
            self._wanted.put(self._position)

    def wait(self, seconds: float) -> bool:
        """Whether the record has come."""
        try:
            while not self._fetched:
                self._wake_up.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def take(self) -> Any:
        """The record, or END, or NOT_YET if it has not come or another thread has taken it."""
        if not self._fetched:
            return NOT_YET
        record, error = self._fetched[0]
        if record is END:
            self._has_ended = True
        else:
            self._fetched.popleft()
            self._is_fetching, self._position = False, self._position + 1
        if error is not None:
            raise error
        return record

    @property
    def is_at_end(self) -> bool:
        """For use after `wait`. An error is not the end, because the closure must meet it."""
        record, error = self._fetched[0]
        return record is END and error is None

    def close(self) -> None:
        self._wanted.put(None)

    def _fetch(self, worker: RunningWorker | None, make: Callable[[Shard], Iterable[Any]]) -> None:
        this_thread.worker = worker
        in_dataset_function.set(True)
        records, passed = None, 0
        while (position := self._wanted.get()) is not None:
            record, error = END, None
            try:
                if records is None:
                    records = iter(make(self.shard))
                if self._skip(records, position - passed):
                    record = next(records, END)
            except BaseException as raised:
                error = raised
            passed = position + 1
            self._fetched.append((record, error))
            self._wake_up.put(None)
            if record is END:
                return

    def _skip(self, records: Iterator[Any], count: int) -> bool:
        for _ in range(count):
            self._on_skip()
            if next(records, END) is END:
                return False
        if count:
            self._on_skip()
        return True
