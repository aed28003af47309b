"""One attempt of one closure, and finding the attempt that a thread or task works for.

Work belongs for good to the attempt that began it. A thread can outlive its attempt, so
"whichever closure is running" is only the last resort. `Attempts.owner` has the order.
"""

import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from workers.common.errors import Interrupted
from workers.common.waiting.cancellation import CancellationManager
from workers.process.leftovers import is_from_pool
from workers.process.progress import ProgressBuffer, call_id
from workers.steps.sums import Sum
from workers.wire.protocol.base import Payload
from workers.wire.protocol.steps import Form, Target
from workers.wire.protocol.worker import Reading, Rerun, RunBatch, StepRank

if TYPE_CHECKING:
    from workers.arenas.flats import Flat


@dataclass
class Draft:
    """A flat that an attempt is writing. Without a `ticket`, it is in the worker's own memory."""

    flat: "Flat"
    ticket: int = 0
    is_written: bool = False


class Attempt:
    """It is made only for a closure that needs it, as making one would double a tiny one's cost."""

    def __init__(self, batch: RunBatch, call: int) -> None:
        self.batch = batch
        self.call_id = call
        self.closure, self.number, _, _ = batch.calls[call - call_id(batch.batch, 0)]
        self.has_ended = self.has_written = False
        self.has_sent = False  # Whether it has sent the coordinator a message of its own.
        # For each hosted object, this numbers the attempt's writes to it.
        self.writes: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        self.calls: Counter[str] = (
            Counter()
        )  # It numbers the calls of each method, for their seeds.
        self.readers: dict[int, ShardReader] = {}  # The keys are the datasets' handles.
        self.contributions: dict[Target, Payload | Sum] = {}  # A micro-batch sends them at its end.
        self.drafts: dict[Target, dict[Form, Draft]] = {}
        self.has_reported = False
        self.rerun = Rerun.NO
        self.clean_up: Callable[[], object] | None = None
        self.context: Any = None

    @property
    def cancellation(self) -> CancellationManager:
        # It is made on demand, and `setdefault` is atomic against the signal handler.
        manager: CancellationManager = vars(self).get("_manager") or vars(self).setdefault(
            "_manager", CancellationManager()
        )
        return manager

    def has_run_out(self, error: BaseException) -> bool:
        has_ended = any(reader.reading().exhausted for reader in self.readers.values())
        return has_ended and is_end_of_data(error)

    def require_running(self, what: str) -> None:
        if self.has_ended:
            raise Interrupted(
                f"{what} belongs to an attempt that has ended. Have a closure wait for the "
                "threads that it starts, and give them its own arguments."
            )


def is_end_of_data(error: BaseException) -> bool:
    """A generator or a coroutine turns a StopIteration that leaves it into a RuntimeError."""
    cause = error.__cause__ if isinstance(error, RuntimeError) else error
    return isinstance(cause, StopIteration | StopAsyncIteration)


def seed_of(batch: RunBatch, closure: int) -> str:
    """A closure's seed for the global generators. A micro-batch's follows its step and rank."""
    if isinstance(place := batch.role, StepRank):
        return f"{batch.seed} step {place.step} rank {place.rank}"
    return str(batch.seeds.get(closure) or f"{batch.seed} closure {closure}")


class ShardReader(Protocol):
    def require_record(self) -> None:
        """Raise StopIteration if the shard has no record left for the closure to begin with."""

    def look_ahead(self) -> None:
        """Find out whether the shard has another record, and keep that for the next closure."""

    def wait_for_read(self, seconds: float) -> bool:
        """Whether the read that is under way, if there is one, ends within `seconds`."""

    def reading(self) -> Reading:
        """What the attempt has read, once it has ended."""


# This is set while an `async def` closure runs. Event loops copy it to the threads they start.
inherited: ContextVar[Attempt | None] = ContextVar("attempt", default=None)
# This is true where a dataset's own function runs, which is no part of any attempt.
in_dataset_function: ContextVar[bool] = ContextVar("in_dataset_function", default=False)


class Attempts:
    """Owns a worker's running attempt, and remembers the threads that earlier ones left behind."""

    batch: RunBatch

    def __init__(self, progress: ProgressBuffer) -> None:
        self.call_id = 0  # It is set from a closure's unpickling to its clean-up.
        self.made: Attempt | None = None  # The running attempt, if anything has asked for it.
        self._progress = progress
        self._thread = threading.get_ident()
        self._lock = threading.RLock()  # A signal's handler may ask for the attempt too.
        self.threads_before: list[threading.Thread] = []
        self._leftovers: weakref.WeakKeyDictionary[threading.Thread, Attempt]
        self._leftovers = weakref.WeakKeyDictionary()

    def begin_batch(self, batch: RunBatch) -> None:
        self.batch, self.threads_before = batch, threading.enumerate()

    def running(self) -> Attempt | None:
        if self.made is None and self.call_id:
            with self._lock:
                if self.made is None and (call := self.call_id):
                    self.made = Attempt(self.batch, call)
            self.pass_on_cancel()
        return self.made

    def owner(self, holder: Attempt | None = None) -> Attempt | None:
        """The attempt for which the calling thread works. `holder` was given the handle in use."""
        if threading.get_ident() == self._thread:
            return self.running()
        leftover = self._leftovers.get(threading.current_thread())
        return inherited.get() or holder or leftover or self.running()

    def end(self) -> Attempt | None:
        with self._lock:
            attempt, self.made, self.call_id = self.made, None, 0
        if attempt is not None:
            attempt.has_ended = True
        return attempt

    def keep_leftover_threads(self) -> None:
        """Tie the threads that a failed or cancelled attempt has started to that attempt."""
        if (attempt := self.running()) is not None:
            for thread in set(threading.enumerate()).difference(self.threads_before):
                if not is_from_pool(thread):  # A pool's threads go on to serve later closures.
                    self._leftovers[thread] = attempt

    def pass_on_cancel(self) -> None:
        """Cancel the running attempt's manager, if the supervisor has told the attempt to stop."""
        attempt = self.made
        if attempt is not None and attempt.call_id == self._progress.interrupted_call:
            attempt.cancellation.start_cancel()

    def restart_timeout(self, attempt: Attempt | None) -> None:
        if attempt is not None and not attempt.has_ended:
            self._progress.restart_timeout()
