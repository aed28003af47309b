"""What a step did to a module's buffers, and doing the same to the server's.

Other steps may have changed the server's buffers since this one read them. In general nothing
says how two such changes combine, so the later one wins. BatchNorm's rule is known, and its
statistics come out as if the batches had passed through one module in the order of their
arrival. Adding up differences would not do: with enough workers, a variance turns negative.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_COUNT = "num_batches_tracked"
_AVERAGES = ("running_mean", "running_var")


class Batches(NamedTuple):
    """A BatchNorm layer's buffers on either side of a step."""

    before: dict[str, Tensor]
    after: dict[str, Tensor]
    momentum: float | None


class Changes(NamedTuple):
    batches: dict[str, Batches]  # The keys are the layers' names.
    others: dict[str, Tensor]  # The keys are the buffers' names.


def changes(module: nn.Module, loaded: Mapping[str, Any]) -> Changes:
    """How the buffers differ from the `state_dict` that the module loaded."""
    changed = {
        name: buffer
        for name, on_device in module.named_buffers()
        if name in loaded and not _same(buffer := on_device.detach().cpu(), loaded[name])
    }
    batches = {}
    for name, layer in module.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(layer, _BatchNorm) and prefix + _COUNT in changed:
            before = {key: loaded[prefix + key] for key in (_COUNT, *_AVERAGES)}
            after = {key: changed.pop(prefix + key, old) for key, old in before.items()}
            batches[name] = Batches(before, after, layer.momentum)
    return Changes(batches, changed)


def apply(module: nn.Module, changes: Changes) -> None:
    for name, batches in changes.batches.items():
        _add_batches(module.get_submodule(name), batches)
    for name, value in changes.others.items():
        owner, _, attribute = name.rpartition(".")
        if (buffer := module.get_buffer(name)).shape == value.shape:
            buffer.copy_(value)  # It is written in place, as it may be tied.
        else:
            setattr(module.get_submodule(owner), attribute, value.clone())


def _add_batches(layer: nn.Module, batches: Batches) -> None:
    before, after, momentum = batches
    count = layer.get_buffer(_COUNT)
    then, now = int(before[_COUNT]), int(count)
    added = int(after[_COUNT]) - then
    if now == then or added < 0:  # No step came between, or this one has reset the layer.
        for key, value in after.items():
            layer.get_buffer(key).copy_(value)
        return
    for key in _AVERAGES:
        average = layer.get_buffer(key)
        old, new, current = before[key].double(), after[key].double(), average.double()
        if momentum is None:  # This is a plain mean over all batches.
            merged = (now * current + (then + added) * new - then * old) / (now + added)
        else:
            merged = new + (1 - momentum) ** added * (current - old)
        # Only rounding can take a variance below zero here.
        average.copy_(merged.clamp(min=0) if key == "running_var" else merged)
    count += added


def _same(buffer: Tensor, loaded: Tensor) -> bool:
    if buffer.layout != torch.strided:
        return torch.equal(buffer.to_dense(), loaded.to_dense())
    return torch.equal(buffer, loaded)
