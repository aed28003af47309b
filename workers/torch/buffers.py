"""What a block did to a module's buffers, and doing the same to the server's.

Other blocks may have changed the server's buffers since this one read them. BatchNorm's rule for
that is known, and its statistics come out as if the batches had passed through one module in the
order of their arrival. Adding up differences would not do: with enough workers, a variance turns
negative. For any other buffer the user can give a rule. Without one the later change wins, with a
warning.

A layer's extra state, from `get_extra_state`, counts as one more buffer.
"""

import copy
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from workers.torch.tensors import Bundle, are_equal, copy_all, is_like
from workers.wire.serialization.payloads import dumps

Rule = Literal["add", "last"]

_EXTRA = "_extra_state"
_COUNT = "num_batches_tracked"
_AVERAGES = ("running_mean", "running_var")


class BufferPlace(NamedTuple):
    """Where a buffer is kept. The tensor there may be replaced, and may be None."""

    layer: nn.Module
    key: str

    def get(self) -> Any:
        layer, key = self
        return layer.get_extra_state() if key == _EXTRA else layer._buffers[key]  # noqa: SLF001

    def set(self, value: Any, device: torch.device) -> None:
        if self.key == _EXTRA:
            self.layer.set_extra_state(copy.deepcopy(value))
        elif is_like(buffer := self.get(), value) and not buffer.requires_grad:
            buffer.copy_(value)  # It is written in place, as it may be tied.
        else:
            setattr(self.layer, self.key, None if value is None else value.to(device, copy=True))


class Changes(NamedTuple):
    """The keys are the buffers' names."""

    steps: int  # How many steps had been applied to the weights that the block read.
    after: dict[str, Any]
    before: dict[str, Any]  # Only of those whose rule needs it.
    momenta: dict[str, float | None]  # Of BatchNorm layers, by the prefix of their buffers' names.


class ModuleBuffers:
    """Knows the places of one module's persistent buffers, on a worker or on the server."""

    def __init__(self, module: nn.Module, rules: Mapping[str, Rule]) -> None:
        self.places = _places(module)
        self._rules: dict[str, Rule] = {}
        for pattern, rule in rules.items():
            if not (names := [name for name in self.places if fnmatchcase(name, pattern)]):
                raise ValueError(
                    f"`buffers` names {pattern!r}, but the module's persistent buffers are "
                    f"{[*self.places][:20]}"
                )
            self._rules = dict.fromkeys(names, rule) | self._rules
        self._norms = {
            name.removesuffix(_COUNT): place.layer
            for name, place in self.places.items()
            if place.key == _COUNT
            and all(hasattr(place.layer, each) for each in ("momentum", *_AVERAGES))
        }
        self._pickled: dict[str, bytes] = {}  # Each extra state as it was loaded.
        self._changed_at: dict[str, int] = {}  # The step that has last changed each one.

    def values(self) -> dict[str, Any]:
        return {name: place.get() for name, place in self.places.items()}

    def forms(self) -> dict[str, tuple[list[int], torch.dtype] | None]:
        """Each tensor's shape and dtype."""
        values = {name: place.get() for name, place in self.places.items() if place.key != _EXTRA}
        return {
            name: None if each is None else ([*each.shape], each.dtype)
            for name, each in values.items()
        }

    def load(self, values: Mapping[str, Any], device: torch.device) -> bool:
        """Returns whether it could all be done in place."""
        now = {name: self.places[name].get() for name in values if self.places[name].key != _EXTRA}
        alike = {
            at: it for at, it in now.items() if is_like(it, values[at]) and not it.requires_grad
        }
        copy_all([*alike.values()], [values[name] for name in alike])
        for name in (
            others := [it for it in values if it not in alike and now.get(it, 0) is not values[it]]
        ):
            self.places[name].set(values[name], device)
        return not others

    def on_host(self) -> dict[str, Any]:
        values = self.values()
        is_there = all(each.is_cpu for each in values.values() if isinstance(each, Tensor))
        return values if is_there else Bundle(values).to("cpu")

    # On a worker

    def note_loaded(self) -> None:
        self._pickled = {at: dumps(it.get()) for at, it in self.places.items() if it.key == _EXTRA}

    def changes(self, loaded: Mapping[str, Any], steps: int) -> Changes:
        now, names, momenta = self.on_host(), set[str](), dict[str, Any]()
        for prefix, layer in self._norms.items():
            if self._differs(name := prefix + _COUNT, now[name], loaded[name]):
                momenta[prefix] = layer.momentum
                names.update(prefix + key for key in (_COUNT, *_AVERAGES))
        after = {
            at: it for at, it in now.items() if at in names or self._differs(at, it, loaded[at])
        }
        before = {at: loaded[at] for at in after if at in names or self._rules.get(at) == "add"}
        return Changes(steps, Bundle(after), Bundle(before), momenta)

    def _differs(self, name: str, value: Any, loaded: Any) -> bool:
        if name in self._pickled:
            return dumps(value) != self._pickled[name]
        return value is not loaded and (
            value is None or loaded is None or not are_equal(value, loaded)
        )

    # On the server

    def apply(self, all_changes: list[Changes], step: int, device: torch.device) -> list[str]:
        """Returns the names of the buffers in which one block's change has overwritten another's.

        The work is done in the host's memory, where reading a count costs no transfer.
        """
        if not any(each.after for each in all_changes):
            return []
        now: ChainMap[str, Any] = ChainMap({}, self.on_host())
        overwritten = []
        for changes in all_changes:
            merged = _add_batches(now, changes)
            for name, value in changes.after.items():
                rule = self._rules.get(name)
                if name in merged:
                    now[name] = merged[name]
                    continue
                if rule == "add" and not are_equal(now[name], changes.before[name]):
                    value = now[name] + (value - changes.before[name])
                if rule is None and self._changed_at.get(name, -1) > changes.steps:
                    overwritten.append(name)
                now[name], self._changed_at[name] = value, step
        self.load(now.maps[0] if device.type == "cpu" else Bundle(now.maps[0]).to(device), device)
        return overwritten


