"""The handle to a hosted module: its shards on the servers, and a copy in each worker."""

import math
import numbers
import operator
import random
import warnings
import weakref
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, cast, overload

import torch
from torch import nn
from torch.optim import Optimizer

from coordinator import checks
from coordinator.api.base import BaseCoordinator, session_of
from coordinator.state.handles import PerWorker
from workers.common.remote.hosted import Call, HostedShards
from workers.common.waiting.modes import Async, HasMode, M, Sync, waits
from workers.torch.buffers import Rule
from workers.torch.layout import arena_parameters
from workers.torch.messages import Wish
from workers.torch.recipes import (
    MakeOptimizer,
    MakeScheduler,
    ModuleSource,
    Nonfinite,
    Recipe,
    WhoseSettings,
    refuse_tensor_hooks,
)
from workers.torch.server.model import TorchModel, merge_weights
from workers.torch.worker.blocks import Kind, ModelBlock
from workers.torch.worker.working_copy import Blueprint, WorkingCopy, duplicate
from workers.wire.serialization.tensors import leaving_out

_FIRST = operator.itemgetter(0)

# How the script builds each model's module. A model that a closure has returned finds it here too.
_builders: "weakref.WeakKeyDictionary[PerWorker, Callable[[], WorkingCopy]]" = (
    weakref.WeakKeyDictionary()
)


class Model(HasMode[M]):
    """Pass it to closures. As on any handle, its calls are awaited in async code."""

    def __init__(self, shards: HostedShards, copies: PerWorker[WorkingCopy]) -> None:
        self._shards = shards
        self._copies = copies

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._shards, self._copies)

    def step(self, weight: float = 1, *, strict: bool = False) -> ModelBlock:
        """In a closure: gives the module, in training mode and with the current weights.

        Leaving the block sends its gradients and buffers, and leaving it by an exception sends
        nothing. In `steps` they go into the step's mean, where they count `weight` times.
        Elsewhere they are applied at once, and only once even if the closure is retried.

        Any other change to the module is dropped with a warning, or if `strict` is an error.
        """
        return self._block("step", weight, strict)

    def local_steps(self, weight: float = 1) -> ModelBlock:
        """In a closure: gives the module, to train with an optimizer of the closure's own.

        Its weights at the start, less those at the end, are sent in place of a gradient.
        """
        return self._block("local steps", weight, False)

    def evaluate(self, *, differentiable: bool = False, strict: bool = False) -> ModelBlock:
        """In a closure: gives the current module in evaluation mode, and changes nothing.

        If it is `differentiable`, gradients flow through the module to its inputs.
        """
        return self._block("evaluate", 1, strict, differentiable)

    @waits
    def module(self) -> nn.Module:
        """A new, ordinary module with the current weights, on the CPU and in evaluation mode."""
        build, wish = self._builder(), Wish(None, None, 0, {}, None)
        return self._shards.call_all("pull", wish, finish=lambda all: build().given_away(all))

    @waits
    def state_dict(self) -> dict[str, Any]:
        """The module's own `state_dict`, on the CPU."""
        return self._shards.call_all("weights", finish=merge_weights)

    @waits
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the module's weights and buffers. The optimizer keeps its state."""
        return self._shards.call_all("load_weights", state_dict, finish=lambda _: None)

    @waits
    def call(self, fn: Callable[[nn.Module, Any], Any]) -> Any:
        """Run `fn(module, optimizer)` on the server as a write, and return its result.

        `optimizer` is what the function given to `host` has returned. A learning rate that `fn`
        sets also scales the rest of its schedule. With `shards`, it runs on each of them and this
        returns a list. On each shard the other shards' parameters are empty tensors.
        """
        checks.function("fn", fn)
        return self._shards.call_all(
            "call", fn, finish=list if len(self._shards.remotes) > 1 else _FIRST
        )

    @waits
    def step_scheduler(self, *metrics: Any) -> None:
        """Advance a scheduler that was hosted with `scheduler_per_step=False`."""
        return self._shards.call_all("step_scheduler", *metrics, finish=lambda _: None)

    @waits
    def steps(self) -> int:
        """How many steps have been applied to this model."""
        return cast(int, self._ask_first("steps"))

    @waits
    def gradient_norm(self) -> float | None:
        """The norm of the last step's whole gradient, before clipping."""
        return cast(float | None, self._ask_first("gradient_norm"))

    @waits
    def learning_rates(self) -> list[float]:
        """One for each parameter group of each optimizer."""
        return cast(list[float], self._ask_first("learning_rates"))

    def __repr__(self) -> str:
        return f"<Model <hosted {self._shards.remotes[0].name!r}>>"

    def _ask_first(self, method: str) -> Any:
        return self._shards.call([Call(self._shards.remotes[0], method, ((), {}))], _FIRST)

    def _builder(self) -> Callable[[], WorkingCopy]:
        return _builders[self._copies]

    def _block(
        self, kind: Kind, weight: float, strict: bool, differentiable: bool = False
    ) -> ModelBlock:
        raise RuntimeError(
            "the module runs on the workers: pass the model to a closure, or take a copy with "
            "`module()`"
        )


