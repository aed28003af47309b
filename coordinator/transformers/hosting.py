"""One hosting of a trainer: its tensors and optimizer on the servers, and its copies on workers."""

import math
from collections.abc import Container
from functools import partial
from typing import Any

from torch import nn

import coordinator
import coordinator.torch
from coordinator.transformers import guards, server, worker
from coordinator.transformers.optimizers import ScriptOptimizer, unwrapped
from coordinator.transformers.original import Original, Outdated, Sent
from coordinator.transformers.weights import Weights


class Hosting:
    """Owns the handles. It lasts until the script makes a change that no brief can hold."""

    def __init__(
        self,
        c: coordinator.Coordinator,
        trainer: Any,
        original: Original,
        device: str,
        on_use: guards.Guard,
    ) -> None:
        self.original, self._c, self._trainer = original, c, trainer
        self._clip_norm, self._trained = _clip_norm(trainer), original.trained()
        optimizer = original.optimizer and unwrapped(trainer.optimizer)
        clip = server.PartialClip(original.parameters, self._clip_norm or math.inf)
        own_clip = clip if original.trained_outside else None
        self.model = coordinator.torch.host(
            c,
            partial(server.Tensors, original.places(), original.momenta),
            optimizer
            and partial(server.build_optimizer, type(optimizer), original.optimizer, own_clip),
            device=device,
            deterministic=device == "cuda",  # A Trainer always has a seed, unlike a coordinator.
            clip_norm=None if own_clip else self._clip_norm,
            nonfinite="apply",
            replicated=True,
            wire_dtype=trainer.wire_dtype,
            reduction="sum",  # `training_step` has already divided the loss.
        )
        self.copy = c.per_worker(partial(worker.TrainerCopy, original.packed))
        self.weights = Weights(original.tensors, self.model.call, on_use)
        self.weights.send(
            at for at, each in enumerate(original.tensors) if type(each) is nn.Parameter
        )
        self.optimizer: ScriptOptimizer | None = optimizer and ScriptOptimizer(
            optimizer, self.weights, self.model.call, original.why_unsent_to_server
        )
        self._batches = optimizer and c.host(worker.Batches, replicated=True)
        self._loop: Any = None
        self._width = 0
        self.weights.guard()

    def push(self, extra: Any, deferred: Container[str], *, trains: bool) -> Sent:
        """Pass on all that has changed in the script, or else raise `Outdated`."""
        optimizer = self.optimizer if trains else None
        if not self.weights.are_as_hosted() or self._clip_norm != _clip_norm(self._trainer):
            raise Outdated
        if optimizer and not optimizer.is_as_hosted(unwrapped(self._trainer.optimizer)):
            raise Outdated
        sent = self.original.brief(extra, deferred)
        self.weights.push()
        if optimizer:
            optimizer.push()
            with guards.unseen():
                now = self.original.trained()
            if flags := {at: each for at, each in enumerate(now) if each != self._trained[at]}:
                self.model.call(partial(server.set_trained, flags))
                self._trained = now
        return sent

    def put(self, jobs: list[tuple[bytes, bytes]]) -> None:
        """These are the next step's."""
        if (width := max(self._trainer.args.gradient_accumulation_steps, len(jobs))) != self._width:
            self._end_loop()
            self._width = width
        self._batches.put(jobs)

    def next_step(self) -> coordinator.Step[Any]:
        if self._loop is None:
            arguments = self.model, self.copy, self._batches
            self._loop = self._c.steps(
                worker.train, *arguments, accumulate=self._width, checkpoints=False
            )
        try:
            return next(self._loop)  # type: ignore[no-any-return]
        except BaseException:
            self._end_loop()
            raise

    def _end_loop(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None

    def note_step(self) -> None:
        """A step may have been applied, so the script's copies of what it changes are stale."""
        assert self.optimizer is not None
        self.optimizer.drop_state()
        rows = enumerate(zip(self._trained, self.original.tensors, strict=True))
        self.weights.note_step(
            at
            for at, (is_trained, tensor) in rows
            if is_trained or self.optimizer.has_hooks or not isinstance(tensor, nn.Parameter)
        )

    def gradient_norm(self) -> float | None:
        if self.original.trained_outside:
            return self.model.call(server.read_norm)  # type: ignore[no-any-return]
        return self.model.gradient_norm()

    def fetch(self) -> None:
        self.weights.fetch()
        if self.optimizer:
            self.optimizer.fetch()

    def close(self) -> None:
        self._end_loop()
        self.weights.close()
        if self.optimizer:
            self.optimizer.close()
        # The servers free the model once its handles are dropped, whoever still refers to this.
        for each in (self.optimizer, self.weights, self):
            vars(each).clear() if each else None


def _clip_norm(trainer: Any) -> float | None:
    return trainer.args.max_grad_norm if (trainer.args.max_grad_norm or 0) > 0 else None