def has_extra_state(layer: nn.Module) -> bool:
    return type(layer).get_extra_state is not nn.Module.get_extra_state


def _places(module: nn.Module) -> dict[str, BufferPlace]:
    places, seen = {}, set()
    for path, layer in module.named_modules():
        prefix = f"{path}." if path else ""
        for key, buffer in layer._buffers.items():  # noqa: SLF001
            is_tied = buffer is not None and id(buffer) in seen
            if not (is_tied or key in layer._non_persistent_buffers_set):  # noqa: SLF001
                places[prefix + key] = BufferPlace(layer, key)
                seen.add(id(buffer))
        if has_extra_state(layer) and not isinstance(layer, torch.jit.ScriptModule):
            places[prefix + _EXTRA] = BufferPlace(layer, _EXTRA)
    return places


def _add_batches(now: Mapping[str, Any], changes: Changes) -> dict[str, Tensor]:
    """The statistics of the BatchNorm layers that the block has run, with its batches added.

    Layers that have seen the same batches are worked on as one, so most models need a few calls.
    """
    before, after, merged = changes.before, changes.after, dict[str, Tensor]()
    groups: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for prefix, momentum in changes.momenta.items():
        then, count, end = (int(each[prefix + _COUNT]) for each in (before, now, after))
        merged |= {prefix + key: after[prefix + key] for key in (_COUNT, *_AVERAGES)}
        if (
            count != then and end >= then
        ):  # Or else no block came between, or this one has reset it.
            groups[then, count, end - then, momentum, now[prefix + _AVERAGES[0]].dtype].append(
                prefix
            )
    for (then, count, added, momentum, dtype), prefixes in groups.items():
        for key in _AVERAGES:
            names = [prefix + key for prefix in prefixes]
            old, new, current = (
                torch.cat([each[name] for name in names]).double() for each in (before, after, now)
            )
            if momentum is None:  # This is a plain mean over all batches.
                mean = (count * current + (then + added) * new - then * old) / (count + added)
            else:
                mean = new + (1 - momentum) ** added * (current - old)
            # Only rounding can take a variance below zero here.
            mean = (mean.clamp(min=0) if key == "running_var" else mean).to(dtype)
            merged |= zip(names, mean.split([len(now[name]) for name in names]), strict=True)
        total = now[prefixes[0] + _COUNT] + added
        merged |= {prefix + _COUNT: total for prefix in prefixes}
    return merged
