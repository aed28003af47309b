"""`c.steps`: the training loop, as its caller sees it. `core.steps` runs the steps."""

import math
import warnings
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from coordinator import checks
from coordinator.api.signals import CaughtSignals
from coordinator.api.streams import END, Source
from coordinator.core import Closure, Options, Round, StepLoop, StepPlan, Stopped, Topic
from coordinator.scheduling.closures import Closures, value_of
from coordinator.scheduling.options import ScheduleOptions, check_options
from coordinator.scheduling.turns import move_servers
from workers.common.errors import ClosureCancelled, ClosureTimeout, CoordinatorError, ServerLost
from workers.common.remote.handles import id_of
from workers.common.waiting.cancellation import CancellationManager, ambient
from workers.steps.look_ahead import look_ahead
from workers.wire.serialization import failures

if TYPE_CHECKING:
    from coordinator.checkpoints.automatic import AutomaticSaves

T = TypeVar("T")
ErrorKinds = type[Exception] | Iterable[type[Exception]]

_ONE_RUN = (
    "A coordinator has one loop of steps at a time, and `stop` and `epochs` count from the start "
    "of its first. Use one coordinator for each run."
)


@dataclass(frozen=True)
class Step(Generic[T]):
    """A step that has been applied. `values` are its micro-batches' results, by rank.

    `skipped` has the error of each rank that `skip` has left out.
    """

    number: int
    epoch: int
    values: list[T]
    skipped: dict[int, Exception] = field(default_factory=dict)

    def finish(self) -> None:
        """End the loop after this body. If the script is run again, the loop trains no further."""
        steps = vars(self).get("_steps", lambda: None)()
        if steps is None or not steps.is_open:
            raise RuntimeError("`finish` is for the body of the loop that has given this step")
        steps.finish()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.number, self.epoch, self.values, self.skipped)


def plan_steps(
    closures: Closures,
    prepare: Callable[[Options], Closure],
    options: ScheduleOptions,
    accumulate: int,
    stop: int | None,
    epochs: int | None,
    max_staleness: int,
    backups: bool | None,
    skip: ErrorKinds,
) -> StepPlan:
    kinds = _skipped_kinds(skip)
    accumulate = checks.size("accumulate", accumulate, 1)
    max_staleness = checks.size("max_staleness", max_staleness)
    last_step = math.inf if stop is None else checks.count("stop", stop)
    last_epoch = math.inf if epochs is None else checks.count("epochs", epochs)
    if not isinstance(backups, bool | None):
        raise TypeError(f"`backups` must be True, False or None, not {backups!r}")
    if "isolate" in options:
        raise TypeError("`steps` has no option `isolate`: a step fails whole if a micro-batch does")
    # A micro-batch's error must wait for its own step, so the loop passes it on, and not the queue.
    isolated = check_options(**options, isolate=True)  # type: ignore[misc]
    micro_batch = prepare(isolated)
    if epochs is not None and not micro_batch.datasets:
        closures.discard(micro_batch)
        raise ValueError("`epochs` needs a dataset among the closure's arguments; or use `stop`")
    datasets = [each for each in micro_batch.handles or () if id_of(each) in micro_batch.datasets]
    if (
        datasets
        and (shards := closures.waits.core.shard_count(micro_batch.datasets[0])) < accumulate
    ):
        warnings.warn(
            f"the dataset has {shards} shard(s), so only that many of a step's {accumulate} "
            "micro-batches can run at once. Give it at least as many shards as `accumulate`.",
            RuntimeWarning,
            stacklevel=4,
        )
    looking = msgspec.structs.replace(isolated, name="look ahead")
    look = closures.prepare(look_ahead, (datasets,), None, looking)
    return StepPlan(
        micro_batch, look, accumulate, last_step, last_epoch, max_staleness, backups, kinds
    )


def _skipped_kinds(skip: Any) -> frozenset[str]:
    kinds = [*skip] if isinstance(skip, tuple | list | set | frozenset) else [skip]
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(f"`skip` takes classes of errors, such as ValueError, not {kind!r}")
        if issubclass(kind, CoordinatorError) and kind is not ClosureTimeout:
            raise ValueError(
                f"`skip` cannot take {kind.__name__}, or faults would decide what is trained on. "
                "ClosureTimeout is the only one of this library's errors that it takes."
            )
    return frozenset(map(failures.name_of, kinds))


