"""The server's side: the true weights, with the optimizer and the scheduler."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from coordinator.torch import buffers
from workers.common.errors import CheckpointError
from workers.common.hosted import read_only

Recipe = nn.Module | Callable[[], nn.Module]


def build(recipe: Recipe) -> nn.Module:
    module = recipe if isinstance(recipe, nn.Module) else recipe()
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must return an nn.Module, not {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError("the module has lazy layers; pass one batch through it before hosting it")
    return module


class TorchModel:
    """Its name is the model's default name in a checkpoint."""

    def __init__(
        self,
        recipe: Recipe,
        make_optimizer: Callable[[nn.Module], Optimizer],
        make_scheduler: Callable[[Optimizer], LRScheduler] | None,
        scheduler_per_step: bool,
    ) -> None:
        self._module = build(recipe).cpu()
        self._module.zero_grad()
        self._parameters = dict(self._module.named_parameters())
        self._optimizer = make_optimizer(self._module)
        _check_optimizer(self._optimizer, self._module)
        self._scheduler = None if make_scheduler is None else make_scheduler(self._optimizer)
        if make_scheduler is not None:
            _check_scheduler(self._scheduler, scheduler_per_step)
        self._scheduler_per_step = scheduler_per_step
        self._steps = 0

    def apply(self, gradients: Mapping[str, Tensor], changes: buffers.Changes) -> None:
        """All of a step in one write, so that a retry finds all of it applied or none."""
        try:
            # A parameter without a gradient is skipped by the optimizer, weight decay and all.
            for name, gradient in gradients.items():
                self._parameters[name].grad = gradient
            self._optimizer.step()
        finally:
            for parameter in self._parameters.values():
                parameter.grad = None
        buffers.apply(self._module, changes)
        self._steps += 1
        if self._scheduler is not None and self._scheduler_per_step:
            self._scheduler.step()

    def step_scheduler(self, *metrics: Any) -> None:
        if self._scheduler is None or self._scheduler_per_step:
            raise RuntimeError(
                "`step_scheduler` needs a model with a `scheduler` and `scheduler_per_step=False`"
            )
        self._scheduler.step(*metrics)

    @read_only
    def weights(self) -> dict[str, Any]:
        return self._module.state_dict()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        # PyTorch loads what fits before it complains of the rest.
        before = copy.deepcopy(self._module.state_dict())
        try:
            self._module.load_state_dict(weights)
        except Exception:
            self._module.load_state_dict(before)
            raise

    @read_only
    def steps(self) -> int:
        return self._steps

    @read_only
    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    # What a checkpoint holds

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {**parts, "kinds": self._kinds(), "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # One optimizer would load another's state without a word, and fail at the next step.
        if state["kinds"] != self._kinds():
            saved, wanted = (" and ".join(kinds) for kinds in (state["kinds"], self._kinds()))
            raise CheckpointError(f"it was saved with {saved}, but is hosted with {wanted}")
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._steps = state["steps"]

    def _parts(self) -> dict[str, Any]:
        parts = {"module": self._module, "optimizer": self._optimizer, "scheduler": self._scheduler}
        return {name: part for name, part in parts.items() if part is not None}

    def _kinds(self) -> list[str]:
        return [type(part).__name__ for name, part in self._parts().items() if name != "module"]


def _check_optimizer(optimizer: object, module: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`optimizer` must return an Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS computes the loss itself, which a server cannot; choose another")
    own = set(module.parameters())
    if not all(each in own for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            "the optimizer has parameters that are not the hosted module's. Build it from the "
            "module that it is given: `lambda net: SGD(net.parameters(), lr=0.1)`."
        )


def _check_scheduler(scheduler: object, per_step: bool) -> None:
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise TypeError(f"`scheduler` must return a scheduler, not {type(scheduler).__name__}")
    if per_step and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError(
            "ReduceLROnPlateau needs a metric: pass `scheduler_per_step=False`, and call "
            "`step_scheduler(metric)` on the model"
        )
