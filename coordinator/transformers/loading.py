"""Getting back from a checkpoint what Trainer's own loading loses, or what it never saves."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from coordinator.transformers.optimizers import parameters_of, unwrapped


@contextmanager
def weights_exactly(model: Any, folder: str) -> Iterator[None]:
    """Put this around Trainer's own loading of the model's weights."""
    dtypes = {name: each.dtype for name, each in model.named_parameters()}
    yield
    for name, parameter in model.named_parameters():
        if parameter.dtype != dtypes.get(name, parameter.dtype):  # PEFT widens an adapter.
            parameter.data = parameter.data.to(dtypes[name])
    if isinstance(model, transformers.PreTrainedModel) and _is_renamed(model, Path(folder)):
        # Only `from_pretrained` takes back the names that `save_pretrained` has changed.
        floats = (each for each in dtypes.values() if each.is_floating_point)
        widest = max(floats, key=lambda each: each.itemsize)
        with torch.random.fork_rng(devices=[]):
            saved = type(model).from_pretrained(folder, config=deepcopy(model.config), dtype=widest)
        model.load_state_dict(saved.state_dict())


def mend_moments(optimizer: Any, file: Path) -> None:
    """PyTorch rounds each moment to its parameter's dtype, though it may have been kept wider."""
    parameters = parameters_of(optimizer := unwrapped(optimizer))
    if file.exists() and any(each.dtype != torch.float32 for each in parameters):
        for at, moments in torch.load(file, "cpu", weights_only=True)["state"].items():
            loaded = optimizer.state[parameters[at]] if isinstance(at, int) else {}
            loaded.update({key: moments[key] for key in loaded if type(moments.get(key)) is Tensor})


def unsaved_tensors(trainer: Any) -> dict[str, Tensor]:
    """Those that Trainer's files lack: a teacher's, and under PEFT all but the adapters'."""
    model, found = trainer.model, {}
    if adapters := set(getattr(model, "peft_config", ())):
        own = _named(model, "model").items()
        found = {name: each for name, each in own if adapters.isdisjoint(name.split("."))}
    of_model = {*map(id, _named(model, "model").values())}
    for attribute, value in vars(trainer).items():
        # sentence-transformers may have a loss for each dataset.
        for key, held in value.items() if type(value) is dict else [("", value)]:
            path = f"{attribute}.{key}".rstrip(".")
            if isinstance(held, nn.Module | nn.Parameter):
                own = (_named(held, path) if isinstance(held, nn.Module) else {path: held}).items()
                found |= {name: each for name, each in own if id(each) not in of_model}
    return found


def _named(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = dict(module.named_parameters(prefix))
    for path, layer in module.named_modules(prefix=prefix):
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:  # noqa: SLF001
                tensors[f"{path}.{name}"] = buffer
    return tensors


def _is_renamed(model: Any, folder: Path) -> bool:
    own = model.state_dict().keys()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as saved:
            if saved.keys() - own:
                return True
    return False
