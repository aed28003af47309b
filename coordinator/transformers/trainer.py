"""The mixin: the few places where Trainer's own loop is turned towards the workers."""

import functools
import os
import signal
import warnings
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import get_last_checkpoint

from coordinator import ClosureCancelled, Coordinator, ServerLost
from coordinator.transformers import (
    arguments,
    devices,
    folders,
    guards,
    internals,
    launched,
    loading,
    local,
    progress,
)
from coordinator.transformers.evaluating import Predicted
from coordinator.transformers.hosted import Hosted
from coordinator.transformers.launched import Launched
from coordinator.transformers.optimizers import refuse_own_step, unwrapped
from coordinator.transformers.overrides import overridden, replaced
from coordinator.transformers.reading import Position
from coordinator.transformers.run import Run

MAX_SERVER_LOSSES = 3  # This many with no newer checkpoint between them end the training.

_NO_WAY_BACK = (
    "Training could not go on from a checkpoint, and `trainer.model` has lost its trained weights. "
    "Run the script again to resume, and lower `save_steps` to lose less."
)

_Base: Any = transformers.Trainer if TYPE_CHECKING else object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put it before a subclass of Trainer: `class SFTTrainer(TrainerMixin, trl.SFTTrainer)`.

    Args:
        coordinator: An open `Coordinator` to run on. Without one, the trainer opens its own on
            this machine, or on the hosts of `coordinator run`.
        wire_dtype: With `torch.bfloat16`, gradients are sent and added in half the bytes.
    """

    _hosted: Hosted | None = None
    _run: Run | None = None
    _launched: Launched | None = None
    _newest: str | None = None  # The checkpoint that a run goes back to if every replica is lost.

    def __init__(
        self,
        *args: Any,
        coordinator: Coordinator | None = None,
        wire_dtype: torch.dtype | str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(coordinator, Coordinator | None):
            raise TypeError(
                f"`coordinator` must be a Coordinator, not {type(coordinator).__name__}"
            )
        if wire_dtype not in (None, torch.bfloat16, "bfloat16"):
            raise ValueError(f"`wire_dtype` must be torch.bfloat16 or None, not {wire_dtype!r}")
        arguments.check_trainer(type(self))
        self.wire_dtype = wire_dtype
        self.coordinator, on_sigterm = coordinator, signal.getsignal(signal.SIGTERM)
        super().__init__(*args, **kwargs)
        for each in [each for each in vars(self).values() if isinstance(each, torch.nn.Module)]:
            devices.move_to_host(each)
        # SIGTERM saves anyway. That callback's handler would go on to swallow it after `train`.
        if self.pop_callback(JITCheckpointCallback) is not None:
            signal.signal(signal.SIGTERM, on_sigterm)

    def create_accelerator_and_postprocess(self) -> None:
        arguments.check(self.args)
        devices.keep_script_on_host(self.args)
        if getattr(self, "model", None) is not None:
            devices.move_to_host(self.model)
        super().create_accelerator_and_postprocess()
        # In one process it would give the same batches, and could not skip to a position.
        self.accelerator.dataloader_config.dispatch_batches = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        arguments.check(self.args)
        wanted, trial = resume_from_checkpoint, args[0] if args else kwargs.get("trial")
        if wanted is True:
            wanted = get_last_checkpoint(self.args.output_dir) or True  # Trainer explains None.
        self._newest = (
            folders.to_resume(wanted) if isinstance(wanted, str | os.PathLike) else wanted
        )
        with launched.training(self.args, trial) as its, replaced(self, _launched=its):
            self._newest = its.choose(self._newest) if its else self._newest
            return self._train_to_the_end(args, kwargs)

    def _train_to_the_end(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        threads, losses = progress.threads_in(self._newest), 0
        with local.coordinator_of(self, threads.get("worker")) as c:
            internals.keep_threads(c, threads)
            while True:
                checkpoint = self._newest or None
                try:
                    return self._train_from(c, checkpoint, args, kwargs)
                except ServerLost as error:
                    losses = losses + 1 if self._newest == checkpoint else 1
                    if not self._newest or losses >= MAX_SERVER_LOSSES:
                        error.add_note(_NO_WAY_BACK)
                        raise
                    warnings.warn(
                        f"{error} Training goes back to {self._newest}.", RuntimeWarning, 2
                    )
                    if self.neftune_noise_alpha is not None:
                        self.neftune_hook_handle.remove()  # Trainer will add it again.

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loss_only = (
            self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        with ExitStack() as stack:
            if (hosted := self._hosted) is None:
                c = stack.enter_context(local.coordinator_of(self))
                hosted = stack.enter_context(closing(Hosted(self, c, trains=False)))
            # Logits can be huge, so the workers shrink them.
            options = loss_only, ignore_keys, self.preprocess_logits_for_metrics
            loader = Predicted(dataloader, functools.partial(hosted.predictions, options))
            stack.enter_context(overridden(self, prediction_step=loader.prediction_step))
            stack.enter_context(replaced(self, preprocess_logits_for_metrics=None))
            # A callback that reads this loader later must not set the workers going.
            stack.callback(setattr, self.callback_handler, "eval_dataloader", dataloader)
            if self._run is not None:
                stack.enter_context(self._run.evaluating())
                stack.enter_context(hosted.kept.provisional())
            return super().evaluation_loop(
                loader, description, loss_only, ignore_keys, metric_key_prefix
            )

    def _train_from(
        self, c: Coordinator, checkpoint: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with ExitStack() as stack:
            hosted = stack.enter_context(closing(Hosted(self, c, trains=True)))
            run = Run(self, hosted, None if checkpoint is True else checkpoint)
            hosted.on_notice, run.on_save = self._save_what_is_new, self._upload
            run.before_step = self._save_if_first
            if checkpoint:
                hosted.note_checkpoint()
            stack.enter_context(replaced(self, _hosted=hosted, _run=run))
            steps = {"get_batch_samples": run.get_batch_samples, "training_step": run.training_step}
            stack.enter_context(overridden(self, **steps))
            stack.enter_context(replaced(self.callback_handler, call_event=run.call_event))
            stack.enter_context(run.catching_signals())
            stack.enter_context(guards.Announcing())
            try:
                return super().train(checkpoint, *args, **kwargs)
            except ServerLost:
                self._newest = self._newest if run.can_go_back() else None
                raise
            except BaseException as error:
                if not (run.signal and isinstance(error, ClosureCancelled)):
                    self._rescue(error)
                    raise
            if run.has_begun:
                self._save_checkpoint(self.model, self._trial)
                self._upload()
            hosted.hand_back()
            raise SystemExit(128 + run.signal)

    def _rescue(self, error: BaseException) -> None:
        """Save the steps before a batch that has raised, and give the script its weights."""
        assert self._hosted is not None and self._run is not None
        try:
            try:
                if self._run.failure is error and self._save_what_is_new():
                    error.add_note(f"The steps before this are saved in {self._newest}.")
            finally:
                self._hosted.hand_back()
        except Exception as second:
            error.add_note(f"The trained weights could not be kept: {second!r}")

    def _save_what_is_new(self) -> bool:
        assert self._run is not None
        if has_news := self._run.has_news():
            self._save_checkpoint(self.model, self._trial)
            self._upload()
        return has_news

    def _save_if_first(self) -> None:
        """A fleet may vanish whole, long before `save_steps`, and must leave a way back."""
        saves = self.args.save_strategy != "no" and not self.args.save_only_model
        if not self._newest and saves and self._launched and self._launched.listens:
            self._save_what_is_new()

    def _upload(self) -> None:
        if self._launched is not None and self._newest:
            self._launched.upload(Path(self._newest))

    # Trainer's private methods. `pyproject.toml` allows only versions that they were tested with.

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        devices.move_to_host(model)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer works the position out from the step, which is wrong once a stream has ended."""
        done = super()._init_training_state(*args, **kwargs)
        if self._run is None or (resumed := self._run.resumed) is None:
            return done
        if best := self.state.best_model_checkpoint:  # The run may have had another `output_dir`.
            here = Path(self.args.output_dir, Path(best).name)
            self.state.best_model_checkpoint = (
                str(here) if self._launched and here.is_dir() else best
            )
        if self.args.ignore_data_skip:
            resumed.position, resumed.has_epoch_ended = Position(done[0]), False
        return resumed.position.epoch, resumed.position.batches

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **rest: Any) -> None:
        run, hosted = self._run, self._hosted
        assert run is not None and hosted is not None
        is_first = epoch == rest["epochs_trained"]
        has_generators = is_first and run.resumed is not None
        run.begin_epoch(epoch, train_dataloader, rest["steps_trained_in_current_epoch"] * is_first)
        if owed := run.progress.owed:
            run.progress.owed = ()
            for flag in owed:
                setattr(self.control, flag, True)
            others = (rest[name] for name in ("ignore_keys_for_eval", "start_time"))
            self._maybe_log_save_evaluate(
                self._tr_loss, None, rest["model"], rest["trial"], epoch, *others
            )
            if self.control.should_training_stop:
                run.end_reading()
        if run.progress.has_epoch_ended:
            return
        # The batches come from the run, and the hosted optimizer does the stepping.
        nothing = DataLoader([], generator=torch.Generator())  # type: ignore[arg-type, var-annotated]
        refuse_own_step(optimizer := unwrapped(self.optimizer))
        with ExitStack() as stack:
            vars(optimizer)["_opt_called"] = True  # Or a scheduler warns of the order of the calls.
            stack.enter_context(
                replaced(
                    optimizer, step=functools.wraps(optimizer.step)(lambda *_: hosted.catch_up())
                )
            )
            zeroed = lambda *_, **__: setattr(hosted, "is_zeroed", True)  # noqa: E731
            stack.enter_context(replaced(optimizer, zero_grad=zeroed))
            if has_generators:
                stack.enter_context(overridden(self, _load_rng_state=lambda _: None))
            super()._run_epoch(epoch=epoch, train_dataloader=nothing, **rest)

    def _clip_grad_norm(self, model: Any) -> None:
        """The servers have clipped."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float | None:
        return None if self._hosted is None else self._hosted.gradient_norm()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._hosted is None or self._run is None:
            return super()._save_checkpoint(model, trial)  # type: ignore[no-any-return]
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        save_state = self.state.save_to_json

        def save_last_file(path: str) -> None:
            save_state(path)
            folders.seal(folder)

        saving = self._hosted.saving(with_optimizer=not self.args.save_only_model)
        with saving, folders.writing(folder), replaced(self.state, save_to_json=save_last_file):
            self._run.save(folder)
            super()._save_checkpoint(model, trial)
        if not self.args.save_only_model:
            self._newest = str(folder)
            self._hosted.note_checkpoint()

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with loading.weights_exactly(self.model, checkpoint):
            super()._load_from_checkpoint(checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with loading.weights_exactly(self.model, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            loading.mend_moments(self.optimizer, Path(checkpoint, "optimizer.pt"))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """From here on, the script's model is the one that counts."""
        assert self._hosted is not None and self._run is not None
        if self._run.signal:
            raise ClosureCancelled("a signal has come")
        self._hosted.hand_back()
        # Trainer divides its sum by the steps since the last resume, which may be none.
        steps = max(self.state.global_step - getattr(self, "_initial_global_step", 0), 0.001)
        self._total_loss_scalar = self._run.mean_loss() * steps
        self._tr_loss.zero_()
        return super()._finalize_training(*args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` on workers that may be lost. It also takes `coordinator=`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """The same for `transformers.Seq2SeqTrainer`."""
