"""Choosing a server's device for a model, and explaining when the model does not fit there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from workers.arenas import devices
from workers.common.errors import MissingDevice
from workers.torch.recipes import Recipe


def choose(recipe: Recipe) -> tuple[torch.device, list[str]]:
    """Returns the device, and a warning if that is not the one which the recipe prefers."""
    wanted, cpu = recipe.device, torch.device("cpu")
    slower = f"so the optimizer of {recipe.name!r} runs on its CPU, and steps are slower"
    if not devices.is_missing(wanted):
        if recipe.insists or devices.at(wanted) is not None:
            return wanted, []
        remedy = "On NVIDIA's GPUs, install `cuda-bindings`."
        return cpu, [f"a server cannot share its GPU's memory with workers, {slower}. {remedy}"]
    if recipe.insists or recipe.is_replicated:  # Another kind of device would give other bits.
        raise MissingDevice(
            f"the optimizer of {recipe.name!r} is to run on {str(wanted)!r}, but this server sees "
            'no such GPU. Use hosts that have one, or host the model with `optimizer_device="cpu"`.'
        )
    return cpu, [f"a server sees no GPU, {slower}. Host the model with `replicated=True`."]


@contextmanager
def explaining_sizes(recipe: Recipe, module: nn.Module) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        weights = sum(each.nbytes for each in module.parameters()) / 2**30
        trained = sum(each.nbytes for each in module.parameters() if each.requires_grad) / 2**30
        error.add_note(
            f"The state of {recipe.name!r} does not fit on {str(recipe.device)!r} beside a worker. "
            f"Its weights take {weights:.2f} GiB and a gradient {trained:.2f} GiB, and Adam's "
            f"moments would take {2 * trained:.2f} GiB. Use smaller micro-batches, an optimizer "
            'with `fused=True` or fewer trained parameters, or pass `optimizer_device="cpu"`.'
        )
        raise
