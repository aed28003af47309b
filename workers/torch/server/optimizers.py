"""One of a model's optimizers, with its scheduler and the settings that both were built with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from workers.torch import recipes
from workers.torch.recipes import Recipe
from workers.torch.server import settings
from workers.torch.server.settings import Difference
from workers.torch.snapshots import is_data
from workers.torch.tensors import moved


class ScheduledOptimizer:
    def __init__(self, recipe: Recipe, index: int, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
        self._is_stock = is_torchs and "step" not in vars(optimizer)
        self._unscheduled = [settings.of_group(each) for each in optimizer.param_groups]
        self.scheduler: LRScheduler | None = recipes.build_scheduler(recipe, index, optimizer)
        # After a load that has kept the checkpoint's settings, these are that one's too.
        self._settings = settings.collect(self._unscheduled, self.scheduler)
        self._scheduler_steps: int | None = 0  # It is None once a step has taken a metric.
        self._follows_script = recipe.settings == "script"
        self.differences: list[Difference] = []  # What the last load has found.

    @property
    def is_stock(self) -> bool:
        """If so, a step runs none of the user's code, and writes only to trained parameters."""
        return self._is_stock and not recipes.step_hooks(self.optimizer)

    def step_scheduler(self, *metrics: Any) -> None:
        if self.scheduler is not None:
            self.scheduler.step(*metrics)
            count = self._scheduler_steps
            self._scheduler_steps = None if metrics or count is None else count + 1

    @contextmanager
    def following_rates(self) -> Iterator[None]:
        """A rate that is set meanwhile scales the rest of the schedule, which would undo it."""
        before = [settings.of_group(each) for each in self.optimizer.param_groups]
        try:
            yield
        finally:
            if self.scheduler is not None:
                for index, (old, new) in enumerate(
                    zip(before, self.optimizer.param_groups, strict=True)
                ):
                    settings.scale_schedule(self.scheduler, index, old, new)

    def state(self) -> dict[str, Any]:
        state = {"optimizer": self.optimizer.state_dict()}
        if self.scheduler is not None:
            state["scheduler"] = self.scheduler.state_dict()
        return state | {
            "optimizer_attributes": _own_attributes(self.optimizer),
            "settings": self._settings,
            "scheduler_steps": self._scheduler_steps,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Only one that has just been built is loaded."""
        saved = state.get("settings") or self._settings_of_old(state)
        self.differences = settings.differences(saved, self._settings)
        taken = self.differences if self._follows_script else []
        if not self._follows_script:
            self._settings = saved | settings.of_functions(self._settings)
        self._scheduler_steps = steps = state["scheduler_steps"]
        is_replayed = steps is not None and any(each.affects_rates for each in taken)
        if is_replayed:
            self._replay(steps)
        fresh = [dict(each) for each in self.optimizer.param_groups]
        _load_optimizer(self.optimizer, state["optimizer"])
        vars(self.optimizer).update(state.get("optimizer_attributes", ()))
        if self.scheduler is not None and not is_replayed:
            self.scheduler.load_state_dict(state["scheduler"])
        for each in taken:
            self._take(each, fresh, is_replayed)
        if is_replayed:
            for group, new, built in zip(
                self.optimizer.param_groups, fresh, self._unscheduled, strict=True
            ):
                scheduled = dict(settings.of_group(new).items() - built.items())
                group.update({key: new[key] for key in ("lr", *scheduled)})

    def _settings_of_old(self, state: Mapping[str, Any]) -> settings.Settings:
        """Formats 1 and 2 do not say how their run was built, but its rates and lengths show."""
        found, pairs = (
            dict(self._settings),
            zip(self.optimizer.param_groups, state["optimizer"]["param_groups"], strict=False),
        )
        for at, (ours, theirs) in enumerate(pairs):
            key = "initial_lr" if "initial_lr" in ours else "lr"
            if ours.get(key) and key in theirs and theirs[key] != ours[key]:
                found[at, "lr"] *= float(theirs[key] / ours[key])
        for key in ("T_max", "T_0", "total_steps", "total_iters", "step_size"):
            if key in state.get("scheduler", ()):
                found[settings.SCHEDULER, key] = state["scheduler"][key]
        return found

    def _replay(self, steps: int) -> None:
        """Most schedulers work each rate out from the last, so only this gives the new schedule."""
        if self.scheduler is not None:
            vars(self.optimizer)["_opt_called"] = True  # Or it warns of the order of the calls.
            for _ in range(steps):
                self.scheduler.step()

    def _take(self, difference: Difference, fresh: list[dict[str, Any]], is_replayed: bool) -> None:
        (owner, key), saved, built = difference
        if isinstance(owner, int):
            group = self.optimizer.param_groups[owner]
            # A schedule that has followed metrics keeps the cuts that it has made.
            keeps_cuts = key == "lr" and saved and not is_replayed
            group[key] = group[key] * built / saved if keeps_cuts else fresh[owner][key]
        elif owner == settings.SCHEDULER and not is_replayed and hasattr(self.scheduler, key):
            setattr(self.scheduler, key, [*built] if isinstance(built, tuple) else built)


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """PyTorch casts each parameter's state to that one's dtype, so it is put back as it was."""
    optimizer.load_state_dict(dict(saved))
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    for index, parameter in enumerate(parameters):
        loaded, moments = optimizer.state.get(parameter), saved.get("state", {}).get(index)
        if isinstance(loaded, dict) and isinstance(moments, dict):
            loaded.update(
                (key, _beside(loaded[key], value, parameter))
                for key, value in moments.items()
                if key in loaded and not isinstance(value, int | float)
            )


def _beside(loaded: Any, saved: Any, parameter: torch.Tensor) -> Any:
    """The saved value, on the device that PyTorch has chosen for it."""
    if getattr(loaded, "dtype", None) == getattr(saved, "dtype", ...):
        return loaded
    return saved if parameter.is_cpu else moved(saved, getattr(loaded, "device", parameter.device))


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What an optimizer of the user's keeps beside its `state`, such as a count of steps."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("defaults", "state", "param_groups")
        and not name.startswith(("_optimizer_", "_zero_grad_", "_opt_called"))
        and is_data(value)
    }
