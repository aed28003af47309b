"""Arrays into a safetensors file."""

import itertools
import json
import sys
from itertools import pairwise
from typing import Any, NamedTuple

from workers.common.machine.copying import copy
from workers.common.machine.files import allocate
from workers.common.values.arrays import bytes_of, dtype_of, library_of

Reference = dict[str, Any]  # JSON that says how to get one array back from the safetensors file.

# The dtypes that safetensors has, with its names for them.
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
HEADER_BYTES = 90_000_000  # safetensors refuses a header above 100 MB, about a million arrays.


def _storable(value: Any) -> bool:
    library = library_of(value)
    if library is None or dtype_of(value) not in DTYPES:
        return False
    return library != "torch" or (
        str(value.layout) == "torch.strided" and not value.is_meta and not vars(value)
    )


class _Extent(NamedTuple):
    """Where an array's elements lie. Two arrays with one extent are aliases."""

    memory: tuple[object, ...]  # The allocation, and how its bytes are read.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.

    @classmethod
    def of(cls, array: Any) -> "_Extent":
        library, shape, dtype = library_of(array), tuple(array.shape), dtype_of(array)
        if library == "jax" or 0 in shape:
            return cls((id(array),), 0, shape, ())
        if library == "torch":
            memory = (array.device, array.untyped_storage().data_ptr(), dtype)
            strides = tuple(stride * array.itemsize for stride in array.stride())
            return cls((*memory, array.is_conj(), array.is_neg()), array.data_ptr(), shape, strides)
        base = array.base if isinstance(array.base, type(array)) else array
        return cls((id(base), dtype), array.ctypes.data, shape, array.strides)

    def view_of(self, whole: "_Extent", nbytes: int) -> dict[str, Any] | None:
        """How to take this array from a contiguous one, if it lies inside it."""
        offset = self.address - whole.address
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        first = offset + sum(step for step in reach if step < 0)
        last = offset + sum(step for step in reach if step > 0)
        if first < 0 or last >= nbytes:
            return None
        return {"offset": offset, "shape": list(self.shape), "strides": list(self.strides)}


class ArrayWriter:
    """Collects the arrays for the safetensors file, each piece of memory once."""

    def __init__(self, arrays: dict[str, Any], keeps_devices: bool = True) -> None:
        self._keeps_devices = keeps_devices
        self.stored: dict[str, Any] = {}
        self.room = HEADER_BYTES
        self._keys: dict[_Extent, str] = {}
        self._paths: dict[_Extent, str] = {}
        self._largest: dict[object, tuple[Any, _Extent]] = {}  # Contiguous, for each allocation.
        self._references: dict[int, tuple[Any, Reference]] = {}  # Holding the array pins its id.
        for path, array in arrays.items():
            if _storable(array):
                extent = _Extent.of(array)
                self._paths.setdefault(extent, path)
                rival = self._largest.get(extent.memory)
                if _contiguous(array) and (rival is None or array.nbytes > rival[0].nbytes):
                    self._largest[extent.memory] = array, extent

    def reference(self, value: Any) -> Reference | None:
        """Stores `value`, or returns None if it belongs in the pickle."""
        if id(value) in self._references:
            return self._references[id(value)][1]
        if not _storable(value) or self.room < 0:
            return None
        library, extent = library_of(value), _Extent.of(value)
        reference: Reference = {"id": len(self._references), "library": library}
        whole, its_extent = self._largest.get(extent.memory, (value, extent))
        if its_extent != extent and (view := extent.view_of(its_extent, whole.nbytes)):
            reference |= {"key": self._store(whole, its_extent), "view": view}
        else:
            reference["key"] = self._store(value, extent)
            if extent.strides and not _contiguous(value):
                # Memory order picks the kernels, and so the last bits of what is computed.
                reference["order"] = sorted(
                    range(value.ndim), key=lambda i: -abs(extent.strides[i])
                )
        reference["dtype"] = dtype_of(value)
        if library == "torch":
            reference["device"] = str(value.device) if self._keeps_devices else "cpu"
            reference["requires_grad"] = value.requires_grad
            reference["parameter"] = type(value).__name__ == "Parameter"
        elif library == "jax":
            reference["weak_type"] = value.weak_type
        self._references[id(value)] = value, reference
        return reference

    def serialize(self, metadata: dict[str, str] | None) -> memoryview:
        """A copy of the arrays as they are now, laid out as a safetensors file.

        The safetensors library would copy them twice, and training waits for this.
        """
        # Putting the widest dtypes first keeps every array aligned.
        arrays = sorted(self.stored.items(), key=lambda item: -item[1].itemsize)
        ends = list(itertools.accumulate((array.nbytes for _, array in arrays), initial=0))
        entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
        for (key, array), span in zip(arrays, pairwise(ends), strict=True):
            dtype = DTYPES[dtype_of(array)]
            entries[key] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": span}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        file = allocate(8 + len(header) + ends[-1])
        file[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
        data = file[8 + len(header) :]
        for (_, array), (start, end) in zip(arrays, pairwise(ends), strict=True):
            if end > start:
                _write(data[start:end], array)
        return file

    def _store(self, array: Any, extent: _Extent) -> str:
        if extent not in self._keys:
            # An array with no path was made while pickling, by a `__getstate__` for instance.
            path = self._paths.get(extent, "unnamed").encode(errors="backslashreplace").decode()
            key = path
            while key in self.stored or key == "__metadata__":
                key += f"#{len(self.stored)}"
            self._keys[extent] = key
            self.stored[key] = array
            self.room -= len(json.dumps(key)) + len(str(extent.shape)) + 80
        return self._keys[extent]


def _contiguous(array: Any) -> bool:
    if library_of(array) == "torch":
        return bool(array.is_contiguous())
    return library_of(array) == "numpy" and bool(array.flags.c_contiguous)


def _write(target: memoryview, array: Any) -> None:
    """In C order. A tensor goes from its device straight into the file."""
    if library_of(array) != "torch":
        dense = sys.modules["numpy"].asarray(array, order="C")
    elif not array.is_cpu:
        room = sys.modules["torch"].frombuffer(target, dtype=array.dtype)
        room.view(array.shape).copy_(array.detach())
        return
    else:
        dense = array.detach().resolve_conj().resolve_neg().contiguous()
    copy(target, bytes_of(dense), keep_alive=dense)
