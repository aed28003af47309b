"""Values to payloads and back: cloudpickle, with large buffers kept out of the pickle."""

import functools
import io
import marshal
import pickle
import weakref
from collections.abc import Callable
from enum import Enum
from types import CodeType, CoroutineType
from typing import Any

import cloudpickle

from workers.common.errors import SerializationError
from workers.common.handles import Handle
from workers.wire.memory import blocks
from workers.wire.protocol.base import Parcel, Payload, check_size
from workers.wire.serialization.arrays import reduce_array

MIN_OUT_OF_BAND_BYTES = 64 * 1024  # Anything smaller arrives in one read, with its message.
MAX_INLINE_BYTES = 256 * 1024

# Immutable, small, and the same to pickle as to cloudpickle.
ATOMS = frozenset({type(None), bool, int, float, complex})


class Buffers(Enum):
    """What `pack` does with large buffers."""

    COPY = "a snapshot, in pooled shared memory where it is large"
    BORROW = "no copy: the caller sends the payload before the value can change"
    KEEP = "a snapshot in private memory, for a payload that is kept for long"
    PUBLISH = "a snapshot that many will read and pass on, and none may change"


def pack(
    value: object, buffers: Buffers = Buffers.COPY, handles: list[Any] | None = None
) -> Payload:
    if type(value) in ATOMS and len(data := pickle.dumps(value, 5)) <= MAX_INLINE_BYTES:
        return data
    smallest = 0 if buffers is Buffers.PUBLISH else MIN_OUT_OF_BAND_BYTES
    pieces: list[memoryview] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= smallest:
            pieces.append(raw)
        return len(raw) < smallest

    data = dumps(value, stays_in_band, handles)
    if not pieces and len(data) <= MAX_INLINE_BYTES:
        return data
    pieces.insert(0, memoryview(data))
    sizes = [len(piece) for piece in pieces]
    check_size(blocks.offsets(sizes)[-1])
    if buffers is Buffers.BORROW:
        return Parcel(sizes, blocks.borrowed_block(pieces))
    shared, pooled = buffers is not Buffers.KEEP, buffers is Buffers.COPY
    return Parcel(sizes, blocks.copied_block(pieces, shared=shared, pooled=pooled))


def unpack(payload: Payload, *, read_only: bool = False) -> Any:
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    view = payload.block.view()
    if read_only:
        view = view.toreadonly()
    starts = blocks.offsets(payload.sizes)
    data, *buffers = (view[at : at + size] for at, size in zip(starts, payload.sizes, strict=False))
    return pickle.loads(data, buffers=buffers)


def dumps(
    value: object,
    buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    handles: list[Any] | None = None,
) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, 5, buffer_callback)
    pickler.handles = [] if handles is None else handles
    try:
        pickler.dump(value)
    except SerializationError:
        raise
    except Exception as error:
        raise SerializationError(
            f"{type(error).__name__}: {error}. What crosses between processes must pickle; "
            "build locks, files and connections where they are used, or with `per_worker`."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    handles: list[Any]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Handle):
            self.handles.append(value)
            return NotImplemented
        if type(value) is CoroutineType:
            raise SerializationError(
                f"{value.__qualname__}() has not been awaited. Await it and send its result; or, "
                "if it is a hosted object's own method, make that a plain `def`."
            )
        if type(value) is CodeType:
            return _load_code, (marshal.dumps(value),)
        if type(value) is _CACHED and (value.__module__ == "__main__" or "<" in value.__qualname__):
            # It cannot be found by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if (reduction := reduce_array(value)) is not None:
            return reduction
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            if value not in _copied_classes:
                _own_classes.add(value)
            make, arguments, state, items, pairs, fill = reduced
            return make, arguments, (fill, state), items, pairs, _fill_class
        return reduced


@functools.lru_cache(maxsize=1024)
def _load_code(data: bytes) -> CodeType:
    # The same object each time, so that it keeps the interpreter's specializations.
    code: CodeType = marshal.loads(data)
    return code


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _fill_class(cls: type, how: tuple[Callable[[type, object], None], object]) -> None:
    # When a class that was sent by value comes home, cloudpickle would overwrite the user's
    # methods with copies that no longer see the user's globals.
    if cls not in _own_classes:
        _copied_classes.add(cls)
        fill, state = how
        fill(cls, state)


_CACHED: Any = type(_load_code)
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_copied_classes: weakref.WeakSet[type] = weakref.WeakSet()
