"""`current()`: what a closure can know and ask for."""

import threading
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from workers.cancellation import CancellationManager
from workers.worker.attempts import Attempt
from workers.worker.talk import Talk

if TYPE_CHECKING:
    import numpy

    from workers.worker.loop import Worker
    from workers.worker.temporaries import Temporaries


@dataclass(frozen=True)
class WorkerInfo:
    """A replacement has its predecessor's `index`, and one more in `restarts`."""

    index: int
    restarts: int


class Context:
    """One attempt of one closure."""

    def __init__(self, worker: "Worker", attempt: Attempt) -> None:
        self.worker: WorkerInfo = worker.info
        self.attempt: int = attempt.number  # 0, and one more after each lost worker
        self._worker = worker
        self._attempt = attempt

    @property
    def cancellation(self) -> CancellationManager:
        """Cancelled when this attempt is, shielded or not."""
        return self._attempt.cancellation

    def shield(self) -> AbstractContextManager[None]:
        """Put off `Interrupted` until the block ends. The kill after `grace` is not put off."""
        return self._worker.gate.hold()

    @cached_property
    def temporaries(self) -> "Temporaries":
        from workers.worker.temporaries import Temporaries

        self._attempt.require_running("this context")
        path = f"{self._worker.birth.scratch}/{self._attempt.ticket}"
        self._attempt.temporaries = temporaries = Temporaries(path, self._worker.gate)
        return temporaries

    @cached_property
    def rng(self) -> "numpy.random.Generator":
        """Random numbers of this closure's own, the same on every attempt."""
        import numpy

        return numpy.random.default_rng([self._attempt.run.seed, self._attempt.closure])

    def report(self, value: object) -> None:
        """Send a small value, such as a loss, to whoever reads `reports` of this closure."""
        self._talk.report(value)

    # In a gang. In an `async def`, the three collectives are awaited.

    @property
    def rank(self) -> int:
        return self._talk.seat.rank

    @property
    def size(self) -> int:
        return self._talk.seat.size

    def all_reduce(
        self, value: Any, op: Literal["sum", "mean", "prod", "min", "max"] = "sum"
    ) -> Any:
        """Combine every member's number or array, or each one in a list, tuple or dict."""
        return self._worker.blocking(self._talk.all_reduce, value, op)

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """The value that the member of rank `root` passed."""
        return self._worker.blocking(self._talk.broadcast, value, root)

    def barrier(self) -> Any:
        return self._worker.blocking(self._talk.barrier)

    @cached_property
    def rendezvous(self) -> str:
        """An `init_method` for `torch.distributed`, new on each attempt. Every member must
        read it, as the first reading is a collective.
        """
        return self._talk.rendezvous()

    # In a partial run

    def take(self, name: str) -> Any:
        """Wait for a feed. In an `async def`, this is awaited."""
        return self._worker.blocking(self._talk.take, name)

    def give(self, name: str, value: Any) -> None:
        self._talk.give(name, value)

    @cached_property
    def _talk(self) -> Talk:
        return Talk(self._worker, self._attempt)


class _Here(threading.local):
    # A worker process sets this on the class, for every thread. With workers=0 only the
    # worker's own thread has it.
    worker: "Worker | None" = None


here = _Here()
# True where a dataset's own function runs, which is no part of any attempt.
is_upstream: ContextVar[bool] = ContextVar("is_upstream", default=False)


def current() -> Context:
    """The running closure's context."""
    if here.worker is None or (attempt := here.worker.owner()) is None:
        raise RuntimeError(
            "current() works only inside a closure; `setup` and `per_worker` functions get "
            "the worker as their argument"
        )
    context: Context = attempt.context
    return context
