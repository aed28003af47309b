"""`current()`: what a closure can know and ask for."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from workers.common.remote.handles import WorkerInfo, this_thread
from workers.common.waiting.cancellation import CancellationManager
from workers.process.interrupts import InterruptGuard
from workers.wire.protocol.worker import StepRank
from workers.worker.attempts import Attempt
from workers.worker.channel import ClosureChannel
from workers.worker.micro_batches import MicroBatches, StepAttempt
from workers.worker.temporaries import Temporaries
from workers.worker.waiting import Waiter

if TYPE_CHECKING:
    import numpy


class Context:
    """One attempt of one closure."""

    def __init__(
        self,
        attempt: Attempt,
        worker: WorkerInfo,
        channel: ClosureChannel,
        guard: InterruptGuard,
        waiter: Waiter,
        scratch: str,
        micro_batches: MicroBatches,
    ) -> None:
        self.worker: WorkerInfo = worker
        self.attempt: int = attempt.number  # It is 0, and one more after each lost worker.
        self._attempt = attempt
        self._channel = channel
        self._guard = guard
        self._waiter = waiter
        self._scratch = scratch
        self._micro_batches = micro_batches

    @property
    def cancellation(self) -> CancellationManager:
        """Cancelled when this attempt is, shielded or not."""
        return self._attempt.cancellation

    def shield(self) -> AbstractContextManager[None]:
        """Put off `Interrupted` until the block ends. The kill after `grace` is not put off."""
        return self._guard.mask()

    @cached_property
    def temporaries(self) -> Temporaries:
        self._attempt.require_running("this context")
        return Temporaries(f"{self._scratch}/{self._attempt.call_id}", self._attempt, self._guard)

    @cached_property
    def rng(self) -> "numpy.random.Generator":
        """Random numbers of this closure's own, the same on every attempt.

        In a micro-batch they depend only on the seed, the step and the rank. In the body of a loop
        they depend on the seed, the step, and how many closures that body has scheduled before.
        """
        import numpy

        batch, closure = self._attempt.batch, self._attempt.closure
        seed, place = batch.seed, batch.role
        if isinstance(place, StepRank):
            key = place.step, place.rank
            return numpy.random.default_rng(numpy.random.SeedSequence(seed, spawn_key=key))
        return numpy.random.default_rng(batch.seeds.get(closure) or [seed, closure])

    @property
    def step(self) -> int | None:
        """The number of the step that this micro-batch is part of. Elsewhere it is None."""
        place = self._attempt.batch.role
        return place.step if isinstance(place, StepRank) else None

    def report(self, value: object) -> None:
        """Send a small value, such as a loss, to whoever reads `reports` of this closure."""
        self._channel.report(value)

    # In a gang. In an `async def`, the three collectives are awaited.

    @property
    def rank(self) -> int:
        """A gang member's place in its gang, or a micro-batch's in its step. The first is 0."""
        place = self._attempt.batch.role
        return place.rank if isinstance(place, StepRank) else self._channel.membership.rank

    @property
    def size(self) -> int:
        return self._channel.membership.size

    def all_reduce(
        self, value: Any, op: Literal["sum", "mean", "prod", "min", "max"] = "sum"
    ) -> Any:
        """Combine every member's number or array, or each one in a list, tuple or dict."""
        return self._waiter.run(self._channel.all_reduce, value, op)

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """The value that the member of rank `root` passed."""
        return self._waiter.run(self._channel.broadcast, value, root)

    def barrier(self) -> Any:
        return self._waiter.run(self._channel.barrier)

    @cached_property
    def rendezvous(self) -> str:
        """An `init_method` for `torch.distributed`, new on each attempt. Every member must
        read it, as the first reading is a collective.
        """
        return self._channel.rendezvous()

    # In a partial run

    def take(self, name: str) -> Any:
        """Wait for a feed. In an `async def`, this is awaited."""
        return self._waiter.run(self._channel.take, name)

    def give(self, name: str, value: Any) -> None:
        self._channel.give(name, value)


def warn(text: str) -> None:
    """For this library's own code in a closure: show a `RuntimeWarning` in the user's process."""
    current()._channel.warn(text)  # noqa: SLF001


def has_run_out(error: BaseException) -> bool:
    """Whether the error is the end of a shard that the running closure is reading."""
    return current()._attempt.has_run_out(error)  # noqa: SLF001


def micro_batch() -> StepAttempt | None:
    """For this library's own code in a closure. None unless that is a micro-batch."""
    context = current()
    return None if context.step is None else context._micro_batches.of(context._attempt)  # noqa: SLF001


def current() -> Context:
    """The running closure's context."""
    context: Context | None = this_thread.worker.context() if this_thread.worker else None
    if context is None:
        raise RuntimeError(
            "current() works only inside a closure; `setup` and `per_worker` functions get "
            "the worker as their argument"
        )
    return context