class Steps(Source):
    """Nothing happens until the first step is asked for."""

    def __init__(
        self,
        closures: Closures,
        plan: StepPlan,
        saves: "AutomaticSaves | None",
        signals: CaughtSignals,
        before_opening: Callable[[], Awaitable[None]],
        after_step: Callable[[StepPlan], Awaitable[None]],
    ) -> None:
        self._closures = closures
        self._waits, self._core = closures.waits, closures.waits.core
        self._plan = plan
        self._saves = saves
        self._signals = signals
        self._before_opening, self._after_step = before_opening, after_step
        self._signalled = CancellationManager()
        self._loop: StepLoop | None = None
        self._has_begun = self._has_yielded = self._is_closed = self._was_interrupted = False
        self._was_replaced = False
        # The caller's wait began in this generation. A later one means that someone has cancelled.
        self._generation = 0
        self._was_cancelled = False

    @property
    def is_open(self) -> bool:
        return self._loop is not None and not self._is_closed

    async def take(self) -> Any:
        if self._was_interrupted:
            raise ClosureCancelled("Ctrl-C has ended this loop of `steps`; start another")
        try:
            step = END if self._is_closed else await self._take_recovering()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._was_interrupted = True
                self.close()
            elif isinstance(error, Exception) and (number := self._signals.take()):
                # Passed on, the signal would end the process as if the save had succeeded.
                error.add_note(f"Signal {number} had come, and the loop has not saved.")
            await self._reach_boundary(has_failed=isinstance(error, Exception | KeyboardInterrupt))
            loop = self._loop
            if isinstance(error, ClosureCancelled) and loop and isinstance(loop.outcome, Round):
                with self._shielded():  # The cancel came too late to stop this step.
                    return await self._take(loop)
            raise
        if step is END and self._was_replaced:
            warnings.warn(f"a later loop has closed this one. {_ONE_RUN}", RuntimeWarning, 5)
        return step

    def finish(self) -> None:
        self._waits.call(self._core.finish_steps)

    def give_way(self) -> None:
        self._was_replaced = not self._is_closed
        self.close()

    def close(self, *, from_finalizer: bool = False) -> None:
        was_open, self._is_closed, runtime = self.is_open, True, self._waits.runtime
        if self._loop is not None:
            (runtime.call_soon if from_finalizer else runtime.send)(self._loop.close)
        if was_open and self._has_begun and self._saves is not None:
            self._saves.leave()
        runtime.call_soon(self._closures.discard, self._plan.micro_batch)
        self._signals.release()

    async def _take_recovering(self) -> Any:
        loop = self._loop or await self._open()
        if not self._was_cancelled:
            self._generation = self._core.generation
        while True:
            try:
                return await self._take(loop)
            except ServerLost as error:
                if self._saves is None:
                    raise
                try:
                    await self._signalled.get_cancelable_function(self._saves.recover)(error)
                except ClosureCancelled:
                    raise error from None
                self._has_begun = True

    async def _take(self, loop: StepLoop) -> Any:
        saves = self._saves
        if loop.outcome is None and not self._signals.received:
            await move_servers(self._waits)
        if saves is not None and loop.outcome is None:
            await (saves.after_body() if self._has_begun else saves.begin())
            self._has_begun = True
            self._generation = max(self._generation, saves.restored_in)
        if isinstance(outcome := await self._next_outcome(loop), Round):
            # A step that was being applied is finished, and a cancel then ends the next wait.
            self._was_cancelled, self._has_yielded = self._is_cancelled(), True
            values = [value_of(each) for each in outcome.closures if each.value is not None]
            skipped = {at: failures.rebuild(each) for at, each in sorted(outcome.skipped.items())}
            step = Step(outcome.step, outcome.epoch, values, skipped)
            vars(step)["_steps"] = weakref.ref(self)
            await self._after_step(self._plan)
            return step
        if saves is not None and not loop.is_closed:
            await saves.finish()
        number = self._signals.take()
        self.close()
        if number is not None:
            raise SystemExit(128 + number)
        has_resumed = saves is not None and saves.has_resumed
        if outcome and self._core.has_stepped and not (self._has_yielded or has_resumed):
            problem = f"this loop has made no step, as the run is at step {self._core.global_step}."
            warnings.warn(f"{problem} {_ONE_RUN}", RuntimeWarning, stacklevel=7)
        return END

    async def _open(self) -> StepLoop:
        waits, core = self._waits, self._core
        await self._before_opening()
        while (loop := waits.call(core.open_steps, self._plan)) is None:
            await waits.until(lambda: not core.is_applying, Topic.STEP)
        self._loop = loop
        self._signals.catch(partial(waits.runtime.call_soon, _on_signal, loop, self._signalled))
        return loop

    def _is_cancelled(self) -> bool:
        return self._core.generation != self._generation

    def _request(self, loop: StepLoop) -> None:
        """This runs under the lock, so no cancel can come between the check and the request."""
        loop.request(is_cancelled=self._is_cancelled())

    async def _next_outcome(self, loop: StepLoop) -> Round | Stopped | None:
        """An applied round, or else the loop is at its end, is closed, or has had a signal."""
        waits, core, signals = self._waits, self._core, self._signals
        since = core.errors_reported
        if loop.outcome is None and not signals.received:
            await waits.calm()
            waits.call(self._request, loop)
            await waits.until(
                lambda: loop.outcome or loop.is_closed or signals.received, Topic.STEP
            )
        if loop.outcome is None:
            await self._reach_boundary()
        outcome = waits.runtime.read(loop.take)
        if outcome is Stopped.BY_CANCEL:
            await waits.until(lambda: not core.is_draining, Topic.PHASE)
            waits.report_error(since)
            waits.check_open()
            raise ClosureCancelled(f"step {core.global_step + 1} was cancelled, and not applied")
        if outcome is None:
            waits.check_open()
        return outcome

    async def _reach_boundary(self, *, has_failed: bool = False) -> None:
        """Abandon a running step, and wait for one that the servers have begun to apply."""
        if (loop := self._loop) is not None and not (
            self._core.is_closed or self._waits.runtime.is_forked
        ):
            self._waits.runtime.send(loop.abandon)
            if has_failed:
                self._waits.runtime.send(self._core.note_failed_steps)
            with self._shielded():
                await self._waits.until(lambda: not loop.is_applying, Topic.STEP)

    @contextmanager
    def _shielded(self) -> Iterator[None]:
        """Neither the event loop nor a cancelable function can end the waits in the block."""
        token = ambient.set(())
        try:
            with self._waits.mode.shield():
                yield
        finally:
            ambient.reset(token)


def _on_signal(loop: StepLoop, signalled: CancellationManager) -> None:
    loop.abandon()
    signalled.start_cancel()
