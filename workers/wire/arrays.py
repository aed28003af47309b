"""Reducers that put arrays on the out-of-band path. No array library is imported to look."""

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]


def reduce_array(value: Any) -> Reduction | None:
    """How to pickle `value` if it is an array that we know, or else None."""
    kind = type(value)
    if kind.__name__ == "ndarray" and kind.__module__ == "numpy":
        return _reduce_numpy(value)
    return None


def _reduce_numpy(array: Any) -> Reduction | None:
    dtype, flags = array.dtype, array.flags
    if dtype.hasobject or not array.nbytes:
        return None
    # Pickle would keep a buffer read-only, but the receiver's copy is its own to change.
    if not flags.writeable or not flags.forc:
        array = array.copy()
    order = "C" if array.flags.c_contiguous else "F"
    # As bytes, since dates and bfloat16 have no buffer format. A plain dtype is quicker as text.
    raw = array.ravel(order).view("u1")
    plain = dtype.isbuiltin == 1
    return _rebuild_numpy, (PickleBuffer(raw), dtype.char if plain else dtype, array.shape, order)


def _rebuild_numpy(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, buffer, order=order)
