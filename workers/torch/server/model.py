"""The hosted object behind a model: the optimizer's step, and every other call that it answers."""

import copy
import gc
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from workers.arenas.memory import HOST
from workers.arenas.slots import Slots
from workers.common.remote.methods import (
    STRIPES,
    Noted,
    SavedShard,
    Sharing,
    accumulated,
    read_only,
)
from workers.common.values.nests import map_leaves
from workers.steps.sums import Sum
from workers.torch import recipes
from workers.torch.messages import Grant, Weights, Wish
from workers.torch.recipes import Recipe
from workers.torch.server import placing, saved, settings
from workers.torch.server.gradient import Gradient, bring_home
from workers.torch.server.refusals import keeping_the_module
from workers.torch.server.shard import ELSEWHERE, ModelShard
from workers.torch.tensors import SMALL_BYTES, checksums
from workers.wire.protocol.steps import Form

_OVERWRITTEN = (
    "several blocks changed the buffer {0!r} of {1!r} at once, and only the last change was kept. "
    'Host the model with `buffers={{{0!r}: "add"}}` to add their changes up, or with "last".'
)


class TorchModel:
    """One shard of a hosted module, as a server's object. Checkpoints know it by this name."""

    def __init__(self, recipe: Recipe, index: int) -> None:
        self._recipe = recipe
        self._shard = ModelShard(recipe, index)
        self._gathered: dict[str, Any] = {}  # What `__load_shard__` has been given so far.

    # Steps. The reducer uses the first two, as its `TakesFlats` protocol describes.

    @property
    def __gradient_slots__(self) -> Slots:
        return self._shard.slots

    def __measure__(self, total: Sum, is_mean: bool) -> tuple[list[float], Callable[..., Noted]]:
        update, divisor = total.result(is_mean), (total.weight or 1.0) if is_mean else 1.0
        flats = [bring_home(total.flats[form], self._shard.slots) for form in sorted(total.flats)]
        gradient = Gradient(self._shard.layout, update["gradients"] or {}, flats, divisor)
        squares = gradient.squares()
        if self._recipe.nonfinite in (None, "raise"):
            _require_finite(self._recipe.name, squares)
        return [*squares.values()], partial(self._step, gradient, update["buffers"].items)

    def _step(self, gradient: Gradient, buffers: list[Any], squares: Iterable[float]) -> Noted:
        """`squares` are the squared norms of the gradients on every shard."""
        shard, recipe = self._shard, self._shard.recipe
        warnings, shard.warnings = shard.warnings, []
        # This sum is exact, so the norm does not depend on how the parameters are split.
        shard.gradient_norm = norm = math.sqrt(math.fsum(squares))
        problem = f"the gradient of {recipe.name!r} is not finite"
        if not math.isfinite(norm) and recipe.nonfinite == "skip":
            logs = [] if shard.index else [f"{problem}, so the model sits this step out"]
            return Noted(None, warnings, logs)
        if not math.isfinite(norm) and recipe.nonfinite is None:
            warnings.append(
                f"{problem}, and was applied. Choose with `nonfinite=` when hosting it."
            )
        scale = 1.0 if recipe.clip_norm is None else min(recipe.clip_norm / (norm + 1e-6), 1.0)
        is_stock = all(each.is_stock for each in shard.scheduled)
        shard.begin_write()
        try:
            # As in a plain loop, the optimizer's hooks see the buffers that the batches have left.
            overwritten = shard.layout.buffers.apply(buffers, shard.steps + 1, recipe.device)
            warnings += [_OVERWRITTEN.format(name, recipe.name) for name in overwritten[:1]]
            with placing.explaining_sizes(recipe, shard.module):
                gradient.take(scale)
                for optimizer in shard.optimizers:
                    optimizer.step()
            shard.steps += 1
            shard.slots.has_stepped = True
            for each in shard.scheduled if recipe.scheduler_per_step else ():
                each.step_scheduler()
        finally:
            for parameter in shard.own.values():
                parameter.grad = None
            warnings += shard.absorb(only_trained=is_stock)
        return Noted(None, [*dict.fromkeys(warnings)])

    @accumulated
    def apply(self, update: dict[str, Any]) -> Noted:
        """This runs only outside `steps`, where the worker has measured the whole gradient."""
        if self._recipe.nonfinite == "raise":
            _require_finite(self._recipe.name, update["squares"])
        gradient = Gradient(self._shard.layout, update["gradients"] or {}, [], 1.0)
        return self._step(gradient, update["buffers"].items, update["squares"].values())

    @accumulated(op="sum")
    def apply_sum(self, update: dict[str, Any]) -> Noted:
        return self.apply(update)

    # What workers call

    @read_only
    def pull(self, wish: Wish) -> Weights | Sharing | None:
        return None if wish.version == self._shard.version else self._shard.weights_for(wish)

    @read_only
    def lease(
        self, worker: int, form: Form, device: str | None, mapped: list[int]
    ) -> Grant | Sharing:
        """Slots are no part of the model's state, so this is no write."""
        slots = self._shard.slots
        ticket, arena = slots.lease(worker, form, self._shard.device_named(device) or HOST)
        grant = Grant(ticket, arena.name, slots.ids)
        return grant if arena.name.id in mapped else Sharing(grant, [arena.descriptor])

    @read_only
    def rows(self, name: str, rows: Tensor | None) -> Tensor:
        table = self._shard.own[name].detach()
        return (table if rows is None else table[rows.to(table.device)]).cpu()

    # What the user's loop calls

    @read_only
    def weights(self) -> dict[str, Any]:
        return cast(dict[str, Any], self._shard.on_host(self._shard.state_dict()))

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        # PyTorch loads what fits before it complains of the rest.
        module = self._shard.module
        before = map_leaves(_backed_up, module.state_dict())
        self._shard.begin_write()
        try:
            module.load_state_dict(self._fitted(weights))
        except Exception:
            module.load_state_dict(before)
            raise
        finally:
            self._shard.note_load()

    def call(self, fn: Callable[[nn.Module, Any], Any]) -> Noted:
        shard = self._shard
        hooks = [*map(recipes.step_hooks, shard.optimizers)]
        is_idle = False
        shard.begin_write()
        try:
            with ExitStack() as watching:
                for each in shard.scheduled:
                    watching.enter_context(each.following_rates())
                journal = watching.enter_context(keeping_the_module(shard))
                result = fn(shard.module, shard.as_returned)
            is_idle = not journal.has_run
            del journal  # It would pass for the user's own hold on a parameter's old memory.
        finally:
            warnings = shard.absorb(only_trained=is_idle)
        if [*map(recipes.step_hooks, shard.optimizers)] != hooks:
            warnings.append(
                "`call` has changed the optimizer's step hooks, and no checkpoint holds those. "
                "Nor does a copy on another host. Register them in the function that builds the "
                "optimizer."
            )
        return Noted(result, warnings)

    def step_scheduler(self, *metrics: Any) -> None:
        scheduled = [each for each in self._shard.scheduled if each.scheduler is not None]
        if not scheduled or self._recipe.scheduler_per_step:
            raise RuntimeError(
                "`step_scheduler` needs a model with a `scheduler` and `scheduler_per_step=False`"
            )
        for each in scheduled:
            each.step_scheduler(*metrics)

    @read_only
    def steps(self) -> int:
        return self._shard.steps

    @read_only
    def gradient_norm(self) -> float | None:
        return self._shard.gradient_norm

    @read_only
    def learning_rates(self) -> list[float]:
        groups = (group for each in self._shard.optimizers for group in each.param_groups)
        return [float(group["lr"]) for group in groups]

    def _fitted(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A copy in which other shards' parameters are empty, if they had the right shapes.

        So every shard refuses the same weights, and either all load them or none does.
        """
        fitted: Any = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
        for key, name in self._shard.layout.keys.items():
            if name is not None and not self._shard.has(key) and key in fitted:
                fits = getattr(fitted[key], "shape", None) == self._shard.shapes[name]
                fitted[key] = torch.empty(0 if fits else 1)
        return cast(dict[str, Any], fitted)

    # What replicas compare, and what a checkpoint holds

    def __compared__(self, stripe: int | None) -> object:
        """Its tensors are replaced by checksums, which all come from the device at once."""
        shard, tensors = self._shard, list[Tensor]()

        def take(_: str, value: Any) -> Any:
            return tensors.append(value) if isinstance(value, Tensor) else value

        own = [shard.own[name] for name in shard.layout.order if name in shard.own]
        if (
            stripe is not None and len(own) > 4 * STRIPES
        ):  # Each small one costs as much as a stripe.
            own = [
                it
                for at, it in enumerate(own)
                if at % STRIPES == stripe or it.nbytes >= SMALL_BYTES
            ]
        moments = [[each.state.get(it) for it in own] for each in shard.optimizers]
        moments = [
            [it and sorted(it.items(), key=lambda item: str(item[0])) for it in each]
            for each in moments
        ]
        rest = map_leaves(take, [own, moments, sorted(shard.layout.buffers.values().items())])
        return (
            checksums(tensors, stripe),
            rest,
            shard.layout.trained(),
            shard.edits,
            self.learning_rates(),
        )

    def state_dict(self) -> dict[str, Any]:
        """Its tensors go from the device straight into the files."""
        state = saved.state_of(self._shard)
        return state if self._shard.weights else cast(dict[str, Any], self._shard.on_host(state))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved.load(self._shard, state)

    def __load_shard__(self, state: dict[str, Any], saved_shard: SavedShard) -> None:
        """Keep what is ours of one saved shard. After the last, load all that was kept."""
        self._gathered = saved.gather(self._shard, self._gathered, state)
        if saved_shard.is_last:
            whole, self._gathered = self._gathered, {}
            self.load_state_dict(whole)

    def __rehearsal__(self) -> "_Rehearsal | None":
        is_on_gpu = self._shard.slots.home is not HOST
        return _Rehearsal(self, self._recipe, self._shard.index) if is_on_gpu else None

    def __reload__(self, state: dict[str, Any]) -> None:
        """The old state is freed first, and the new one takes over its arenas."""
        index, former = self._shard.index, (self._shard.weights, self._shard.slots)
        del self._shard
        gc.collect()
        self._shard = ModelShard(self._recipe, index, former)
        self.load_state_dict(state)

    def __load_warnings__(self) -> list[str]:
        found = [difference for each in self._shard.scheduled for difference in each.differences]
        is_told = found and self._recipe.settings is None and self._shard.index == 0
        return [settings.warning(self._recipe.name, found)] if is_told else []


class _Rehearsal(TorchModel):
    """A model on the CPU, on which a restore is tried before the one on a GPU is given up."""

    def __init__(self, real: TorchModel, recipe: Recipe, index: int) -> None:
        super().__init__(recipe._replace(device=torch.device("cpu")), index)
        self._real = real

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._state = state

    def __perform__(self) -> TorchModel:
        del self._shard
        self._real.__reload__(self._state)
        return self._real


def _backed_up(_: str, value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def merge_weights(shards: list[dict[str, Any]]) -> dict[str, Any]:
    for shard in shards[1:]:
        shards[0].update({key: value for key, value in shard.items() if value is not ELSEWHERE})
    return shards[0]


def _require_finite(model: str, squares: Mapping[str, float]) -> None:
    for name, square in squares.items():
        if not math.isfinite(square):
            raise FloatingPointError(
                f"the gradient of {name!r} in {model!r} is not finite, so the step was not "
                'applied. To pass over such steps, host the model with `nonfinite="skip"`.'
            )
