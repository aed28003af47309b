"""Building a module, its optimizer and its scheduler from what the user gave `host`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Nonfinite = Literal["raise", "skip", "apply"]


class Recipe(NamedTuple):
    name: str
    seed: int
    module: nn.Module | Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], Optimizer]
    scheduler: Callable[[Optimizer], LRScheduler] | None
    scheduler_per_step: bool
    clip_norm: float | None
    nonfinite: Nonfinite | None
    shards: int
    save_frozen: bool


def build_module(source: nn.Module | Callable[[], nn.Module], seed: int) -> nn.Module:
    """Weights that come from PyTorch's CPU generator are the same on every server and worker."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = source if isinstance(source, nn.Module) else source()
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must return an nn.Module, not {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError("the module has lazy layers; pass one batch through it before hosting it")
    return module


def build_optimizer(recipe: Recipe, module: nn.Module) -> Optimizer:
    optimizer: object = recipe.optimizer(module)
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
    # PyTorch's own optimizers update each parameter from its own gradient and state alone.
    if recipe.shards > 1 and not type(optimizer).step.__module__.startswith("torch.optim."):
        raise ValueError(
            f"{type(optimizer).__name__} has a `step` of its own, which may need all the "
            "parameters at once, so it cannot be split. Use one of torch.optim's, or `shards=1`."
        )
    return optimizer


def build_scheduler(recipe: Recipe, optimizer: Optimizer) -> LRScheduler | None:
    if recipe.scheduler is None:
        return None
    scheduler = recipe.scheduler(optimizer)
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise TypeError(f"`scheduler` must return a scheduler, not {type(scheduler).__name__}")
    if recipe.scheduler_per_step and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError(
            "ReduceLROnPlateau needs a metric: pass `scheduler_per_step=False`, and call "
            "`step_scheduler(metric)` on the model"
        )
    return scheduler
