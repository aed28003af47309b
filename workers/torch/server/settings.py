"""The settings that a script builds an optimizer and its scheduler with, such as a rate.

A checkpoint holds them as they were built, beside what they have become. So a resumed run can tell
a script that has been edited from a schedule that has moved on.
"""

import inspect
import numbers
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

# A setting's owner is one of these two, or else the index of a parameter group.
SCHEDULER, FUNCTION = "scheduler", "function"
Settings = dict[tuple[int | str, str], Any]

_OTHER = object()
# A scheduler takes these from the optimizer's rates, or they are no settings at all.
_DERIVED = "base_lrs", "last_epoch", "verbose"


class Difference(NamedTuple):
    name: tuple[int | str, str]
    saved: Any
    built: Any

    @property
    def affects_rates(self) -> bool:
        return self.name[1] == "lr" or not isinstance(self.name[0], int)

    def __str__(self) -> str:
        owner, key = self.name
        whose = f"the schedule's {key}" if isinstance(owner, str) else f"{key} of group {owner}"
        return f"{whose} is {self.built!r} in the script and was {self.saved!r}"


def of_group(group: Mapping[str, Any]) -> dict[str, Any]:
    return _plain_items({key: group[key] for key in group if key not in ("params", "param_names")})


def collect(groups: list[dict[str, Any]], scheduler: object) -> Settings:
    found: Settings = {(at, key): group[key] for at, group in enumerate(groups) for key in group}
    for prefix, each in _schedulers(scheduler) if scheduler is not None else ():
        own = {key: value for key, value in vars(each).items() if key not in _DERIVED}
        for key, value in _plain_items(own).items():
            if not key.startswith("_") or key == "_milestones":
                found[SCHEDULER, prefix + key] = value
        for function in own.get("lr_lambdas", ()):
            for key, value in _plain_items(_inputs(function)).items():
                found.setdefault((FUNCTION, prefix + key), value)
    return found


def of_functions(settings: Settings) -> Settings:
    """These are the script's whatever is asked for, since a checkpoint holds no code."""
    return {name: value for name, value in settings.items() if name[0] == FUNCTION}


def differences(saved: Settings, built: Settings) -> list[Difference]:
    both = (Difference(name, saved[name], built[name]) for name in built if name in saved)
    return [each for each in both if each.saved != each.built]


def warning(model: str, found: list[Difference]) -> str:
    listed = "; ".join(map(str, found[:8])) + f"; and {len(found) - 8} more" * (len(found) > 8)
    has_code = any(each.name[0] == FUNCTION for each in found)
    but = ", apart from those in the schedule's function" * has_code
    return (
        f"{model!r} has other settings than its checkpoint's run was built with: {listed}. The "
        f"checkpoint's settings are kept{but}. To take the script's, host the model with "
        '`settings="script"`.'
    )


def scale_schedule(
    scheduler: object, index: int, old: dict[str, Any], group: dict[str, Any]
) -> None:
    """Have the schedule of one group go on from the rate that it has now been given."""
    new = of_group(group)
    if old.get("lr") == new.get("lr") or "initial_lr" not in old:
        return
    # A rate of 0, as at the start of a warm-up, cannot be scaled. The new one is then the peak.
    peak = old["lr"] or old.get("max_lr", old["initial_lr"])
    for key in ("initial_lr", "max_lr", "min_lr"):
        if key in old and old[key] == new.get(key):
            group[key] = group[key] * new["lr"] / peak if peak else new["lr"]
    for _, each in _schedulers(scheduler):
        if hasattr(each, "base_lrs"):
            each.base_lrs[index] = group.get("initial_lr", new["lr"])
        if hasattr(each, "max_lrs"):
            each.max_lrs[index] = each.max_lrs[index] * new["lr"] / peak if peak else new["lr"]


def _schedulers(scheduler: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, scheduler
    for at, each in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from _schedulers(each, f"{prefix}part {at}'s ")


def _inputs(function: Any) -> dict[str, Any]:
    """What a schedule's function has been given, has captured, or has written in it."""
    if isinstance(function, partial):
        return _inputs(function.func) | function.keywords | {"arguments": function.args}
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    names = inspect.getclosurevars(function)
    written = [each for each in function.__code__.co_consts if isinstance(each, int | float)]
    return {
        **names.globals,
        **names.nonlocals,
        "constants": written,
        "defaults": function.__defaults__,
    }


def _plain_items(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain for key, each in values.items() if (plain := _plain(each)) is not _OTHER}


def _plain(value: Any) -> Any:
    """The value as something that can be compared, hashed and saved, or else `_OTHER`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, numbers.Real):
        return float(value) if value == value else _OTHER
    if isinstance(value, list | tuple | Mapping):
        items = tuple(map(_plain, value.items() if isinstance(value, Mapping) else value))
        return _OTHER if _OTHER in items else items
    return _OTHER
