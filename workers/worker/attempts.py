"""One attempt of one closure, and finding the attempt that a thread or task works for.

Work belongs to the attempt that began it, for good. A thread can outlive its attempt, so
"whichever closure is running" is only the last resort. `Worker.owner` has the order.
"""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from workers.cancellation import CancellationManager
from workers.errors import Interrupted
from workers.wire.messages import Run

if TYPE_CHECKING:
    from workers.worker.datasets import Records

# Set while an `async def` closure runs. The event loops copy it to the threads that they start.
inherited: "ContextVar[Attempt | None]" = ContextVar("attempt", default=None)

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


class Attempt:
    """Made only for a closure that needs it, as that would double the cost of a tiny one."""

    def __init__(self, run: Run, ticket: int, closure: int, number: int) -> None:
        self.run = run
        self.ticket = ticket
        self.closure = closure
        self.number = number
        self.has_ended = False
        self.has_talked = False  # to the coordinator
        # These number its writes to each hosted object.
        self.writes: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        self.records: dict[int, Records] = {}  # by dataset
        self.context: Any = None
        self.temporaries: Any = None

    @property
    def cancellation(self) -> CancellationManager:
        # It is made on demand, and `setdefault` is atomic against the signal handler.
        manager: CancellationManager = vars(self).get("_manager") or vars(self).setdefault(
            "_manager", CancellationManager()
        )
        return manager

    def require_running(self, what: str) -> None:
        if self.has_ended:
            raise Interrupted(
                f"{what} belongs to an attempt that has ended. Have a closure wait for the "
                "threads that it starts, and give them its own arguments."
            )


class Strays:
    """The threads that failed or cancelled attempts have left behind."""

    def __init__(self) -> None:
        self._before: list[threading.Thread] = []
        self._owners: weakref.WeakKeyDictionary[threading.Thread, Attempt]
        self._owners = weakref.WeakKeyDictionary()

    def begin_batch(self) -> None:
        self._before = threading.enumerate()

    def leave_with(self, attempt: Attempt) -> None:
        for thread in set(threading.enumerate()).difference(self._before):
            # A pool's threads go on to serve later closures.
            if getattr(getattr(thread, "_target", None), "__module__", None) not in _POOLS:
                self._owners[thread] = attempt

    def owner(self) -> Attempt | None:
        return self._owners.get(threading.current_thread()) if self._owners else None
