"""Building a module without drawing its initial weights, which the server's replace anyway.

The builder runs as it is, so its hooks, and whatever it registers elsewhere, are all there. Only
its random fills are skipped, which leaves those tensors *hollow*. If anything but a parameter or
a saved buffer could turn out differently for that, the module is built again in full.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workers.torch.layout import arena_parameters
from workers.torch.tensors import is_plain

_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "trunc_normal_"}
# These do not look at a tensor's values, or only pass them on to their result.
_BLIND = {"__get__", "__set__", "__getitem__", "__setitem__", "__len__", "__hash__", "__deepcopy__"}
_BLIND |= {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex"}
_BLIND |= {"detach", "clone", "contiguous", "view", "t", "transpose", "register_hook"}
_BLIND |= {"to", "cpu", "cuda", "half", "bfloat16", "float", "double", "data_ptr"}
_BLIND |= {"_has_compatible_shallow_copy_type"}


class _ValuesNeeded(BaseException):
    """It passes through a builder's own `except Exception`."""


def build_hollow(build: Callable[[], Any]) -> Any:
    """None if the module has to be built in full. The generators are then in any state."""
    try:
        with _Skipping() as skipping:
            module = build()
    except (Exception, _ValuesNeeded):
        return None
    if skipping.state is None:
        return module
    if not (isinstance(module, nn.Module) and torch.equal(skipping.state, torch.get_rng_state())):
        return None  # Some numbers were drawn after all, and are others than the server's.
    saved = module.state_dict(keep_vars=True).values()
    buffers = [it for it in module.buffers() if is_plain(it) and any(it is each for each in saved)]
    replaced = {each.untyped_storage() for each in (*arena_parameters(module), *buffers)}
    return module if replaced.issuperset(skipping.hollow) else None


class _Skipping(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.hollow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.state: Tensor | None = None  # The generator's, at the first fill that was skipped.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        inputs = _tensors_in((*args, *kwargs.values()))
        if name in _FILLS and inputs and inputs[0].is_cpu and kwargs.get("generator") is None:
            self.state = torch.get_rng_state() if self.state is None else self.state
            self.hollow.add(inputs[0].untyped_storage())
            return inputs[0]
        if not any(each.untyped_storage() in self.hollow for each in inputs):
            return func(*args, **kwargs)
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        is_indexed_by_it = name == "__getitem__" and inputs[0].untyped_storage() not in self.hollow
        if not (is_write or name in _BLIND) or is_indexed_by_it:
            raise _ValuesNeeded
        outputs = _tensors_in([result := func(*args, **kwargs)]) + inputs[:is_write]
        self.hollow.update(each.untyped_storage() for each in outputs)
        return result


def _tensors_in(values: Any) -> list[Tensor]:
    flat = (it for each in values for it in (each if isinstance(each, list | tuple) else [each]))
    return [
        each
        for each in flat
        if isinstance(each, Tensor) and not nn.parameter.is_lazy(each) and is_plain(each)
    ]
