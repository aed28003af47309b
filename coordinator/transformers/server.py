"""The hosted module, which only holds tensors, and what runs beside it in `model.call`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coordinator.transformers import pickling
from coordinator.transformers.pickling import Packed

_CLIP = -1  # No hook of the user's has this id.


class Blank(NamedTuple):
    """A parameter without its elements. Those come later, so that nobody keeps a pickle of them."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    attributes: dict[str, Any]

    def made(self) -> nn.Parameter:
        # NumPy's zeros take no memory until they are written.
        zeros = numpy.zeros(max(self.shape.numel(), 1) * self.dtype.itemsize, numpy.uint8)
        elements = torch.from_numpy(zeros).view(self.dtype).as_strided(self.shape, self.strides)
        vars(parameter := nn.Parameter(elements, requires_grad=False)).update(self.attributes)
        return parameter


class Place(NamedTuple):
    """Where the hosted module has a tensor. The names are the model's own, for the errors' sake."""

    layer: str
    key: str
    value: Tensor | Blank
    is_trained: bool


class Tensors(nn.Module):
    """Holds the parameters, and BatchNorm's statistics with the momenta that merge them.

    The layers that use these are not here. Each worker has its own, from the script.
    """

    def __init__(self, places: Sequence[Place], momenta: Mapping[str, float | None]) -> None:
        super().__init__()
        names = []
        for layer, key, value, is_trained in places:
            if layer not in self._modules:
                self._modules[layer] = nn.Module()
            tensor = value.made() if isinstance(value, Blank) else value
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad = is_trained
                self.get_submodule(layer).register_parameter(key, tensor)
                names.append((layer, "_parameters", key))
            else:
                self.get_submodule(layer).register_buffer(key, tensor)
                names.append((layer, "_buffers", key))
        self.names = tuple(names)
        for layer, momentum in momenta.items():
            vars(self.get_submodule(layer))["momentum"] = momentum


def tensors_of(net: Any) -> list[Tensor]:
    """This goes straight to each layer's tables, since it runs for every batch."""
    layers = net._modules  # noqa: SLF001
    return [vars(layers[layer])[table][key] for layer, table, key in net.names]


def device_of(net: nn.Module) -> torch.device:
    return next(net.parameters()).device


def build_optimizer(
    kind: type[Optimizer], packed: Packed, clip: "PartialClip | None", net: nn.Module
) -> Optimizer:
    """An optimizer's own pickle would lose its hooks and a subclass's attributes."""
    optimizer: Optimizer = object.__new__(kind)
    attributes, _ = pickling.loads(packed, [optimizer], device_of(net), tensors_of(net))
    Optimizer.__init__(optimizer, [torch.empty(0)], {})
    vars(optimizer).update(attributes)
    if clip is not None:
        hooks = vars(optimizer)["_optimizer_step_pre_hooks"]
        hooks[_CLIP] = partial(clip.apply, tensors_of(net)[: clip.parameters])
        hooks.move_to_end(_CLIP, last=False)
    return optimizer


class PartialClip(NamedTuple):
    """A step hook that clips the model's own gradients. Trainer leaves those of a loss alone."""

    parameters: int
    norm: float

    def apply(self, parameters: list[Tensor], optimizer: Optimizer, *_: object) -> None:
        vars(optimizer)["_gradient_norm"] = nn.utils.clip_grad_norm_(parameters, self.norm).item()


def read_norm(_: object, optimizer: Optimizer) -> float:
    return float(vars(optimizer)["_gradient_norm"])


def read(places: list[int], net: nn.Module, _: object) -> list[Tensor]:
    tensors = tensors_of(net)
    return [tensors[at].detach().cpu() for at in places]


def write(values: dict[int, Tensor], net: nn.Module, _: object) -> None:
    tensors = tensors_of(net)
    with torch.no_grad():
        for at, value in values.items():
            tensors[at].copy_(value)


def set_trained(flags: dict[int, bool], net: nn.Module, _: object) -> None:
    tensors = tensors_of(net)
    for at, is_trained in flags.items():
        tensors[at].requires_grad_(is_trained)


def read_settings(_: object, optimizer: Optimizer) -> Packed:
    """What an optimizer may note outside its `state`, such as a rate that it has estimated."""
    groups = [
        {key: each[key] for key in each if key != "params"} for each in optimizer.param_groups
    ]
    own = {key: each for key, each in vars(optimizer).items() if type(each) in (bool, int, float)}
    return pickling.detached(pickling.dumps((groups, own))[0])


def write_settings(changed: list[dict[str, Any]], net: nn.Module, optimizer: Optimizer) -> None:
    for group, settings in zip(optimizer.param_groups, changed, strict=True):
        group.update(settings)


def read_state(places: list[int], net: nn.Module, optimizer: Optimizer) -> Packed:
    """The state of those parameters. The place -1 stands for whatever else `state` holds."""
    known = {id(each): at for at, each in enumerate(tensors_of(net))}
    wanted = set(places)
    state = {key: each for key, each in optimizer.state.items() if known.get(id(key), -1) in wanted}
    packed, _ = pickling.dumps(state, known)
    return packed._replace(tensors=[each.detach().cpu() for each in packed.tensors])


def write_state(packed: Packed, is_first: bool, net: nn.Module, optimizer: Optimizer) -> None:
    """PyTorch's own `load_state_dict` would round each moment to its parameter's dtype."""
    if is_first:
        optimizer.state.clear()
    state, _ = pickling.loads(packed, tensors_of(net), device_of(net))
    for group in optimizer.param_groups:
        for parameter in () if group.get("fused") or group.get("capturable") else group["params"]:
            if isinstance(step := state.get(parameter, {}).get("step"), Tensor):
                state[parameter]["step"] = step.cpu()
    optimizer.state.update(state)
