"""Pickling PyTorch tensors with their data out of band (pickle protocol 5).

Left to itself, a tensor ignores pickle's protocol 5 and carries the whole storage that it views.
Here it carries its own elements. Tensors with the very same elements, such as the tied weights
in a `state_dict`, are sent once and arrive tied; views that merely overlap arrive apart.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pickle import PickleBuffer
from typing import Any

from workers.common.machine import gpus

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]

DEVICES = ("cpu", "cuda", "mps", "xpu")  # Tensors on these devices have an address.
MIN_VIEWED_BYTES = 32 * 1024  # A smaller tensor is copied, and so gets a storage that can grow.


def reduce_tensor(tensor: Any) -> Reduction | None:
    if tensor.is_sparse or str(tensor.layout).startswith("torch.sparse"):
        return _rebuild_sparse, tensor.__reduce_ex__(5)[:2]
    if (key := _identity(tensor)) is None:
        return None
    kind = _NoElements if key in _left_out.get() else _Elements
    elements = _being_pickled.setdefault((kind, key), kind(tensor))
    return _rebuild_tensor, (elements, tensor.requires_grad, vars(tensor) or None)


@contextmanager
def leaving_out(tensors: Iterable[Any]) -> Iterator[None]:
    """In the block, these tensors and their aliases are pickled without their elements.

    Each arrives on the CPU, with its shape, strides and dtype. Nothing has set its memory.
    """
    token = _left_out.set(frozenset(map(_identity, tensors)))
    try:
        yield
    finally:
        _left_out.reset(token)


def _identity(tensor: Any) -> object:
    """It is equal for tensors with the very same elements, and None if they have no address."""
    is_plain = str(tensor.layout) == "torch.strided" and tensor.device.type in DEVICES
    if not is_plain or tensor.is_quantized or tensor.is_nested:
        return None
    where = tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()
    return *where, tensor.dtype, tensor.is_conj(), tensor.is_neg()


class _Elements:
    """One object for all the aliases of a tensor, so that pickle writes their elements once.

    Only a pickler's memo keeps this alive. It holds the tensor, so that its address is not reused.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Reduction:
        import ctypes

        tensor = self._tensor.detach()
        # The memory format, such as channels-last, decides which kernels run, so preserve it.
        dense = tensor.cpu().resolve_conj().resolve_neg()
        by_stride = sorted(range(dense.ndim), key=dense.stride, reverse=True)
        if not dense.permute(by_stride).is_contiguous():
            dense = dense.contiguous()
        # `numpy()` would also give a buffer, but the sender could then never resize the tensor.
        raw: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
        raw.owner = dense
        buffer = PickleBuffer(raw) if dense.nbytes else None
        layout = tuple(dense.shape), dense.stride()
        return _rebuild_elements, (buffer, dense.dtype, *layout, str(tensor.device))


class _NoElements(_Elements):
    def __reduce__(self) -> Reduction:
        return _rebuild_empty, (
            tuple(self._tensor.shape),
            self._tensor.stride(),
            self._tensor.dtype,
        )


def _rebuild_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return import_module("torch").empty_strided(shape, strides, dtype=dtype, device="cpu")


def _rebuild_elements(
    buffer: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], device: str
) -> Any:
    torch = import_module("torch")
    if buffer is None:
        flat = torch.empty(0, dtype=dtype, device="cpu")
    elif (view := memoryview(buffer)).readonly:
        with warnings.catch_warnings(action="ignore"):  # Not writable; see `watching`.
            flat = torch.frombuffer(view, dtype=dtype)
    else:
        flat = torch.frombuffer(view, dtype=dtype)
    if device != "cpu":
        flat = flat.to(_nearest(torch, torch.device(device)))
    if flat.nbytes < MIN_VIEWED_BYTES:
        flat = flat.clone()
    if (watched := _watched.get()) is not None:
        watched.append(flat)
    return flat.as_strided(shape, strides)


def _nearest(torch: Any, device: Any) -> Any:
    """The closest device that exists here. The receiver may have fewer GPUs, or none."""
    if getattr(gpus, "are_for_workers", False):  # A server sees GPUs only for its models' sake.
        return "cpu"
    count = torch.get_device_module(device).device_count()
    if not count:
        return "cpu"
    return device if (device.index or 0) < count else device.type


def _rebuild_tensor(elements: Any, requires_grad: bool, attributes: dict[str, Any] | None) -> Any:
    tensor = elements.detach().requires_grad_(requires_grad)
    vars(tensor).update(attributes or ())
    return tensor


def _rebuild_sparse(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    tensor = rebuild(*arguments)
    # PyTorch lists each rebuilt sparse tensor for `torch.load` to check, which would leak here.
    import_module("torch._utils")._sparse_tensors_to_validate.clear()  # noqa: SLF001
    return tensor


@contextmanager
def watching() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether a tensor unpickled in the block has since been written.

    PyTorch has no read-only tensors, so one in a shared value cannot refuse a write as an array
    does. The write stays in this process's copy-on-write pages, and autograd counts it.
    """
    tensors: list[Any] = []
    token = _watched.set(tensors)
    try:
        yield lambda: any(tensor._version for tensor in tensors)  # noqa: SLF001
    finally:
        _watched.reset(token)


_being_pickled: weakref.WeakValueDictionary[object, _Elements] = weakref.WeakValueDictionary()
_left_out: ContextVar[frozenset[object]] = ContextVar("left_out", default=frozenset())
_watched: ContextVar[list[Any] | None] = ContextVar("watched", default=None)
