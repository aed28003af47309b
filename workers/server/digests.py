"""A checksum of a hosted object's state, by which the coordinator sees that replicas agree.

It must be the same in every process, which a pickle is not. It must also be cheap, since it is
made after each write. So of a large array or container it covers one stripe, and the next time
another. Other arithmetic shows at once, since it changes elements everywhere. A single wrong
element shows when its stripe comes, so after about `STRIPES` writes.
"""

import itertools
import numbers
import sys
import types
import zlib
from collections import OrderedDict, deque
from contextlib import suppress
from typing import Any

from workers.common.remote.methods import STRIPES, Comparable
from workers.common.snapshot.layouts import layout_and_state
from workers.common.values.arrays import bytes_of, library_of

MIN_STRIPED_ELEMENTS, MIN_STRIPED_ITEMS = 65_536, 4096
MAX_DEPTH = 64

_CODE = type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType


def digest(hosted: object, writes: int | None) -> int:
    """`writes` counts the writes to the object, and chooses the stripe. None covers everything."""
    stripe = None if writes is None else writes % STRIPES
    state = (
        hosted.__compared__(stripe)
        if isinstance(hosted, Comparable)
        else layout_and_state(hosted)[1]
    )
    return _Digest(stripe).of(state, MAX_DEPTH)


def kernels() -> str | None:
    torch = sys.modules.get("torch")
    return None if torch is None else str(torch.backends.cpu.get_cpu_capability()).lower()


class _Digest:
    def __init__(self, stripe: int | None) -> None:
        self._stripe = stripe
        self._known: dict[int, tuple[object, int]] = {}  # Holding each value pins its id.

    def of(self, value: Any, depth: int) -> int:
        if value is None or isinstance(value, numbers.Number | str | bytes | bytearray):
            return zlib.crc32(value if isinstance(value, bytes | bytearray) else _text(value))
        if isinstance(value, _CODE) or not depth:
            return 0
        if id(value) not in self._known:
            self._known[id(value)] = value, 0  # A cycle ends here.
            self._known[id(value)] = value, zlib.crc32(_text(self._parts(value, depth - 1)))
        return self._known[id(value)][1]

    def _parts(self, value: Any, depth: int) -> list[Any]:
        if library_of(value) and not getattr(value.dtype, "hasobject", False):
            return [tuple(value.shape), str(value.dtype), self._of_array(value)]
        if isinstance(value, set | frozenset | dict | list | tuple | deque):
            own = self.of(getattr(value, "__dict__", None) or None, depth)  # A subclass has these.
            return [len(value), own, *self._of_items(value, depth)]
        with suppress(Exception):  # What cannot be pickled cannot be copied either, which is told.
            reduced = value.__reduce_ex__(4)
            return [reduced] if isinstance(reduced, str) else [self.of(reduced[1:3], depth)]
        return []

    def _of_items(self, container: Any, depth: int) -> list[int]:
        items = container.items() if isinstance(container, dict) else container
        if isinstance(container, list | tuple | deque | OrderedDict):
            some = itertools.islice(items, *self._range(len(container), MIN_STRIPED_ITEMS))
            return [self.of(each, depth) for each in some]
        # The order of these may follow the hashes of strings, which differ between processes.
        if isinstance(container, dict) and len(container) >= MIN_STRIPED_ITEMS:
            stripes = range(STRIPES) if self._stripe is None else [self._stripe]
            items = (each for each in items if self.of(each[0], depth) % STRIPES in stripes)
        return sorted(self.of(each, depth) for each in items)

    def _range(self, count: int, least_striped: int) -> tuple[int, int]:
        if self._stripe is None or count < least_striped:
            return 0, count
        return self._stripe * count // STRIPES, (self._stripe + 1) * count // STRIPES

    def _of_array(self, array: Any) -> int:
        if str(array.dtype).startswith("key<"):
            array = sys.modules["jax"].random.key_data(array)
        if library_of(array) != "torch":
            flat = sys.modules["numpy"].ascontiguousarray(array).reshape(-1)
        elif array.is_sparse:
            return self.of([array.coalesce().indices(), array.coalesce().values()], MAX_DEPTH)
        else:
            flat = array.detach().to_dense().contiguous().reshape(-1)
        flat = flat[slice(*self._range(len(flat), MIN_STRIPED_ELEMENTS))]
        flat = flat.cpu() if library_of(flat) == "torch" else flat  # Only the stripe leaves a GPU.
        return zlib.crc32(bytes_of(flat)) if len(flat) else 0


def _text(value: object) -> bytes:
    return (hex(value) if type(value) is int else ascii(value)).encode()
