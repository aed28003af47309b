"""Comparing, moving and sending many tensors at once, with one transfer for each device."""

import operator
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workers.common.remote.methods import STRIPES
from workers.common.values.arrays import bytes_of
from workers.common.values.nests import map_leaves
from workers.wire.serialization.tensors import DEVICES

SMALL_BYTES = 64 * 1024  # For a smaller tensor, each call on it costs more than its bytes do.
ROW_WORDS = 1021  # It is odd, so that a change of every sign cannot cancel out.

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: Tensor) -> bool:
    """Whether it has ordinary memory."""
    is_special = _is_wrapper(tensor) or tensor.is_quantized or tensor.is_nested
    has_memory = tensor.layout == torch.strided and (tensor.is_cpu or tensor.device.type in DEVICES)
    return has_memory and not is_special and tensor.numel() > 0


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold its elements. A quantized weight is often a wrapper around several."""
    if _is_wrapper(tensor):
        inner = [each for each in vars(tensor).values() if isinstance(each, Tensor)]
        if flatten := getattr(tensor, "__tensor_flatten__", None):
            inner = [getattr(tensor, name) for name in flatten()[0]]
        return [part for each in inner for part in parts_of(each)]
    return [tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor)]


def is_like(one: Any, other: Any) -> bool:
    are_tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    return are_tensors and one.shape == other.shape and one.dtype == other.dtype


def places_of(tensors: Sequence[Tensor]) -> list[list[Any]]:
    """Their addresses, shapes and strides. A cast or a new `data` changes one of those."""
    return [[*map(each, tensors)] for each in (Tensor.data_ptr, Tensor.size, Tensor.stride)]


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


# Comparing


def digest(tensor: Tensor) -> tuple[int, str]:
    """Checkpoints hold these, for the frozen parameters that they leave out."""
    checksum = 0
    for part in parts_of(tensor):
        dense = part.detach().cpu().to_dense().contiguous()
        checksum = zlib.crc32(bytes_of(dense), checksum) if dense.nbytes else checksum
    return checksum, f"{tensor.dtype} {[*tensor.shape]}"


def checksums(tensors: Sequence[Tensor], stripe: int | None = None) -> list[int]:
    """They are worked out where the tensors are, and are the same on every kind of device."""
    by_device: defaultdict[torch.device, list[tuple[int, Tensor]]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        for summary in (it for part in parts_of(tensor) for it in _summaries(part, stripe)):
            by_device[summary.device].append((at, summary))
    found = [0] * len(tensors)
    for summaries in by_device.values():
        data, end = torch.cat([each for _, each in summaries]).cpu().numpy().data, 0
        for at, each in summaries:
            found[at] = zlib.crc32(data[end : (end := end + each.numel())], found[at])
    return found


def _summaries(tensor: Tensor, stripe: int | None) -> list[Tensor]:
    """Bytes that change if the tensor does. A large one gives the sums of its rows and columns."""
    if tensor.is_meta or not tensor.numel():
        return []
    if not is_plain(tensor := tensor.detach()):
        tensor = tensor.int_repr() if tensor.is_quantized else tensor.cpu().to_dense()
    if tensor.is_complex() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    data = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    if (size := tensor.nbytes) < SMALL_BYTES:
        return [data]
    data, whole = data.clone() if data.storage_offset() % 8 else data, size // (8 * ROW_WORDS)
    rows = data[: (end := 8 * ROW_WORDS * whole)].view(torch.int64).view(whole, ROW_WORDS)
    if stripe is not None:
        return [rows[stripe::STRIPES].sum(1).view(torch.uint8), *[data[end:]] * (not stripe)]
    return [rows.sum(1).view(torch.uint8), rows.sum(0).view(torch.uint8), data[end:]]


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Whether they have the same bits. So a NaN is equal to itself."""
    if not is_like(first, second):
        return False
    if not (is_plain(first) and is_plain(second) and first.itemsize in _INTEGERS):
        return len(set(checksums([first, second]))) == 1
    one, other = (each.detach().view(_INTEGERS[each.itemsize]) for each in (first, second))
    if all(it.is_contiguous() and not (it.nbytes | it.data_ptr()) % 8 for it in (one, other)):
        one, other = (each.view(-1).view(torch.int64) for each in (one, other))  # It is quicker.
    return torch.equal(one, other.to(one.device))


# Moving


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """A GPU does this in a few kernels, provided that each call has one dtype."""
    is_alike = len(set(map(operator.attrgetter("dtype"), targets))) == 1
    for group in [range(len(targets))] if is_alike else by_kind(range(len(targets)), targets):
        torch._foreach_copy_([targets[at] for at in group], [sources[at] for at in group])


def by_kind(keys: Iterable[Any], tensors: Iterable[Tensor]) -> list[list[Any]]:
    """The keys, grouped by their tensors' device and dtype."""
    groups = defaultdict(list)
    for key, tensor in zip(keys, tensors, strict=True):
        groups[tensor.device, tensor.dtype].append(key)
    return [*groups.values()]


def moved(nest: Any, device: torch.device | str) -> Any:
    """The same nest, with its tensors on `device`."""
    return map_leaves(lambda _, it: it.detach().to(device) if isinstance(it, Tensor) else it, nest)


class Bundle(dict[str, Any]):
    """A dict whose small tensors are moved and pickled as one. It arrives in the host's memory."""

    def to(self, device: torch.device | str) -> "Bundle":
        return _split(*self._joined(device))

    def __reduce__(self) -> tuple[Any, ...]:
        return _split, self._joined("cpu")

    def _joined(self, device: torch.device | str) -> tuple[dict[str, Any], list[Any]]:
        small = {name: each for name, each in self.items() if _is_small(each)}
        others = {at: None if at in small else moved(it, device) for at, it in self.items()}
        with torch.no_grad():
            return others, [
                (
                    torch.cat([small[name].view(-1) for name in names]).to(device),
                    {name: tuple(small[name].shape) for name in names},
                )
                for names in by_kind(small, small.values())
            ]


def _split(others: Mapping[str, Any], joined: list[tuple[Tensor, dict[str, Any]]]) -> Bundle:
    bundle = Bundle(others)
    for flat, shapes in joined:
        sizes = [torch.Size(each).numel() for each in shapes.values()]
        for name, part in zip(shapes, flat.split_with_sizes(sizes), strict=True):
            bundle[name] = part if len(shapes[name]) == 1 else part.view(shapes[name])
    return bundle


def _is_small(value: object) -> bool:
    if not (isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)):
        return False
    return is_plain(value) and value.nbytes < SMALL_BYTES and value.is_contiguous()


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