class ModelInClosure(Model[Any]):
    """What a closure gets for a model. Only this has the worker's copy, which blocks lend out."""

    def __init__(self, shards: HostedShards, copy: WorkingCopy) -> None:
        self._shards, self._copy = shards, copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._shards, self._copy)

    def _builder(self) -> Callable[[], WorkingCopy]:
        raise RuntimeError("`module()` is for the script. A closure uses `with model.evaluate()`.")

    def _block(
        self, kind: Kind, weight: float, strict: bool, differentiable: bool = False
    ) -> ModelBlock:
        if not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"`weight` must be 0 or more, such as a count of tokens, not {weight!r}"
            )
        return ModelBlock(self._shards, self._copy, kind, float(weight), differentiable, strict)


def _arrive(shards: HostedShards, copy: Any) -> Model[Any]:
    """In a worker, unpickling has turned the handle of the copies into that worker's own copy."""
    return ModelInClosure(shards, copy) if isinstance(copy, WorkingCopy) else Model(shards, copy)


class HostOptions(TypedDict, total=False):
    scheduler_per_step: bool
    device: str | torch.device
    name: str | None
    clip_norm: float | None
    nonfinite: Nonfinite | None
    shards: int
    save_frozen: bool
    buffers: Mapping[str, Rule] | None
    replicated: bool
    wire_dtype: torch.dtype | str | None
    optimizer_device: str | torch.device | None
    deterministic: bool | None
    settings: WhoseSettings | None
    reduction: Literal["mean", "sum"]


