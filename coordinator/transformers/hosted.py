"""The script's side of steps and predictions.

There is one rule: what the user's code in the script reads is current, and what it changes reaches
the next step. `Weights` and `ScriptOptimizer` keep it for tensors, and `Original` for all else.

A step's batches run at once, and must leave the trainer as they would one after another. That is so
if they change only deferred attributes. If one changes anything else, or needs a deferred value,
the step is dropped. Its batches are then *rehearsed* in turn, which gives the trainer as each would
find it, and the step runs again from those.
"""

import io
import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from torch import Tensor

import coordinator
from coordinator import CancellationManager, ClosureCancelled
from coordinator.transformers import devices, guards, internals, local, patches, worker
from coordinator.transformers.deferred import OutOfTurn
from coordinator.transformers.hosting import Hosting
from coordinator.transformers.kept import Kept
from coordinator.transformers.optimizers import unwrapped
from coordinator.transformers.original import Original, Outdated, Sent
from coordinator.transformers.overrides import replaced
from coordinator.transformers.worker import Outcome, Turn

MAX_QUIET_REHEARSALS = 3  # After so many rehearsed steps in a row, the user is told.
NOTICE_SECONDS = 0.25  # How often we ask whether every host has had notice.

_TOO_EARLY = (
    "code in the script has {} between a step's first batch and the optimizer's step, as in "
    "`on_substep_end`, `on_pre_optimizer_step` or a batch's `log`. The whole step has run by then. "
    "Use `on_step_begin`, `on_step_end`, or a step hook of the optimizer."
)
_NO_GRADIENT = (
    "code in the script has used a parameter's `grad`, but the gradients are on the servers. Use a "
    "step hook of the optimizer, which runs there and sees them."
)
_NEVER_ZEROED = (
    "the optimizer trains a parameter that is not the model's, as that of a loss with weights of "
    "its own, and Trainer would let its gradients pile up from step to step. Make it part of the "
    "model, or call `optimizer.zero_grad()` in a callback's `on_step_end`."
)
_REHEARSED = (
    "each batch changes something in the trainer or the model that the next may need. So a step's "
    "batches run twice, first one after another. To have them run at once, only append to the "
    "trainer's lists and add to its numbers, and read those in `log` or a callback."
)


