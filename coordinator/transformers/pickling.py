"""Pickling part of a graph of objects, so that it arrives referring to the other side's copy.

Both sides keep the nodes of earlier pickles in one list, and a pickle names those by their places.
Tensors travel beside the bytes. Whatever was on the sender's device arrives on the receiver's.
"""

import io
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import Tensor, nn

import coordinator
from coordinator.transformers import devices
from coordinator.transformers.watch import can_change

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, tuple})
_INSTALLED = tuple({sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")})

WhyUnsent = Callable[[Any], str | None]

_device: ContextVar[torch.device] = ContextVar("device")


class Packed(NamedTuple):
    data: bytes
    tensors: list[Any]  # An integer is a place among the hosted tensors.


class Unsent:
    """A placeholder for something that stays in the script, which is no fault until it is used."""

    def __init__(self, what: str, cause: str) -> None:
        self._problem = (
            f"{what} cannot be sent to a worker ({cause}). Use it in a callback or in `log`, which "
            "run in the script."
        )

    def __call__(self, *_: object, **__: object) -> Any:
        raise coordinator.SerializationError(self._problem)

    __len__ = __iter__ = __getitem__ = __setitem__ = __next__ = __enter__ = __exit__ = __call__

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        # Trainer asks whether its optimizer has modes.
        if name.startswith("_") or name in ("train", "eval"):
            raise AttributeError(name)
        return self()


class Override(NamedTuple):
    """A method that the script has put on an instance for a while. A worker gets the hidden one."""

    function: Callable[..., Any]
    hidden: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def dumps(
    value: object,
    known: Mapping[int, int] = {},
    why_unsent: WhyUnsent = lambda _: None,
    names: Mapping[int, str] = {},
) -> tuple[Packed, list[Any]]:
    """Also returns the nodes that the pickle has added, as `loads` does.

    Args:
        known: The places of the nodes that the other side has, by their ids.
        why_unsent: For an object that must stay behind, it gives the reason.
        names: What errors call objects, by their ids.
    """
    pickler = _Pickler(file := io.BytesIO(), known, why_unsent, names)
    pickler.dump((value, _Last(pickler.found_nodes)))
    pickler.clear_memo()  # It refers to the pickler, and that cycle would keep the tensors alive.
    return Packed(file.getvalue(), pickler.tensors), pickler.nodes


def loads(
    packed: Packed, nodes: Sequence[Any], device: torch.device, hosted: Sequence[Tensor] = ()
) -> tuple[Any, list[Any]]:
    tensors = [
        hosted[each] if isinstance(each, int) else _own(each, device) for each in packed.tensors
    ]

    unpickler = _Unpickler(io.BytesIO(packed.data))
    unpickler.nodes, unpickler.tensors = nodes, tensors
    token = _device.set(device)
    try:
        return unpickler.load()  # type: ignore[no-any-return]
    finally:
        _device.reset(token)


def detached(packed: Packed) -> Packed:
    """The same, with copies of its tensors as they are now, which any process can take."""
    return packed._replace(
        tensors=[
            each if isinstance(each, int) else _own(each, devices.HOST) for each in packed.tensors
        ]
    )


def is_installed(module: str) -> bool:
    """The libraries that we build on count even in a checkout of their own."""
    if module.partition(".")[0] in ("accelerate", "torch", "transformers"):
        return module in sys.modules
    return (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_INSTALLED)


class _Pickler(coordinator.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        known: Mapping[int, int],
        why_unsent: WhyUnsent,
        names: Mapping[int, str],
    ) -> None:
        super().__init__(file, 5)
        self.tensors: list[Any] = []
        self.nodes: list[Any] = []
        self._known, self._why_unsent, self._names = known, why_unsent, names
        self._found: dict[int, Any] = {}
        self._references: dict[int, Any] = {}
        self._states: set[int] = set()  # A layer pickles a copy of its `__dict__`.

    def found_nodes(self) -> list[Any]:
        """An instance stands for its `__dict__`, which the other side makes anew."""
        found = self._found.values()
        inner = {id(vars(each)) for each in found if type(each).__dictoffset__} | self._states
        self.nodes = [each for each in found if id(each) not in inner]
        return self.nodes

    def persistent_id(self, value: Any) -> Any:
        if (kind := type(value)) in _ATOMS:
            return None
        if (name := self._known.get(key := id(value), self._references.get(key))) is not None:
            return name
        if cause := self._why_unsent(value):
            return self._name_of(value), cause
        if issubclass(kind, Tensor):
            self._references[key] = name = (len(self.tensors),)
            self.tensors.append(value)
            self._found[key] = value
            # A quantized weight shares its scales with its layer.
            for attribute, each in vars(value).items() if issubclass(kind, nn.Parameter) else ():
                if can_change(type(each)) and not isinstance(each, nn.Module):
                    self._references.setdefault(id(each), (*name, attribute))
            return name
        if kind in (list, dict, set):
            self._found[key] = value
        return None

    def reducer_override(self, value: Any) -> Any:
        if (reduced := _for_the_receiver(value)) is not None:
            return reduced
        try:
            reduced = super().reducer_override(value)
            is_code = isinstance(value, type | FunctionType)
            if reduced is NotImplemented and not is_code:
                own = self.dispatch_table.get(type(value))
                reduced = own(value) if own else value.__reduce_ex__(5)
        except Exception as error:
            return Unsent, (self._name_of(value), str(error))
        if isinstance(reduced, tuple):
            if isinstance(value, FunctionType):
                reduced = _with_its_module(value, reduced)
            if isinstance(value, nn.Module) and len(reduced) > 2:
                self._states.add(id(reduced[2]))
            if is_code or can_change(type(value)):
                self._found[id(value)] = value
        return reduced

    def _name_of(self, value: Any) -> str:
        return self._names.get(id(value), f"an object of type {type(value).__name__}")


class _Unpickler(pickle.Unpickler):
    nodes: Sequence[Any]
    tensors: list[Tensor]

    def persistent_load(self, name: Any) -> object:
        match name:
            case int(node):
                return self.nodes[node]
            case (int(tensor),):
                return self.tensors[tensor]
            case (int(tensor), str(key)):
                return vars(self.tensors[tensor])[key]
        return Unsent(*name)


class _Last:
    """A placeholder for a value that is known only when all before it has been pickled."""

    def __init__(self, get: Callable[[], list[Any]]) -> None:
        self.get = get


def _for_the_receiver(value: Any) -> tuple[Any, ...] | None:
    """How to pickle what each process has its own of, or else None."""
    if (kind := type(value)) is _Last:
        return list, (tuple(value.get()),)
    if kind is Override:
        return _same, (value.hidden,)
    if kind is torch.device and value.type != "meta":
        return _here, ()
    if kind is torch.autocast:
        return _autocast, (value.fast_dtype, value._enabled, value._cache_enabled)  # noqa: SLF001
    if kind is ConvertOutputsToFp32:
        return kind, (value.model_forward,)
    if kind is FunctionType and (inner := vars(value).get("_torchdynamo_orig_callable")):
        if getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value:
            return None  # It is pickled as its name.
        is_disabled = vars(value).get("_torchdynamo_disable")
        return torch.compiler.disable if is_disabled else torch.compile, (inner,)
    if kind is PartialState:
        return _state, ()
    if issubclass(kind, Accelerator):
        return _accelerator, (value.mixed_precision, value.gradient_accumulation_steps)
    return None


def _with_its_module(function: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """A library's nested function keeps to that library's globals, and not to copies of them."""
    module = function.__globals__.get("__name__", "")
    if (
        len(reduced) < 6
        or not is_installed(module)
        or vars(sys.modules[module]) is not function.__globals__
    ):
        return reduced
    make, (code, _, *rest), (attributes, slots), *others = reduced
    return (
        _in_module,
        (make, code, module, rest),
        (attributes, slots | {"__globals__": {}}),
        *others,
    )


def _in_module(make: Callable[..., Any], code: Any, module: str, rest: list[Any]) -> Any:
    return make(code, vars(import_module(module)), *rest)


def _own(tensor: Tensor, device: torch.device) -> Tensor:
    copy = tensor.detach().to(device, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.is_leaf and tensor.requires_grad)


def _same(value: Any) -> Any:
    return value


def _here() -> torch.device:
    return _device.get()


def _autocast(dtype: torch.dtype, enabled: bool, cache_enabled: bool) -> torch.autocast:
    return torch.autocast(_here().type, dtype, enabled, cache_enabled)


def _state() -> PartialState:
    return devices.tell_accelerate(_here())


def _accelerator(precision: str, divisor: int) -> Accelerator:
    """Accelerate keeps one precision for the process, which an earlier trainer may have set.

    Its `backward` divides the loss by the `divisor`, which only some versions of Trainer set to 1.
    """
    AcceleratorState._reset_state()  # noqa: SLF001
    _state()
    return Accelerator(mixed_precision=precision, gradient_accumulation_steps=divisor)
