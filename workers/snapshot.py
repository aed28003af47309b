"""Turns a hosted object into files, and files back into the object.

Arrays go to a safetensors file under their paths in the state. The rest goes to a pickle, where
each array is a persistent id. Both are stored formats, described in docs/checkpoint-format.md,
so neither may name anything in this library.

An array library is looked up in `sys.modules`, not imported: if it has not been loaded, the state
has none of its arrays.
"""

import contextlib
import functools
import importlib
import io
import itertools
import json
import pickle
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from workers.errors import CheckpointError

ARRAYS = "arrays.safetensors"
PICKLE = "state.pickle"

DTYPES = frozenset(
    ["bool", "float16", "bfloat16", "float32", "float64", "complex64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    + [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
)
HEADER_BYTES = 90_000_000  # safetensors refuses a header above 100 MB, about a million arrays.

Reference = dict[str, Any]  # JSON that says how to get one array back from the safetensors file.


def capture(obj: object) -> dict[str, bytes]:
    """The files that hold `obj`'s state. They share no memory with it."""
    try:
        layout, state = _layout_and_state(obj)
        writer = _ArrayWriter(_arrays_by_path(state, obj))
        if (flat := _flat(state, writer)) is not None:
            description = json.dumps({"layout": layout, **flat})
            if 2 * len(description) < writer.room:  # It goes in the header, escaped.
                return {ARRAYS: writer.serialize({"state": description})}
        buffer = io.BytesIO()
        _Pickler(buffer, obj, layout, writer).dump({"layout": layout, "state": state})
        arrays = {ARRAYS: writer.serialize(None)} if writer.stored else {}
        return {**arrays, PICKLE: buffer.getvalue()}
    except Exception as error:
        raise CheckpointError(
            f"cannot save the state of {type(obj).__name__}: {_summary(error)}. "
            "With state_dict and load_state_dict methods, a class chooses what is saved."
        ) from error


def revive(files: Mapping[str, bytes], fresh: Any) -> Any:
    """Loads `files` into a newly constructed object, and returns the object to use.

    Where the saved state and `fresh` both have an array at one path, the shapes and dtypes must
    agree. State that grows passes, because an array that `fresh` lacks is not compared, and one
    that it has empty is a placeholder: `(0,)` matches anything, and `(0, 4)` any `(n, 4)`.

    After an error, `fresh` may be half loaded and must be thrown away.
    """
    try:
        reader = _ArrayReader(files.get(ARRAYS), _constructed_arrays(fresh))
        if PICKLE in files:
            saved = _Unpickler(io.BytesIO(files[PICKLE]), fresh, reader).load()
        else:
            saved = _unflat(files[ARRAYS], reader)
        for path, array in _arrays_by_path(saved["state"], fresh).items():
            if path in reader.constructed:
                _check_fit(path, array, reader.constructed[path])
        return _apply(saved["layout"], saved["state"], fresh)
    except Exception as error:
        raise CheckpointError(
            f"cannot restore {type(fresh).__name__}: {_summary(error)}"
        ) from error


def _summary(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


# An object's state


def _has_state_dict(obj: object) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def _layout_and_state(obj: Any) -> tuple[str, Any]:
    if _has_state_dict(obj):
        return "state_dict", obj.state_dict()
    match obj.__reduce_ex__(5):
        # Pickle would make a blank instance and set this state, so a constructed one will do.
        case (make, (_,), state, None, None) if getattr(make, "__name__", "") == "__newobj__":
            return "attributes", state if hasattr(obj, "__setstate__") else dict(_attributes(state))
    return "object", obj


def _apply(layout: str, state: Any, fresh: Any) -> Any:
    if layout == "object":
        if type(state) is not type(fresh):
            raise CheckpointError(f"the checkpoint holds a {type(state).__name__} instead")
        return state
    if layout == "state_dict":
        if not _has_state_dict(fresh):
            raise CheckpointError("it was saved with state_dict, and now has no load_state_dict")
        fresh.load_state_dict(state)
    elif hasattr(fresh, "__setstate__"):
        if state is not None:
            fresh.__setstate__(state)
    else:
        for name, value in _attributes(state):
            if isinstance(getattr(type(fresh), name, None), types.MemberDescriptorType):
                object.__setattr__(fresh, name, value)  # A slot, even of a frozen dataclass.
            else:
                vars(fresh)[name] = value
    return fresh


def _attributes(state: Any) -> Iterator[tuple[str, Any]]:
    """The items of a default pickle state: None, a dict, or a pair of `__dict__` and slots."""
    for group in state if isinstance(state, tuple) else [state]:
        yield from (group or {}).items()


def _flat(state: Any, writer: "_ArrayWriter") -> dict[str, Any] | None:
    """A dict of arrays as JSON, or None for any other state."""
    if type(state) not in (dict, OrderedDict) or not state:
        return None
    # PyTorch hangs its modules' version numbers on the OrderedDict.
    attributes = vars(state) if type(state) is OrderedDict else None
    try:
        if json.loads(json.dumps(attributes)) != attributes:
            return None
    except (TypeError, ValueError):
        return None
    arrays = {}
    for key, value in state.items():
        if type(key) is not str or (reference := writer.reference(value)) is None:
            return None
        arrays[key] = reference
    return {"arrays": arrays, "attributes": attributes}


def _unflat(data: bytes, reader: "_ArrayReader") -> dict[str, Any]:
    # safetensors reads metadata only from a file on disk.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    saved = json.loads(header["__metadata__"]["state"])
    state = {key: reader.array(reference) for key, reference in saved["arrays"].items()}
    if saved["attributes"] is not None:
        state = OrderedDict(state)
        vars(state).update(saved["attributes"])
    return {"layout": saved["layout"], "state": state}


# Paths

_LEAVES = (str, bytes, int, float, types.NoneType, types.ModuleType, types.FunctionType)


def _walk(state: object, owner: object) -> Iterator[tuple[str, Any]]:
    """Everything in `state` with its path, shortest first. An array is given for every path."""
    seen = {id(owner), id(state)}
    queue = deque([("", state)])
    while queue:
        path, value = queue.popleft()
        yield path, value
        if isinstance(value, type) or _library(value):
            continue
        for name, child in _children(value):
            if not isinstance(child, _LEAVES) and (id(child) not in seen or _library(child)):
                seen.add(id(child))
                queue.append((f"{path}.{name}" if path else str(name), child))


def _children(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict):
        for index, (key, child) in enumerate(value.items()):
            yield key if isinstance(key, str | int) else index, child
    elif isinstance(value, list | tuple | deque):
        yield from zip(getattr(value, "_fields", itertools.count()), value, strict=False)
    yield from _attributes(object.__getstate__(value))


def _arrays_by_path(state: object, owner: object) -> dict[str, Any]:
    return {path or "array": value for path, value in _walk(state, owner) if _library(value)}


def _constructed_arrays(fresh: object) -> dict[str, Any]:
    # A new object may have no state to give yet, such as a buffer that stacks its rows.
    with contextlib.suppress(Exception):
        return _arrays_by_path(_layout_and_state(fresh)[1], fresh)
    return {}


def _check_fit(path: str, saved: Any, fresh: Any) -> None:
    have, want = tuple(saved.shape), tuple(fresh.shape)
    if 0 in want:
        fits = want == (0,) or (
            len(have) == len(want) and all(w in (0, h) for h, w in zip(have, want, strict=True))
        )
    else:
        fits = have == want and _dtype(saved) == _dtype(fresh)
    if not fits:
        raise CheckpointError(
            f"array {path!r} was saved with shape {have} and dtype {_dtype(saved)}, but is "
            f"constructed with shape {want} and dtype {_dtype(fresh)}. Construct the object as "
            "the saving run did; an array that grows should start empty or as None."
        )


# Arrays


def _library(value: object) -> str | None:
    """Whose array this is. Subclasses have behaviour of their own, which pickle keeps."""
    if (numpy := sys.modules.get("numpy")) and type(value) is numpy.ndarray:
        return "numpy"
    if (torch := sys.modules.get("torch")) and type(value) in (torch.Tensor, torch.nn.Parameter):
        return None if value.is_nested else "torch"  # type: ignore[attr-defined]
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return "jax"
    return None


def _dtype(array: Any) -> str:
    return _dtype_name(array.dtype)


@functools.lru_cache(64)  # NumPy is slow to spell a dtype, and a replay buffer has many arrays.
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _storable(value: Any) -> bool:
    library = _library(value)
    if library is None or _dtype(value) not in DTYPES:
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
        library, shape, dtype = _library(array), tuple(array.shape), _dtype(array)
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


class _ArrayWriter:
    """Collects the arrays for the safetensors file, each piece of memory once."""

    def __init__(self, arrays: dict[str, Any]) -> None:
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
        library, extent = _library(value), _Extent.of(value)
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
        reference["dtype"] = _dtype(value)
        if library == "torch":
            reference["device"] = str(value.device)
            reference["requires_grad"] = value.requires_grad
            reference["parameter"] = type(value).__name__ == "Parameter"
        elif library == "jax":
            reference["weak_type"] = value.weak_type
        self._references[id(value)] = value, reference
        return reference

    def serialize(self, metadata: dict[str, str] | None) -> bytes:
        import safetensors

        # The specs hold bare addresses, so `dense` must outlive the call that reads them.
        dense = {key: _dense(array) for key, array in self.stored.items()}
        specs = {
            key: safetensors.TensorSpec(
                dtype=_dtype(array),
                shape=array.shape,
                data_ptr=array.data_ptr() if _library(array) == "torch" else array.ctypes.data,
                data_len=array.nbytes,
            )
            for key, array in dense.items()
        }
        return bytes(safetensors.serialize(specs, metadata))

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
    if _library(array) == "torch":
        return bool(array.is_contiguous())
    return _library(array) == "numpy" and bool(array.flags.c_contiguous)


def _dense(array: Any) -> Any:
    """The array in C order in this process's memory, copied only if need be."""
    if _library(array) == "torch":
        return array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return sys.modules["numpy"].asarray(array, order="C")


class _ArrayReader:
    """Builds arrays from references, sharing whatever was shared when they were saved."""

    def __init__(self, data: bytes | None, constructed: dict[str, Any]) -> None:
        self.constructed = constructed
        self._entries: dict[str, Any] = {}
        self._wholes: dict[str, Any] = {}
        self._arrays: dict[int, Any] = {}
        if data is not None:
            import safetensors

            self._entries = dict(safetensors.deserialize(bytes(data)))  # type: ignore[no-untyped-call]

    def array(self, reference: Reference) -> Any:
        if reference["id"] not in self._arrays:
            build = {"numpy": self._numpy, "torch": self._torch, "jax": self._jax}
            self._arrays[reference["id"]] = build[reference["library"]](reference)
        return self._arrays[reference["id"]]

    def _numpy(self, reference: Reference) -> Any:
        import numpy

        key, dtype = reference["key"], reference["dtype"]
        if key not in self._wholes:
            if dtype.startswith(("bfloat", "float8")):
                dtype = getattr(importlib.import_module("ml_dtypes"), dtype)
            entry = self._entries.pop(key)
            whole = numpy.frombuffer(entry["data"], dtype).reshape(entry["shape"])
            if order := reference.get("order"):
                self._wholes[key] = whole.transpose(order).copy().transpose(numpy.argsort(order))
            else:
                self._wholes[key] = whole.copy()  # Owning its memory, it can be resized in place.
        whole = self._wholes[key]
        if view := reference.get("view"):
            return numpy.ndarray(view["shape"], whole.dtype, whole, view["offset"], view["strides"])
        return whole

    def _torch(self, reference: Reference) -> Any:
        torch = importlib.import_module("torch")
        key, dtype = reference["key"], getattr(torch, reference["dtype"])
        if key not in self._wholes:
            entry = self._entries.pop(key)
            device = torch.device(reference["device"])
            if _library(self.constructed.get(key)) == "torch":
                device = self.constructed[key].device
            elif (device.index or 0) >= torch.get_device_module(device).device_count():
                device = "cpu"
            order = reference.get("order", range(len(entry["shape"])))
            whole = torch.empty_permuted(entry["shape"], list(order), dtype=dtype, device=device)
            if entry["data"]:
                whole.copy_(torch.frombuffer(entry["data"], dtype=dtype).view(whole.shape))
            self._wholes[key] = whole
        tensor = self._wholes[key].detach()
        if view := reference.get("view"):
            strides = [stride // dtype.itemsize for stride in view["strides"]]
            tensor = tensor.as_strided(view["shape"], strides, view["offset"] // dtype.itemsize)
        if reference["parameter"]:
            return torch.nn.Parameter(tensor, reference["requires_grad"])
        return tensor.requires_grad_(reference["requires_grad"])

    def _jax(self, reference: Reference) -> Any:
        jax = importlib.import_module("jax")
        values = self._numpy(reference)
        array = jax.numpy.asarray(values)
        if array.dtype != values.dtype:
            raise CheckpointError(
                f"array {reference['key']!r} is {values.dtype}, which JAX would narrow to "
                f"{array.dtype}. Turn on jax_enable_x64, as the saving run did."
            )
        if reference["weak_type"]:  # It decides the dtype of every result that the array enters.
            array = jax.numpy.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
        like: Any = self.constructed.get(reference["key"])
        placed = _library(like) == "jax" and like.committed
        return jax.device_put(array, like.sharding) if placed else array


# The pickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, owner: object, layout: str, writer: _ArrayWriter) -> None:
        super().__init__(file, protocol=5)
        self._owner = owner
        self._owner_is_constructed = layout != "object"
        self._writer = writer
        self._classes: dict[type, tuple[str, str, bytes] | None] = {}

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, _LEAVES):
            return None
        if value is self._owner and self._owner_is_constructed:
            return ("self",)
        if isinstance(value, type):
            return self._class_id(value)
        reference = self._writer.reference(value)
        return reference and ("array", reference)

    def reducer_override(self, value: Any) -> Any:
        if str(type(value).__module__).partition(".")[0] in ("coordinator", "workers"):
            raise CheckpointError(f"it holds a {type(value).__name__}, which belongs to one run")
        if _library(value) == "numpy" and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)  # Pickle would bring it back read-only.
        return super().reducer_override(value)

    def _class_id(self, cls: type) -> object:
        if cls is type(self._owner) and cls.__module__ != "builtins":
            return ("class of self",)
        if cls not in self._classes:
            # A class that cannot be imported is stored whole, but only as a last resort.
            by_value = not _importable(cls)
            self._classes[cls] = ("class", _name(cls), cloudpickle.dumps(cls)) if by_value else None
        return self._classes[cls]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, fresh: object, reader: _ArrayReader) -> None:
        super().__init__(file)
        self._fresh = fresh
        self._reader = reader
        self._current = _classes_known_to(fresh)
        self._classes: dict[bytes, type] = {}

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case ("array", reference):
                return self._reader.array(reference)
            case ("self",):
                return self._fresh
            case ("class of self",):
                return type(self._fresh)
            case ("class", name, stored):
                if stored not in self._classes:
                    current = list(self._current[name])
                    self._classes[stored] = (
                        current[0] if len(current) == 1 else pickle.loads(stored)
                    )
                return self._classes[stored]
        raise pickle.UnpicklingError(f"unknown persistent id {pid!r}")


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _importable(cls: type) -> bool:
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return cls.__module__ == "builtins" or (found is cls and cls.__module__ != "__main__")


def _classes_known_to(fresh: object) -> defaultdict[str, set[type]]:
    """The restoring program's own classes, as far as `fresh` holds or its methods name them."""
    classes: defaultdict[str, set[type]] = defaultdict(set)
    queue = [value if isinstance(value, type) else type(value) for _, value in _walk(fresh, None)]
    while queue:
        cls = queue.pop()
        if cls in classes[_name(cls)] or (_importable(cls) and cls is not type(fresh)):
            continue
        classes[_name(cls)].add(cls)
        members = list(vars(cls).values())
        named = [
            value for member in members for value in getattr(member, "__globals__", {}).values()
        ]
        queue += [value for value in (*cls.__bases__, *members, *named) if isinstance(value, type)]
    return classes