@overload
def host(
    c: BaseCoordinator[Sync],
    module: ModuleSource,
    optimizer: MakeOptimizer,
    scheduler: MakeScheduler = None,
    **options: Unpack[HostOptions],
) -> Model[Sync]: ...
@overload
def host(
    c: BaseCoordinator[Async],
    module: ModuleSource,
    optimizer: MakeOptimizer,
    scheduler: MakeScheduler = None,
    **options: Unpack[HostOptions],
) -> Coroutine[Any, Any, Model[Async]]: ...
def host(
    c: BaseCoordinator[Any],
    module: ModuleSource,
    optimizer: MakeOptimizer,
    scheduler: MakeScheduler = None,
    *,
    scheduler_per_step: bool = True,
    device: str | torch.device = "cpu",
    name: str | None = None,
    clip_norm: float | None = None,
    nonfinite: Nonfinite | None = None,
    shards: int = 1,
    save_frozen: bool = True,
    buffers: Mapping[str, Rule] | None = None,
    replicated: bool = False,
    wire_dtype: torch.dtype | str | None = None,
    optimizer_device: str | torch.device | None = None,
    deterministic: bool | None = None,
    settings: WhoseSettings | None = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> Any:
    """Put a module and its optimizer on a server, and a copy of the module in each worker.

    Args:
        module: An `nn.Module`, or a function that builds one. A function is called with PyTorch
            seeded from the coordinator's `seed` and the model's name.
        optimizer: Builds the optimizer from the module, or a list of them. With None, the module is
            frozen.
        scheduler: Builds a learning-rate scheduler from each optimizer. A list has a function or
            None for each.
        scheduler_per_step: Advance it after each step, or else only in `step_scheduler`.
        device: Where the workers keep their copies.
        name: Its name in checkpoints.
        clip_norm: Scale a step's whole gradient down to this norm.
        nonfinite: What to do with a gradient that is not finite: "raise", "skip" or "apply". By
            default `steps` raises, and elsewhere it is applied with a warning.
        shards: Spread the parameters and the optimizer's state over this many servers.
        save_frozen: If false, checkpoints leave out frozen parameters that are still as built.
        buffers: How to combine the changes that several blocks make to a buffer at once: "add" or
            "last". The keys are the buffers' names, and may have wildcards.
        replicated: Keep the module and its optimizer on every host, so that any host may go.
        wire_dtype: With `torch.bfloat16`, `steps` sends and adds gradients in half the bytes.
        optimizer_device: Where the server keeps its module and runs the optimizer. By default that
            is on the GPU if `device` is one, and otherwise on the CPU.
        deterministic: Whether blocks use deterministic kernels. By default they do on CUDA, if
            the coordinator has a `seed`.
        settings: Whose learning rate and schedule count, if the script's differ from those that a
            checkpoint's run was built with: "script" or "saved". By default the saved ones count,
            with a warning.
        reduction: Whether a step applies the "mean" or the "sum" of its blocks' gradients.
    """
    if not isinstance(c, BaseCoordinator):
        raise TypeError(f"`host` takes the coordinator first, not {type(c).__name__}")
    if not callable(module):
        raise TypeError(f"`module` must be an nn.Module or build one, not {type(module).__name__}")
    # The class itself, or a partial of it, would be handed a module where it expects parameters.
    wrapped = getattr(optimizer, "func", optimizer)
    is_class = isinstance(wrapped, type) and issubclass(wrapped, Optimizer)
    if is_class or not (optimizer is None or callable(optimizer)):
        raise TypeError(
            "`optimizer` must be a function of the module, such as "
            "`lambda net: SGD(net.parameters(), lr=0.1)`"
        )
    makers = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    if not all(each is None or callable(each) for each in makers):
        raise TypeError(
            "`scheduler` must be a function of the optimizer, such as `lambda opt: StepLR(opt, 10)`"
        )
    if optimizer is None and scheduler is not None:
        raise ValueError("`scheduler` needs an `optimizer`, whose learning rate it sets")
    if settings not in (None, "script", "saved"):
        raise ValueError(f"`settings` must be 'script' or 'saved', not {settings!r}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"`reduction` must be 'mean' or 'sum', not {reduction!r}")
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and clip_norm > 0):
        raise ValueError(f"`clip_norm` must be a number above 0, not {clip_norm!r}")
    if nonfinite not in (None, "raise", "skip", "apply"):
        raise ValueError(f"`nonfinite` must be 'raise', 'skip' or 'apply', not {nonfinite!r}")
    rules = buffers or {}
    if not isinstance(rules, Mapping) or not all(
        each in ("add", "last") for each in rules.values()
    ):
        raise ValueError(f"`buffers` must map names to 'add' or 'last', not {buffers!r}")
    if wire_dtype not in (None, torch.bfloat16, "bfloat16"):
        raise ValueError(
            f"`wire_dtype` must be torch.bfloat16, or None for the gradients' own dtype, not "
            f"{wire_dtype!r}"
        )
    if not isinstance(deterministic, bool | None):
        raise TypeError(f"`deterministic` is True or False, not {deterministic!r}")
    refuse_tensor_hooks(module)
    session, count, where = session_of(c), checks.size("shards", shards, 1), torch.device(device)
    options = optimizer, scheduler, scheduler_per_step, clip_norm, nonfinite, count, save_frozen
    home = torch.device(optimizer_device or (where if where.type == "cuda" else "cpu"))
    if deterministic is None:
        deterministic = where.type == "cuda" and session.core.settings.is_seeded
    if where.type == "cuda" and where.index is None and session.shares_every_gpu:
        warnings.warn(
            "every worker on a host will put its copy of the module on GPU 0. Open the "
            "coordinator with `gpus_per_worker=1` to give each its own, or write 'cuda:0'.",
            RuntimeWarning,
            stacklevel=2,
        )

    def seed(name: str) -> int:
        return random.Random(f"{session.core.settings.seed} {name!a}").getrandbits(63)

    def arguments(name: str, shard: int) -> tuple[Recipe, int]:
        placing = home, optimizer_device is not None, replicated
        return Recipe(name, seed(name), module, *options, dict(rules), *placing, settings), shard

    async def create() -> Model[Any]:
        await session.wait_for_worker_thread()
        hosted = await session.hosting.host_shards(TorchModel, arguments, count, name, replicated)
        built = seed(hosted.remotes[0].name), optimizer is None, count, dict(rules), where
        method = "apply_sum" if reduction == "sum" else "apply"
        blueprint = Blueprint(module, *built, wire_dtype is not None, method, bool(deterministic))
        with leaving_out(_weights_of(module)):  # Workers get those from a server.
            copies = c.per_worker(partial(WorkingCopy, blueprint))
        own = partial(duplicate, module) if isinstance(module, nn.Module) else module
        here = blueprint._replace(module=own, device=torch.device("cpu"), is_deterministic=False)
        _builders[copies] = partial(WorkingCopy, here, None)
        await session.wait_for_worker_thread()
        return Model(hosted, copies)

    return session.waits.mode.run(create())


def _weights_of(module: ModuleSource) -> list[nn.Parameter]:
    return arena_parameters(module) if isinstance(module, nn.Module) else []
