"""The server's side: one shard of the true weights, with the optimizer and the scheduler.

Every shard builds the whole module and optimizer, and then empties the parameters that are not its
own. Those never get a gradient, so the optimizer passes over them. Buffers are on the first shard.
"""

import copy
import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coordinator.torch import buffers
from coordinator.torch.layout import Digest, ModuleLayout, digest, squared_norms
from coordinator.torch.recipes import Recipe, build_module, build_optimizer, build_scheduler
from workers.common.errors import CheckpointError
from workers.common.hosted import accumulated, notices, read_only

_ELSEWHERE = ...


class Weights(NamedTuple):
    """What a worker lacks of one shard."""

    version: int
    changing: dict[str, Any]  # Trained parameters and buffers, by their keys in the `state_dict`.
    frozen: dict[str, tuple[Tensor, Digest]]  # Only those that differ from the worker's own.
    trained: list[str]  # The names of the parameters that need a gradient.


class TorchModel:
    """Its name is the model's default name in a checkpoint."""

    def __init__(self, recipe: Recipe, shard: int) -> None:
        self._recipe, self._shard = recipe, shard
        self._module = build_module(recipe.module, recipe.seed).cpu()
        self._module.zero_grad()
        self._optimizer = build_optimizer(recipe, self._module)
        self._scheduler = build_scheduler(recipe, self._optimizer)
        self._layout = layout = ModuleLayout(self._module, recipe.shards)
        self._shapes = {
            key: layout.parameters[name].shape for key, name in layout.keys.items() if name
        }
        self._own = {
            name: each for name, each in layout.parameters.items() if layout.shard_of[name] == shard
        }
        for name, parameter in layout.parameters.items():
            if name not in self._own:
                parameter.data = parameter.data.new_empty(0)
                self._optimizer.state.pop(parameter, None)
        self._steps = 0
        self._gradient_norm: float | None = None
        self._loaded: dict[str, Any] = {}  # What `__load_part__` has gathered so far.
        # A version is never repeated, not even by the object that replaces this one at a restore.
        self._versions = itertools.count(secrets.randbits(62))
        self._changed(anything=True)
        self._as_built = self._digests

    # Steps

    def __measure__(self, method: str, update: dict[str, Any]) -> list[float]:
        squares = squared_norms(update["gradients"])
        if self._recipe.nonfinite in (None, "raise"):
            _require_finite(self._recipe.name, squares)
        return list(squares.values())

    @accumulated
    def apply_step(self, update: dict[str, Any], squares: Iterable[float]) -> None:
        """`squares` are the squared norms of the gradients on every shard."""
        # This sum is exact, so the norm does not depend on how the parameters are split.
        self._gradient_norm = norm = math.sqrt(math.fsum(squares))
        if not math.isfinite(norm) and not self._applies_nonfinite():
            return
        clip_norm = self._recipe.clip_norm
        scale = 1.0 if clip_norm is None else min(clip_norm / (norm + 1e-6), 1.0)
        try:
            # A parameter without a gradient is skipped by the optimizer, weight decay and all.
            for name, gradient in update["gradients"].items():
                if gradient is not None and (parameter := self._own[name]).requires_grad:
                    parameter.grad = (gradient if scale == 1 else gradient * scale).to(
                        parameter.dtype
                    )
            self._optimizer.step()
        finally:
            self._changed()
            for parameter in self._own.values():
                parameter.grad = None
        for changes in update["buffers"]:
            buffers.apply(self._module, changes)
        self._steps += 1
        if self._scheduler is not None and self._recipe.scheduler_per_step:
            self._scheduler.step()

    def apply(self, update: dict[str, Any], squares: dict[str, float]) -> None:
        """One closure's gradient, outside `steps`. The worker has measured it on every shard."""
        if self._recipe.nonfinite == "raise":
            _require_finite(self._recipe.name, squares)
        self.apply_step(update, squares.values())

    def _applies_nonfinite(self) -> bool:
        problem = f"the gradient of {self._recipe.name!r} is not finite"
        if self._shard == 0 and self._recipe.nonfinite == "skip":
            notices.log = f"{problem}, so the model sits this step out"
        elif self._shard == 0 and self._recipe.nonfinite is None:
            notices.warning = (
                f"{problem}, and was applied. Choose with `nonfinite=` when hosting it."
            )
        return self._recipe.nonfinite != "skip"

    # What workers read

    @read_only
    def pull(
        self, version: int | None, digests: dict[str, Digest], with_tables: bool
    ) -> Weights | None:
        """None if the worker has this version. `digests` describe its frozen parameters."""
        if version == self._version:
            return None
        left_out = self._digests.keys() | (() if with_tables else self._layout.tables.keys())
        changing = {
            key: value
            for key, value in self.weights().items()
            if value is not _ELSEWHERE and self._layout.keys.get(key) not in left_out
        }
        frozen = {
            name: (self._own[name].detach(), own)
            for name, own in self._digests.items()
            if digests.get(name) != own
        }
        return Weights(
            self._version,
            changing,
            frozen,
            [name for name in self._own if name not in self._digests],
        )

    @read_only
    def rows(self, name: str, rows: Tensor | None) -> Tensor:
        return self._own[name].detach() if rows is None else self._own[name].detach()[rows]

    # What the user's loop calls

    @read_only
    def weights(self) -> dict[str, Any]:
        """The module's `state_dict`, with an ellipsis for whatever is on another shard."""
        state = self._module.state_dict()
        state.update(
            {key: _ELSEWHERE for key in state if self._layout.shard_of_key(key) != self._shard}
        )
        return state

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        # PyTorch loads what fits before it complains of the rest.
        before = copy.deepcopy(self._module.state_dict())
        try:
            self._module.load_state_dict(self._fitted(weights))
        except Exception:
            self._module.load_state_dict(before)
            raise
        finally:
            self._changed(anything=True)

    def call(self, fn: Callable[[nn.Module, Optimizer], Any]) -> Any:
        groups = [(group, list(group["params"])) for group in self._optimizer.param_groups]
        try:
            return fn(self._module, self._optimizer)
        finally:
            self._changed(anything=True)
            self._keep_groups(groups)

    def step_scheduler(self, *metrics: Any) -> None:
        if self._scheduler is None or self._recipe.scheduler_per_step:
            raise RuntimeError(
                "`step_scheduler` needs a model with a `scheduler` and `scheduler_per_step=False`"
            )
        self._scheduler.step(*metrics)

    @read_only
    def steps(self) -> int:
        return self._steps

    @read_only
    def gradient_norm(self) -> float | None:
        return self._gradient_norm

    @read_only
    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _keep_groups(self, groups: list[tuple[dict[str, Any], list[Tensor]]]) -> None:
        now = [[*map(id, group["params"])] for group in self._optimizer.param_groups]
        if now != [[*map(id, parameters)] for _, parameters in groups]:
            self._optimizer.param_groups = [group | {"params": kept} for group, kept in groups]
            raise ValueError(
                "the optimizer's parameter groups are fixed, or a checkpoint would not fit it. "
                "Give it frozen parameters from the start, and set their `requires_grad` later."
            )

    def _fitted(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A copy in which other shards' parameters are empty, if they had the right shapes.

        So every shard refuses the same weights, and either all load them or none does.
        """
        fitted: Any = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
        for key, shape in self._shapes.items():
            if self._layout.shard_of_key(key) != self._shard and key in fitted:
                fitted[key] = torch.empty(0 if getattr(fitted[key], "shape", None) == shape else 1)
        return cast(dict[str, Any], fitted)

    def _changed(self, *, anything: bool = False) -> None:
        """A step changes no frozen parameter, but the user's own code may change anything."""
        self._version = next(self._versions)
        if anything:
            self._digests = {
                name: digest(each) for name, each in self._own.items() if not each.requires_grad
            }

    # What a checkpoint holds

    def state_dict(self) -> dict[str, Any]:
        unsaved = (
            {} if self._recipe.save_frozen else dict(self._digests.items() & self._as_built.items())
        )
        module = self.weights()
        for key in [
            key
            for key, value in module.items()
            if value is _ELSEWHERE or self._layout.keys.get(key) in unsaved
        ]:
            del module[key]
        state = {"module": module, "optimizer": self._optimizer.state_dict()}
        if self._scheduler is not None:
            state["scheduler"] = self._scheduler.state_dict()
        trained = {name: each.requires_grad for name, each in self._own.items()}
        counts = {"steps": self._steps, "gradient_norm": self._gradient_norm}
        return {**state, **counts, "kinds": self._kinds(), "trained": trained, "unsaved": unsaved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # One optimizer would load another's state without a word, and fail at the next step.
        if state["kinds"] != self._kinds():
            saved, wanted = (" and ".join(kinds) for kinds in (state["kinds"], self._kinds()))
            raise CheckpointError(f"it was saved with {saved}, but is hosted with {wanted}")
        unsaved = {
            name: each for name, each in state.get("unsaved", {}).items() if name in self._own
        }
        for name, saved_digest in unsaved.items():
            if (self._digests.get(name) or digest(self._own[name])) != saved_digest:
                raise CheckpointError(
                    f"the frozen parameter {name!r} was not saved, and the module now has another "
                    "value for it. Build the module as the saving run did, with the same `seed`."
                )
        as_built = {
            key: value
            for key, value in self._module.state_dict().items()
            if self._layout.shard_of_key(key) != self._shard
            or self._layout.keys.get(key) in unsaved
        }
        weights = copy.copy(state["module"])
        weights.update(as_built)
        self._module.load_state_dict(weights)
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        for name, is_trained in state.get("trained", {}).items():
            if name in self._own:
                self._own[name].requires_grad_(is_trained)
        self._steps, self._gradient_norm = state["steps"], state.get("gradient_norm")
        self._changed(anything=True)

    def __load_part__(self, state: dict[str, Any], is_last: bool) -> None:
        """Keep what is ours of one saved shard. After the last, load all that was kept."""
        own = set(map(id, self._own.values()))
        in_order = [each for group in self._optimizer.param_groups for each in group["params"]]
        module, moments = state["module"], state["optimizer"]["state"]
        for key in [key for key in module if self._layout.shard_of_key(key) != self._shard]:
            del module[key]
        for index in [at for at in moments if at >= len(in_order) or id(in_order[at]) not in own]:
            del moments[index]
        whole = self._loaded = self._loaded or state
        whole["module"].update(module)
        whole["optimizer"]["state"].update(moments)
        for key in ("trained", "unsaved"):
            whole.setdefault(key, {}).update(state.get(key, {}))
        if is_last:
            self._loaded = {}
            self.load_state_dict(whole)

    def _kinds(self) -> list[str]:
        return [
            type(each).__name__ for each in (self._optimizer, self._scheduler) if each is not None
        ]


def merge_weights(shards: list[dict[str, Any]]) -> dict[str, Any]:
    for shard in shards[1:]:
        shards[0].update({key: value for key, value in shard.items() if value is not _ELSEWHERE})
    return shards[0]


def _require_finite(model: str, squares: Mapping[str, float]) -> None:
    for name, square in squares.items():
        if not math.isfinite(square):
            raise FloatingPointError(
                f"the gradient of {name!r} in {model!r} is not finite, so the step was not "
                'applied. To pass over such steps, host the model with `nonfinite="skip"`.'
            )
