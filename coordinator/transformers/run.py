"""One call of `train`: what stands in for the trainer's own steps, and where the run has got to."""

import copy
import dataclasses
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState, TrainerCallback

from coordinator import ClosureCancelled
from coordinator.launch import current_launch
from coordinator.transformers import generators, loading, progress, reading
from coordinator.transformers.hosted import Hosted
from coordinator.transformers.progress import Losses, Progress
from coordinator.transformers.reading import Position
from coordinator.transformers.worker import Turn

_WITHIN_A_STEP = "on_substep_end", "on_pre_optimizer_step"
_HALF_A_STEP = (
    "a callback has ended the epoch or the training within a step, whose batches run at once here. "
    "Set that flag of `control` in `on_step_end`."
)


class Run:
    def __init__(self, trainer: Any, hosted: Hosted, checkpoint: str | None) -> None:
        self.resumed, self.progress = progress.load(checkpoint), Progress()
        self.has_begun = False
        self.signal = 0  # The one that has told it to save and exit.
        self.before_step: Callable[[], object] = lambda: None
        self.on_save: Callable[[], object] = lambda: (
            None
        )  # Callbacks have added their files by then.
        self.failure: Exception | None = None  # An error that has left a state fit to be saved.
        self._trainer, self._hosted = trainer, hosted
        self._saved_step = self._first_step = 0
        self._saved_names: set[str] = set()
        self._call_event = trainer.callback_handler.call_event
        self._get_batch_samples = trainer.get_batch_samples
        self._batches: Iterator[Any] = iter(())
        self._samples: tuple[list[Any], Any] | None = None
        self._losses: Iterator[torch.Tensor] = iter(())
        self._unfinished: Progress | None = None  # From just before the work that is under way.
        self._before_evaluation: Progress | None = None
        self._due_step: int | None = None
        self._handlers: dict[int, Any] = {}  # Those that we have taken over, by their signals.

    # These three stand in for methods of the trainer and of its callback handler.

    def get_batch_samples(self, _: object, count: int, device: torch.device) -> Any:
        self._before_evaluation = None
        with self._resumable_from(before := self._now()):
            self._samples = samples = self._get_batch_samples(self._batches, count, device)
        self._unfinished = before if samples[0] else None
        return samples

    def training_step(self, model: Any, *_: object, **__: object) -> torch.Tensor:
        """The first call for a step runs all its batches. The others only return their losses."""
        trainer = self._trainer
        if self._samples is None:
            return next(self._losses)
        if self._due_step not in (None, trainer.state.global_step):
            raise RuntimeError(
                "Trainer has not counted the last step, which was applied. Before transformers "
                "5.27, a stream that ends must fill its last step: upgrade, or trim the stream."
            )
        self.before_step()
        if not model.training:
            model.train()
        batches, items = self._samples
        if len(batches) > 1 and trainer.control.should_epoch_stop:
            raise ValueError(_HALF_A_STEP)
        if len(batches) > 1 and trainer.control.should_training_stop:
            # Trainer's loop will end after this batch, and never use its gradient.
            return self._hosted.rehearse(
                Turn(0, is_last=False, may_change=True), batches[0], items
            )[1]
        with self._resumable_from(self._unfinished):
            self._losses = self._hosted.step(batches, items)
        self._samples = self._unfinished = None
        self._due_step = trainer.state.global_step + 1
        return next(self._losses)

    def call_event(self, event: str, *args: Any, **kwargs: Any) -> Any:
        hosted, call = self._hosted, partial(self._call_event, event, *args, **kwargs)
        is_early = hosted.is_absorbing or (event in _WITHIN_A_STEP and hosted.behind)
        if is_early and self._is_users(event):
            control = hosted.refuse_changes(
                call, is_before_batches=event != "on_pre_optimizer_step"
            )
        else:
            control = call()
        is_stopped = control.should_epoch_stop or control.should_training_stop
        if event == "on_substep_end" and hosted.behind and is_stopped:
            raise ValueError(_HALF_A_STEP)
        if event == "on_optimizer_step":
            hosted.behind = None
        if event == "on_save":
            self.on_save()
        if event == "on_train_begin":
            self._saved_step = self._first_step = self._trainer.state.global_step
            self._restore(self.resumed or Progress())
        self.progress.has_epoch_ended |= event == "on_epoch_end"
        if event in ("on_step_end", "on_epoch_end") and control.should_evaluate:
            owed = ("should_evaluate", "should_save")[: 1 + control.should_save]
            self._before_evaluation = dataclasses.replace(self._now(), owed=owed)
        return control

    def begin_epoch(self, epoch: int, loader: Any, batches_done: int) -> None:
        resumed, self.resumed = self.resumed, None
        self.progress, self.has_begun = resumed or Progress(Position(epoch, batches_done)), True
        if resumed is not None and resumed.rng is not None:
            generators.put(resumed.rng)
            self._restore_callbacks()
            self._before_evaluation = copy.copy(resumed) if resumed.owed else None
        if self._has_ended():
            self._trainer.control.should_training_stop = True
            self.end_reading()
        else:
            # Trainer ends the epoch when it is told to stop, though batches may be left.
            is_partway = self.progress.stopped_of is not None and self._trainer.state.epoch % 1
            self.progress.has_epoch_ended &= not is_partway
            self._batches = reading.read(loader, self.progress.position)
        if resumed and epoch and getattr(loader, "persistent_workers", False):
            warnings.warn(
                "with `dataloader_persistent_workers`, a resumed run's loader draws other random "
                "numbers than an undisturbed one would. Turn it off to get the same weights.",
                RuntimeWarning,
                stacklevel=1,
            )

    def end_reading(self) -> None:
        self._batches = iter(())

    def evaluating(self) -> AbstractContextManager[None]:
        return self._resumable_from(self._before_evaluation)

    @contextmanager
    def _resumable_from(self, before: Progress | None) -> Iterator[None]:
        """A save during the block, or after its error, leaves the block's work to the resumed run.

        A signal may have ended a loader's processes too, so then any error counts as a cancel.
        """
        outer, self._unfinished = self._unfinished, before
        try:
            yield
        except Exception as error:
            self.failure = error if before and not self._hosted.behind else None
            if not self.signal:
                raise
            raise ClosureCancelled("a signal has come") from error
        self._unfinished = outer

    def has_news(self) -> bool:
        """Whether a save now would keep a step that none has kept, and could be resumed."""
        return self._unfinished is not None and self._trainer.state.global_step > self._saved_step

    def save(self, folder: Path) -> None:
        tensors = {name: each.detach() for name, each in self._unsaved().items()}
        now = self._unfinished or self._now()
        kept, threads = self._hosted.kept.settled(), self._hosted.threads()
        now = dataclasses.replace(now, losses=self._sums(), attributes=kept, threads=threads)
        now.save(folder, tensors)
        self._saved_step, self._saved_names = self._trainer.state.global_step, set(tensors)

    def can_go_back(self) -> bool:
        """Whether the newest checkpoint has every tensor that has changed."""
        return self._unsaved().keys() <= self._saved_names | self._buffers()

    def mean_loss(self) -> float:
        """It covers the steps before a resume too."""
        losses = self._sums()
        steps = self._trainer.state.global_step - losses.first_step
        return (losses.logged + losses.unlogged) / max(steps, 1)

    def _unsaved(self) -> dict[str, torch.Tensor]:
        """The tensors that Trainer does not save, and that a new run would not start with."""
        written, wanted = self._hosted.written(), self._saved_names | self._buffers()
        found = loading.unsaved_tensors(self._trainer).items()
        return {name: each for name, each in found if name in wanted or id(each) in written}

    def _buffers(self) -> set[str]:
        found = loading.unsaved_tensors(self._trainer).items()
        return {name for name, each in found if not isinstance(each, torch.nn.Parameter)}

    def _restore(self, resumed: Progress) -> None:
        trainer = self._trainer
        if losses := resumed.losses:
            self._first_step = losses.first_step
            sums = {
                "_total_loss_scalar": losses.logged,
                "_globalstep_last_logged": losses.logged_step,
            }
            vars(trainer).update(sums, _tr_loss=torch.tensor(losses.unlogged))
        own = loading.unsaved_tensors(trainer)
        for name in resumed.tensors.keys() & own.keys():
            own[name].data.copy_(resumed.tensors[name])
        self._hosted.kept.restore(resumed.attributes)
        self._saved_names, resumed.tensors, resumed.attributes = set(resumed.tensors), {}, {}

    def _has_ended(self) -> bool:
        """A run that stopped for any other reason, such as a time limit, goes on when resumed."""
        state = self._trainer.state
        has_converged = any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )
        is_over = has_converged or state.global_step >= state.max_steps
        return bool(is_over and self.progress.stopped_of == state.max_steps)

    def _is_users(self, event: str) -> bool:
        methods = (getattr(each, event) for each in self._trainer.callback_handler.callbacks)
        return any(
            not getattr(each, "__module__", "").startswith("transformers.") for each in methods
        )

    def _sums(self) -> Losses:
        own = vars(self._trainer)
        sums = own["_total_loss_scalar"], own["_globalstep_last_logged"], own["_tr_loss"].item()
        return Losses(self._first_step, *sums)

    def _restore_callbacks(self) -> None:
        """Trainer does this only on request, and an early stop would otherwise come later."""
        saved = copy.deepcopy(self._trainer.state.stateful_callbacks)
        callbacks: list[TrainerCallback] = self._trainer.callback_handler.callbacks
        for callback in reversed([each for each in callbacks if isinstance(each, ExportableState)]):
            if found := saved.get(type(callback).__name__):
                state = found.pop() if isinstance(found, list) else found
                vars(callback).update(state.get("attributes", ()))

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A signal that leads to no save is passed on afterwards."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        launch = current_launch()
        for number in {signal.SIGTERM, *(launch.signals() if launch else ())}:
            self._take_over(number, self._on_signal)
        try:
            yield
        finally:
            for taken, former in self._handlers.items():
                signal.signal(taken, former)
        if self.signal:
            signal.raise_signal(self.signal)

    def _on_signal(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        if number == signal.SIGINT:  # A second Ctrl-C does not wait for the save.
            signal.signal(number, self._handlers[number])
        # PyTorch's handler raises, wherever we then are, if a loader's process has got it too.
        self._take_over(signal.SIGCHLD, lambda *_: None)
        # The interrupted code may hold a lock that cancelling needs.
        threading.Thread(target=self._hosted.stop.start_cancel).start()

    def _take_over(self, number: int, handler: Any) -> None:
        self._handlers.setdefault(number, signal.signal(number, handler) or signal.SIG_DFL)

    def _now(self) -> Progress:
        trainer = self._trainer
        return dataclasses.replace(
            self.progress,
            position=copy.copy(self.progress.position),
            stopped_of=trainer.state.max_steps if trainer.control.should_training_stop else None,
            rng=generators.get(),
        )
