"""Building a module, its optimizer and its scheduler from what the user gave `host`."""

import io
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from workers.common.values.generators import seed_torch, seeded_alone
from workers.torch.buffers import Rule

ModuleSource = nn.Module | Callable[[], nn.Module]
MakeOptimizer = Callable[[nn.Module], Optimizer | Sequence[Optimizer]] | None
_MakeOne = Callable[[Optimizer], LRScheduler] | None
MakeScheduler = _MakeOne | Sequence[_MakeOne]
WhoseSettings = Literal["script", "saved"]
Nonfinite = Literal["raise", "skip", "apply"]


class Recipe(NamedTuple):
    name: str
    seed: int
    module: ModuleSource
    optimizer: MakeOptimizer
    scheduler: MakeScheduler
    scheduler_per_step: bool
    clip_norm: float | None
    nonfinite: Nonfinite | None
    shards: int
    save_frozen: bool
    buffers: Mapping[str, Rule]
    device: torch.device  # The optimizer's.
    insists: bool  # Whether the user has named that device, so that no other will do.
    is_replicated: bool
    settings: WhoseSettings | None


def build_module(
    source: ModuleSource,
    seed: int,
    is_frozen: bool,
    shortcut: Callable[[Callable[[], Any]], Any] | None = None,
) -> nn.Module:
    """Weights that come from the global generators are the same on every server and worker.

    A `shortcut` is given the builder, and may return a module that will do as well.
    """

    def build(how: Callable[[Callable[[], Any]], Any]) -> Any:
        with seeded_alone(str(seed)):  # With `workers=0`, servers and the worker are threads.
            seed_torch(torch, seed)
            return source if isinstance(source, nn.Module) else how(source)

    if shortcut is None or (module := build(shortcut)) is None:
        module = build(operator.call)
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must return an nn.Module, not {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError("the module has lazy layers; pass one batch through it before hosting it")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise ValueError(
                f"the embedding {name!r} has `max_norm`, which changes its weight in each worker's "
                "forward pass. Renormalize its rows in a post-step hook of the optimizer instead."
            )
    if is_frozen:
        module.requires_grad_(False)
    _choose_modes(module)
    return module


def refuse_tensor_hooks(source: object) -> None:
    """Pickling drops a tensor's hooks without a word, so they would never reach a worker."""
    hooked = []

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, Tensor):
                return None
            hooked.append(value._backward_hooks or value._post_accumulate_grad_hooks)  # noqa: SLF001
            return 0

    with suppress(Exception):  # Sending it gives a better error for what does not pickle.
        Finder(io.BytesIO()).dump(source)
    if any(hooked):
        raise ValueError(
            "a parameter has a hook from `register_hook`, which cannot be sent. Give `host` a "
            "function that builds the module and registers the hook."
        )


def refuse_step_hooks(recipe: Recipe, optimizer: Optimizer) -> None:
    if recipe.shards > 1 and step_hooks(optimizer):
        raise ValueError(
            "the optimizer has a step hook, which would see only one shard's parameters. Use "
            "`shards=1`, or `clip_norm` if the hook clips the gradient."
        )


def step_hooks(optimizer: Optimizer) -> list[object]:
    hooks = (getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post"))
    return [hook for each in hooks for hook in each.values()]


def _choose_modes(module: nn.Module) -> None:
    """Layers stay in evaluation mode, unless that is only how a pretrained model has come."""
    for layer in module.modules():
        is_pretrained = hasattr(type(layer), "from_pretrained") and not layer.training
        if is_pretrained and any(each.requires_grad for each in layer.parameters()):
            layer.train()
    evaluating = [each for each in module.modules() if not each.training]
    module.train()  # Its own `train` may keep some layers in evaluation mode.
    if len(evaluating) < len([*module.modules()]):
        for layer in evaluating:
            layer.training = False


def build_optimizers(recipe: Recipe, module: nn.Module) -> tuple[Any, list[Optimizer]]:
    """Returns what the user's function has returned, and the same as a list."""
    built = None if recipe.optimizer is None else recipe.optimizer(module)
    listed: list[Any] = [*built] if isinstance(built, list | tuple) and built else [built]
    listed = [] if recipe.optimizer is None else listed
    for each in listed:
        _check_optimizer(recipe, module, each)
    if isinstance(recipe.scheduler, Sequence) and len(recipe.scheduler) != len(listed):
        raise ValueError(
            f"`scheduler` lists {len(recipe.scheduler)} for {len(listed)} optimizer(s). Give one "
            "function for all, or a function or None for each."
        )
    return built, listed


def _check_optimizer(recipe: Recipe, module: nn.Module, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"`optimizer` must return an Optimizer or a list, not {type(optimizer).__name__}"
        )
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
    refuse_step_hooks(recipe, optimizer)


def build_scheduler(recipe: Recipe, index: int, optimizer: Optimizer) -> LRScheduler | None:
    make = recipe.scheduler[index] if isinstance(recipe.scheduler, Sequence) else recipe.scheduler
    if make is None:
        return None
    try:
        scheduler = make(optimizer)
    except TypeError as error:
        error.add_note("`scheduler` is called with one optimizer at a time.")
        raise
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise TypeError(f"`scheduler` must return a scheduler, not {type(scheduler).__name__}")
    if recipe.scheduler_per_step and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError(
            "ReduceLROnPlateau needs a metric: pass `scheduler_per_step=False`, and call "
            "`step_scheduler(metric)` on the model"
        )
    return scheduler
