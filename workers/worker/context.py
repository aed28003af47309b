"""`current()`: what a closure can know and ask for."""

import threading
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from workers.cancellation import CancellationManager

if TYPE_CHECKING:
    import numpy

    from workers.worker.datasets import Records
    from workers.worker.loop import Worker
    from workers.worker.temporaries import Temporaries


@dataclass(frozen=True)
class WorkerInfo:
    """A replacement has its predecessor's `index`, and one more in `restarts`."""

    index: int
    restarts: int


class Context:
    """One attempt of one closure."""

    def __init__(self, worker: "Worker", ticket: int, closure: int, attempt: int) -> None:
        self.worker: WorkerInfo = worker.info
        self.attempt: int = attempt  # 0, and one more after each lost worker
        self.cancellation = CancellationManager()
        self._worker = worker
        self._ticket = ticket
        self._closure = closure
        self._writes: Counter[int] = Counter()
        self._records: dict[int, Records] = {}

    def shield(self) -> AbstractContextManager[None]:
        """Put off `Interrupted` until the block ends. The kill after `grace` is not put off."""
        return self._worker.gate.hold()

    @cached_property
    def temporaries(self) -> "Temporaries":
        from workers.worker.temporaries import Temporaries

        return Temporaries(f"{self._worker.birth.scratch}/{self._ticket}", self._worker.gate)

    @cached_property
    def rng(self) -> "numpy.random.Generator":
        """Random numbers of this closure's own, the same on every attempt."""
        import numpy

        return numpy.random.default_rng([self._worker.start.seed, self._closure])

    def _end(self) -> None:
        if "temporaries" in vars(self):
            self.temporaries._end()


class _Here(threading.local):
    # A worker process sets this on the class, for every thread. With workers=0 only the
    # worker's own thread has it.
    worker: "Worker | None" = None


here = _Here()


def current() -> Context:
    """The running closure's context."""
    if here.worker is None or (context := here.worker.current()) is None:
        raise RuntimeError(
            "current() works only inside a closure; `setup` and `per_worker` functions get "
            "the worker as their argument"
        )
    return context
