"""Values to payloads and back: cloudpickle, with large buffers kept out of the pickle."""

import functools
import io
import marshal
import pickle
import weakref
from collections.abc import Callable
from enum import Enum
from types import CodeType, CoroutineType, FunctionType
from typing import Any

from workers.common.errors import SerializationError
from workers.common.remote.handles import Handle, resolve
from workers.common.values import pickling
from workers.common.values.pickling import CACHED, has_name
from workers.wire.memory import blocks
from workers.wire.protocol.base import Parcel, Payload, check_size
from workers.wire.serialization import compiled, script
from workers.wire.serialization.arrays import reduce_array
from workers.wire.serialization.layers import reduce_layer
from workers.wire.serialization.tensors import reduce_tensor

MIN_OUT_OF_BAND_BYTES = 64 * 1024  # Anything smaller arrives in one read, with its message.
MAX_INLINE_BYTES = 256 * 1024

# Types that are immutable and small, and that plain pickle handles just as cloudpickle does.
ATOMS = frozenset({type(None), bool, int, float, complex})

_NO_ARGUMENTS = pickle.dumps(((), {}), 5)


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
    if type(value) is tuple and _is_no_arguments(value):
        return _NO_ARGUMENTS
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


def _is_no_arguments(value: tuple[Any, ...]) -> bool:
    return tuple(map(type, value[:3])) == (tuple, dict) and not any(value)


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
    *,
    keeps_compiled: bool = True,
) -> bytes:
    file = io.BytesIO()
    pickler = Pickler(file, 5, buffer_callback)
    pickler._handles, pickler._keeps_compiled = handles, keeps_compiled  # noqa: SLF001
    try:
        pickler.dump(value)
    except SerializationError:
        raise
    except Exception as error:
        advice = _ADVICE if isinstance(error, TypeError | RuntimeError) else ""
        raise SerializationError(f"{type(error).__name__}: {error}.{advice}") from error
    return file.getvalue()


class Pickler(pickling.Pickler):
    """The pickler of closures, their arguments and their results. `pickle.loads` reads its output.

    Subclass it to send some objects by reference, with `persistent_id`.
    """

    _handles: list[Any] | None = None
    _keeps_compiled = True

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and value.__module__ in _OUR_REBUILDERS:
            return NotImplemented  # Pickle it by name; cloudpickle is slow to reach that verdict.
        if isinstance(value, Handle):
            reduced = value.__reduce__()
            # A state is sent as its values instead.
            if reduced[0] is resolve and self._handles is not None:
                self._handles.append(value)
            return reduced
        if kind is CodeType:
            return _load_code, (marshal.dumps(value),)
        if (reduction := reduce_array(value) or reduce_layer(value)) is not None:
            return reduction
        _refuse_unsendable(value)
        if compiled.is_compiled(value) and self._keeps_compiled and not has_name(value):
            handles: list[Any] = []
            with compiled.explaining(value):
                data = dumps(value, handles=handles, keeps_compiled=False)
            if not handles:  # What a handle stands for may differ from one closure to the next.
                return compiled.load, (id(value), data)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type | FunctionType | CACHED):
            return reduced
        return _with_arrival(value, reduced)


def _refuse_unsendable(value: Any) -> None:
    kind = type(value)
    if kind is CoroutineType:
        raise SerializationError(
            f"{value.__qualname__}() has not been awaited. Await it and send its result; or, "
            "if it is a hosted object's own method, make that a plain `def`."
        )
    if kind.__name__ == "Connection" and kind.__module__ == "multiprocessing.connection":
        raise SerializationError(
            "an end of a pipe would arrive as a bare number, and could not outlive a lost worker. "
            "Use `current().report`, a hosted object, or a queue of a `multiprocessing.Manager`."
        )


def _with_arrival(value: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Extend the reduction of a function or class sent by value, so unpickling calls `_arrive`."""
    if isinstance(value, type):
        if len(reduced) < 6:  # It is a builtin type, or one of those that cloudpickle names.
            return reduced
        if value not in _copied_classes:
            _own_classes.add(value)
    elif not script.is_top_level(value):
        return reduced
    make, arguments, state, items, pairs, fill = (*reduced, None, None, None, None)[:6]
    how = fill, state, value.__qualname__, script.is_top_level(value)
    return make, arguments, how, items, pairs, _arrive


def _arrive(value: Any, how: tuple[Any, object, str, bool]) -> None:
    fill, state, name, is_top_level = how
    if isinstance(value, type):
        # When a class sent by value returns to the process that defined it, cloudpickle would
        # overwrite its methods with copies that no longer see the user's globals.
        if value in _own_classes:
            return
        _copied_classes.add(value)
        value.__qualname__ = name  # cloudpickle forgets where a class is nested.
    if fill is not None:
        fill(value, state)
    if is_top_level:
        script.publish(value)


@functools.lru_cache(maxsize=1024)
def _load_code(data: bytes) -> CodeType:
    # Cached so that the same code object is reused, with the interpreter's specializations.
    code: CodeType = marshal.loads(data)
    return code


_OUR_REBUILDERS = frozenset({Handle.__module__, reduce_array.__module__, reduce_tensor.__module__})
_ADVICE = (
    " What crosses between processes must pickle; build locks, files and connections where they "
    "are used, or with `per_worker`."
)
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_copied_classes: weakref.WeakSet[type] = weakref.WeakSet()
