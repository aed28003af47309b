"""A step's whole gradient on one shard: measuring it, and then making the optimizer's `.grad`s."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from workers.arenas.flats import Flat, regions
from workers.arenas.slots import Slots
from workers.torch.layout import ModuleLayout
from workers.torch.norms import squared_norms
from workers.torch.tensors import widened


class Gradient:
    """Most of it is in one flat, which `take` divides in place. `others` are means already."""

    def __init__(
        self,
        layout: ModuleLayout,
        others: Mapping[str, Tensor | None],
        flats: list[Flat],
        divisor: float,
    ) -> None:
        self._parameters, self._divisor = layout.parameters, divisor
        self._others = {name: each for name, each in others.items() if each is not None}
        self._sums: dict[str, Tensor] = {}
        self._regions = [flat[each] for flat in flats[-1:] for each in regions(flat.form)]
        # There are several flats only if the trained parameters have changed within the step.
        for flat in flats:
            places = layout.gradients(flat.form.key)
            for at, (name, view) in enumerate(zip(places.names, places.views(flat), strict=True)):
                if not flat.present >> at & 1:
                    continue
                if flat is flats[-1] and name not in self._others:
                    self._sums[name] = view
                else:
                    mean, other = widened(view) / divisor, self._others.get(name)
                    self._others[name] = mean if other is None else mean + other.to(mean.device)

    def squares(self) -> dict[str, float]:
        found = {at: it / self._divisor**2 for at, it in squared_norms(self._sums).items()}
        for name, square in found.items():  # A sum that is finite may not fit in float16.
            if square > 65504**2 and self._parameters[name].dtype == torch.float16:
                is_finite = (widened(self._sums[name]) / self._divisor).half().isfinite().all()
                found[name] = square if is_finite else math.inf
        return found | squared_norms(self._others)

    def take(self, scale: float) -> None:
        """A parameter without a gradient is skipped by the optimizer, weight decay and all."""
        gradients, divided = self._sums, self._regions
        if any(each.itemsize < 4 for each in divided):
            gradients = {name: widened(each) for name, each in gradients.items()}
            divided = [*gradients.values()]
        for each in divided if (scale, self._divisor) != (1, 1) else ():
            each.div_(self._divisor) if scale == 1 else each.mul_(scale / self._divisor)
        gradients |= {at: it if scale == 1 else it * scale for at, it in self._others.items()}
        self._sums, self._others, self._regions = {}, {}, []
        for name, gradient in gradients.items():
            if (parameter := self._parameters[name]).requires_grad:
                parameter.grad = _like(parameter, gradient)


def bring_home(flat: Flat, slots: Slots) -> Flat:
    """A total that has come as data, or was added up on another GPU, needs a slot."""
    if flat.device is not slots.home or flat.memory.storage_offset():
        flat.move_to(slots.take(flat.form, slots.home))
    return flat


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers take it for granted that the two lie alike in memory."""
    if gradient.dtype != parameter.dtype or gradient.device != parameter.device:
        gradient = gradient.to(parameter.device, parameter.dtype)
    if gradient.layout != torch.strided or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter, requires_grad=False).copy_(gradient)