class Hosted:
    """It lasts for one call of `train`, or for one evaluation outside that."""

    def __init__(self, trainer: Any, c: coordinator.Coordinator, *, trains: bool) -> None:
        self.stop = CancellationManager()  # Cancelling it ends the wait for workers.
        self.on_notice: Callable[[], object] = lambda: None
        # Trainer's own loop has yet to reach the optimizer's step, or to drop the gradients.
        self.behind: Literal["step", "gradients"] | None = None
        self.is_absorbing = False  # A callback that runs meanwhile does so for a batch's `log`.
        self.kept = Kept(trainer)
        self.is_zeroed = True  # Whether the optimizer's `zero_grad` has run since the last step.
        self.hosting: Hosting | None = None
        self._trainer, self._c, self._trains = trainer, c, trains
        self._written: dict[int, Tensor] = {}
        self._unsendable: list[Any] = []
        self._rehearsals, self._first_step = 0, c.global_step + 1
        self._notice, self._noticed_at = CancellationManager(self.stop), -1
        self._has_checkpoint = False
        self._closed, self._thread = threading.Event(), threading.current_thread()
        if trains and local.is_on_hosts(trainer):
            threading.Thread(target=self._watch_for_notice, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._has_checkpoint:
            internals.note_checkpoint(self._c, False)
        self._let_go()

    def step(self, batches: list[Any], items: Any) -> Iterator[Tensor]:
        """Runs the step at once. Taking a batch's loss then does what it did to the trainer."""
        sent, last = self._push(items, self.kept.deferred, trains=True), len(batches) - 1
        if self._current.original.trained_outside and not self.is_zeroed:
            raise ValueError(_NEVER_ZEROED)
        brief = _dumps(sent.brief)
        turns = [Turn(rank, rank == last, rank == last) for rank in range(last + 1)]
        try:
            outcomes = self._apply(
                [(brief, _dumps(job)) for job in zip(turns, batches, strict=True)]
            )
            rehearsed = self._rehearsals = 0
            self.kept.note_not_needed(sent.brief.deferred)
        except OutOfTurn as error:
            self.kept.note_needed(error.args)
            with self.kept.provisional():
                pairs = zip(turns, batches[:last], strict=False)
                jobs = [self.rehearse(turn, batch, items)[0] for turn, batch in pairs]
                sent = self._push(items, (), trains=True)
                jobs.append((_dumps(sent.brief), _dumps((turns[last], batches[last]))))
                outcomes = self._apply(jobs)
            rehearsed, self._rehearsals = last, self._rehearsals + bool(last)
            if self._rehearsals == MAX_QUIET_REHEARSALS:
                warnings.warn(_REHEARSED, RuntimeWarning, stacklevel=1)
        self.behind, self.is_zeroed = "step", False
        heard = (each.value for each in outcomes[:rehearsed])
        return itertools.chain(heard, map(partial(self._absorb, sent), outcomes[rehearsed:]))

    def rehearse(self, turn: Turn, batch: Any, items: Any) -> tuple[tuple[bytes, bytes], Tensor]:
        """Do what the batch does to the trainer. Returns the job that repeats it, and its loss."""
        before, sent = self.hosting, self._push(items, (), trains=True)
        if turn.rank and self.hosting is not before:
            raise ValueError(_TOO_EARLY.format("changed the model's layers"))
        job = _dumps(sent.brief), _dumps((turn._replace(may_change=True), batch))
        outcome = self._ask(worker.rehearse, self._current.model, self._current.copy, job)
        return job, self._absorb(sent, outcome)

    def catch_up(self) -> None:
        """Trainer's own loop has reached the optimizer's step."""
        self.behind = "gradients"
        if self.hosting is not None and self.hosting.optimizer is not None:
            self.hosting.weights.lend_held()
            self.hosting.optimizer.note_step()

    def refuse_changes(self, call: Callable[[], Any], *, is_before_batches: bool) -> Any:
        """Calls the user's code at a point where its changes would come too late for the step."""

        def described() -> object:
            hosting = self._current
            with guards.unseen():
                trained = hosting.original.trained()
                brief = is_before_batches and hosting.original.brief(None).brief.packed
            return _dumps((brief, trained, hosting.optimizer and hosting.optimizer.settings()))

        try:
            before, result = described(), call()
            if described() == before:
                return result
        except Outdated:
            pass
        raise ValueError(_TOO_EARLY.format("changed what the step uses"))

    def predictions(self, options: tuple[Any, ...], batches: Iterable[Any]) -> Iterator[Any]:
        """What `prediction_step` gives for each batch, in order.

        If one changes the trainer, the ones after it have begun without that, and run again.
        """
        unread, ahead, width = enumerate(batches), deque[Any](), None
        while True:
            ahead.extend(itertools.islice(unread, 0 if ahead else 1))
            if not ahead:
                return
            sent = self._push(options, self.kept.deferred, trains=False)
            read = (ahead.append(each) or each for each in unread)  # type: ignore[func-returns-value]
            todo = itertools.islice(itertools.chain([*ahead], read), width)
            arguments = self._current.model, self._current.copy, sent.brief
            outcomes, width = self._c.map(worker.predict, todo, *arguments), None
            try:
                while outcome := self._wait(lambda: next(outcomes, None)):  # noqa: B023
                    if isinstance(outcome, OutOfTurn):
                        self.kept.note_needed(outcome.args)
                        break
                    ahead.popleft()
                    yield self._absorb(sent, outcome)
                    if outcome.edits is not None:
                        width = 1
                        break
            finally:
                outcomes.close()

    def gradient_norm(self) -> float | None:
        return None if self.hosting is None else self.hosting.gradient_norm()

    def threads(self) -> dict[str, int]:
        return internals.threads_of(self._c)

    def note_checkpoint(self) -> None:
        self._has_checkpoint = True
        internals.note_checkpoint(self._c, True)

    def written(self) -> set[int]:
        """The ids of the hosted tensors that steps or the user's code have changed."""
        if (hosting := self.hosting) is not None:
            tensors = [hosting.weights.tensors[at] for at in hosting.weights.changed()]
            self._written |= {id(each): each for each in tensors}
        return set(self._written)

    @contextmanager
    def saving(self, *, with_optimizer: bool) -> Iterator[None]:
        """All is fetched first, so that a lost server cannot cut the save short."""
        if (hosting := self.hosting) is None:
            yield
            return
        if with_optimizer:
            hosting.fetch()
        with hosting.weights.read_only():
            yield

    def hand_back(self) -> None:
        """A later evaluation hosts the script's model afresh, which may then be the best one."""
        self.behind = None
        if self.hosting is not None:
            self.hosting.fetch()
        self._let_go()
        self._trains = False

    @property
    def _current(self) -> Hosting:
        assert self.hosting is not None
        return self.hosting

    def _push(self, extra: Any, deferred: Iterable[str], *, trains: bool) -> Sent:
        if self.hosting is not None:
            try:
                return self.hosting.push(extra, set(deferred), trains=trains)
            except Outdated as outdated:
                self._unsendable += outdated.args
            self.hosting.fetch()
            self.written()
            self._let_go()
        trainer = self._trainer
        optimizer = unwrapped(trainer.optimizer) if self._trains else None
        original = Original(
            trainer, optimizer, extra, self._unsendable, partial(self._ask, patches.differing)
        )
        insists = internals.gives_gpus(self._c)
        device = "cpu" if trainer.args.use_cpu else self._ask(devices.of_worker, insists)
        self.hosting = Hosting(self._c, trainer, original, device, self._on_use)
        return self.hosting.push(extra, set(deferred), trains=trains)

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        """What the function gives on a worker."""
        return self._wait(self._c.schedule(function, *args, isolate=True).fetch)

    def _let_go(self) -> None:
        hosting, self.hosting = self.hosting, None
        if hosting is not None:
            hosting.close()

    def _apply(self, jobs: list[tuple[bytes, bytes]]) -> list[Outcome]:
        hosting, applied = self._current, self._c.global_step
        hosting.put(jobs)
        try:
            step = self._wait(hosting.next_step)
        finally:
            if self._c.global_step != applied:
                hosting.note_step()
        if step.number == self._first_step:
            _warn_of_idle_workers(len(self._c.statistics().workers), len(step.values))
        return [each for each in step.values if each is not None]

    def _absorb(self, sent: Sent, outcome: Outcome) -> Any:
        with replaced(self, is_absorbing=True):
            changed = self._current.original.absorb(sent, outcome)
        self.kept.note_changed(changed)
        return outcome.value

    def _on_use(self, tensor: Tensor, is_gradient: bool) -> None:
        if is_gradient:
            # No step would ever give a gradient to a parameter outside the model.
            if self.behind or (self._trains and id(tensor) in self._current.original.untrainable):
                raise ValueError(_NO_GRADIENT)
        elif self.behind == "step" and threading.current_thread() is self._thread:
            raise ValueError(_TOO_EARLY.format("used the weights or the optimizer's state"))

    def _wait(self, wait: Callable[[], Any]) -> Any:
        """Workers go as soon as their hosts have notice, so a save must break the wait off."""
        while True:
            try:
                return self._notice.get_cancelable_function(wait)()
            except ClosureCancelled:
                if self._notice.reason != "notice":
                    raise
            self._noticed_at, self._notice = self._c.global_step, CancellationManager(self.stop)
            self.on_notice()

    def _watch_for_notice(self) -> None:
        while not self._closed.wait(NOTICE_SECONDS):
            try:
                now = self._c.statistics()
            except coordinator.CoordinatorClosed:
                return
            if now.is_threatened and now.global_step != self._noticed_at:
                self._notice.start_cancel("notice")


def _dumps(value: Any) -> bytes:
    coordinator.Pickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def _warn_of_idle_workers(workers: int, batches: int) -> None:
    if workers > batches:
        warnings.warn(
            f"a step has {batches} batch(es), so {workers - batches} of the {workers} workers are "
            "idle in training. Raise `gradient_accumulation_steps`, and lower "
            "`per_device_train_batch_size` to match.",
            RuntimeWarning,
            stacklevel=1,
        )
