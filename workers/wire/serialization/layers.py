"""Pickling PyTorch's layers and parameters where their own pickles refuse, or lose something."""

import sys
from importlib import import_module
from typing import Any

_PARAMETRIZE = "torch.nn.utils.parametrize"
_RECORDED = "transformers.utils.output_capturing"


def reduce_layer(value: Any) -> tuple[Any, ...] | None:
    """How to pickle `value` if it is one of those, or else None."""
    # Where nothing has imported PyTorch, there are no layers.
    if (nn := sys.modules.get("torch.nn")) is None or not hasattr(nn, "utils"):
        return None
    kind = type(value)
    if issubclass(kind, nn.Parameter):
        # PyTorch makes a plain `Parameter` of a subclass, such as a weight of bitsandbytes.
        if kind is not nn.Parameter and kind.__reduce_ex__ is nn.Parameter.__reduce_ex__:
            data = value.data.as_subclass(sys.modules["torch"].Tensor)
            return _parameter, (kind, data, value.requires_grad), vars(value), None, None, _fill
    elif issubclass(kind, nn.Module):
        if kind.__module__ == _PARAMETRIZE and "parametrizations" in vars(value)["_modules"]:
            state = vars(value), [*value.parametrizations]
            return _empty, (kind.__base__,), state, None, None, _parametrize
        if hasattr(kind, "_can_record_outputs") and _RECORDED in sys.modules:
            make, arguments, state, *_ = value.__reduce_ex__(5)
            return make, arguments, state, None, None, _register
    return None


def _parameter(kind: type, data: Any, requires_grad: bool) -> Any:
    return import_module("torch").Tensor._make_subclass(kind, data, requires_grad)  # noqa: SLF001


def _empty(kind: type) -> Any:
    return object.__new__(kind)


def _fill(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _parametrize(layer: Any, state: tuple[dict[str, Any], list[str]]) -> None:
    """Each parametrized layer has a class of its own, with a property for each tensor."""
    parametrize, (attributes, names) = import_module(_PARAMETRIZE), state
    parametrize._inject_new_class(layer)  # noqa: SLF001
    for name in names:
        parametrize._inject_property(layer, name)  # noqa: SLF001
    _fill(layer, attributes)


def _register(model: Any, state: Any) -> None:
    """Only a constructor of transformers notes which outputs a model can record.

    Without that note a model returns no hidden states, and a mixture of experts has no balancing
    loss. The registry's key is the class's name, which later versions work out by themselves.
    """
    model.__setstate__(state)
    registry = import_module(_RECORDED)._CAN_RECORD_REGISTRY  # noqa: SLF001
    key = str(type(model)) if type(registry) is dict else model
    registry[key] = model._can_record_outputs  # noqa: SLF001
