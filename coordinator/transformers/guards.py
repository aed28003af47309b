"""Being told before anyone uses a tensor, in any thread, at no cost to other tensors.

A guarded tensor has a subclass of its own class for a while, to which PyTorch hands every call.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# A guard is given the tensor, and whether the use is of its gradient and not of its elements.
Guard = Callable[[Tensor, bool], None]

# These say nothing of a tensor's elements.
_FORM = """
    __len__ device dim dtype element_size grad_fn is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_leaf is_meta is_sparse layout nbytes ndim ndimension nelement numel
    requires_grad requires_grad_ shape size stride
"""
_HARMLESS = frozenset(_FORM.split())

# PyTorch does not hand these to the class of the tensor that they copy or take over.
_UNANNOUNCED = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "__set__"})

_GRADIENT = vars(torch._C.TensorBase)["grad"]  # noqa: SLF001

_guards: dict[int, Guard] = {}

unseen = torch._C.DisableTorchFunction  # noqa: SLF001


class _Guarded:
    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name not in _HARMLESS:
            found = [*_guarded_among((args, kwargs))]
            for tensor in found:
                _tell(tensor, is_gradient=False)
            if not any(isinstance(each, _Guarded) for each in found) and found:
                return function(*args, **kwargs or {})  # Its own class may want a say too.
        with unseen():
            return function(*args, **kwargs or {})

    @property
    def grad(self: Any) -> Any:
        _tell(self, is_gradient=True)
        with unseen():
            return _GRADIENT.__get__(self)

    @grad.setter
    def grad(self: Any, value: Any) -> None:
        _tell(self, is_gradient=True)
        with unseen():
            _GRADIENT.__set__(self, value)

    # These look at the tensor's class before they use it.

    def detach(self: Any) -> Any:
        if not torch._C._is_torch_function_all_disabled():  # noqa: SLF001
            _tell(self, is_gradient=False)
        detached = _own_class(self).detach(self)
        # Given what is not exactly a parameter, that constructor wants one of the same class back.
        is_for_parameter = sys._getframe(1).f_code is nn.Parameter.__new__.__code__  # noqa: SLF001
        return nn.Parameter(detached, False) if is_for_parameter else detached

    def __deepcopy__(self: Any, memo: Any) -> Any:
        _tell(self, is_gradient=False)
        return _own_class(self).__deepcopy__(self, memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        _tell(self, is_gradient=False)
        return _own_class(self).__reduce_ex__(self, protocol)


class Announcing(TorchFunctionMode):
    """In its block and its thread, guards are told of the remaining uses too."""

    def __torch_function__(
        self, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", None)) in _UNANNOUNCED:
            for tensor in _guarded_among((args[name == "__set__" :], kwargs)):
                _tell(tensor, is_gradient=False)
        return function(*args, **kwargs or {})


def put(tensor: Tensor, guard: Guard) -> None:
    _guards[id(tensor)] = guard
    if not isinstance(tensor, _Guarded):
        tensor.__class__ = _guarded_class(type(tensor))


def lift(tensor: Tensor) -> None:
    _guards.pop(id(tensor), None)
    tensor.__class__ = _own_class(tensor)


def _tell(tensor: Tensor, *, is_gradient: bool) -> None:
    if guard := _guards.get(id(tensor)):
        guard(tensor, is_gradient)
    else:
        lift(tensor)  # Someone has made this one from a guarded tensor's class.


def _own_class(tensor: Tensor) -> Any:
    return type(tensor).__bases__[1] if isinstance(tensor, _Guarded) else type(tensor)


@functools.cache
def _guarded_class(kind: type) -> Any:
    """It keeps the name, by which PEFT and transformers know a quantized weight."""
    return type(kind.__name__, (_Guarded, kind), {"__module__": kind.__module__})


def _guarded_among(value: Any) -> Iterator[Any]:
    if isinstance(value, _Guarded):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _guarded_among(each)
