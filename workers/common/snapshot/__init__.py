"""Turns a hosted object into files, and files back into the object.

Arrays go to a safetensors file under their paths in the state. The rest goes to a pickle, where
each array is a persistent id. Both are stored formats, described in docs/checkpoint-format.md,
so neither may name anything in this library.

An array library is looked up in `sys.modules`, not imported: if it has not been loaded, the state
has none of its arrays.
"""

import inspect
import io
import json
import sys
from collections.abc import Mapping
from typing import Any

from workers.common.errors import CheckpointError
from workers.common.machine.files import FileInPieces
from workers.common.remote.methods import Resharding, SavedShard
from workers.common.snapshot.flat import describe_flat, load_flat
from workers.common.snapshot.layouts import layout_and_state, load_state
from workers.common.snapshot.paths import arrays_by_path, check_fit, constructed_arrays, outline
from workers.common.snapshot.pickling import Pickler, Unpickler
from workers.common.snapshot.reader import ArrayReader
from workers.common.snapshot.writer import ArrayWriter

__all__ = ["ARRAYS", "PICKLE", "capture", "outline", "revive", "revive_part"]

ARRAYS = "arrays.safetensors"
PICKLE = "state.pickle"


def capture(
    obj: object, as_built: str | None = None, is_whole: bool = False
) -> dict[str, memoryview]:
    """The files that hold `obj`'s state, sharing no memory. `as_built` is its first `outline`."""
    try:
        layout, state = layout_and_state(obj, is_whole)
        # Our own classes load from the host's memory, and so need no second state on a device.
        writer = ArrayWriter(arrays_by_path(state, obj), not isinstance(obj, Resharding))
        if (flat := describe_flat(state, writer)) is not None:
            description = json.dumps({"layout": layout, "as_built": as_built, **flat})
            if 2 * len(description) < writer.room:  # It goes in the header, escaped.
                return {ARRAYS: writer.serialize({"state": description})}
        buffer = io.BytesIO()
        saved = {"layout": layout, "state": state, "as_built": as_built}
        Pickler(buffer, obj, layout, writer).dump(saved)
        arrays = {ARRAYS: writer.serialize(None)} if writer.stored else {}
        return {**arrays, PICKLE: memoryview(buffer.getvalue())}
    except Exception as error:
        raise CheckpointError(
            f"cannot save the state of {type(obj).__name__}: {_summary(error)}. "
            "With state_dict and load_state_dict methods, a class chooses what is saved."
        ) from error


def revive(
    files: Mapping[str, FileInPieces],
    fresh: Any,
    as_built: str | None = None,
    is_copy: bool = False,
) -> Any:
    """Loads `files` into a newly constructed object, and returns the object to use.

    If the saving run constructed the same arrays, the state fits whatever has become of them since.
    Otherwise, where the state and `fresh` both have an array at one path, shapes and dtypes must
    agree. State that grows passes, because an array that `fresh` lacks is not compared, and one
    that it has empty is a placeholder: `(0,)` matches anything, and `(0, 4)` any `(n, 4)`.

    After an error, `fresh` may be half loaded and must be thrown away.
    """
    try:
        saved = _read(
            files, fresh, reader := ArrayReader(files.get(ARRAYS), constructed_arrays(fresh))
        )
        is_built_alike = as_built is not None and saved.get("as_built") == as_built
        if not (is_built_alike or isinstance(fresh, Resharding)):
            for path, array in arrays_by_path(saved["state"], fresh).items():
                if path in reader.constructed:
                    check_fit(path, array, reader.constructed[path])
        # A restore keeps attributes that a newer constructor adds, but a copy has none to keep.
        keeps_all = inspect.getattr_static(fresh, "__getstate__") is object.__getstate__
        if is_copy and saved["layout"] == "attributes" and keeps_all:
            getattr(fresh, "__dict__", {}).clear()
        return load_state(saved["layout"], saved["state"], fresh)
    except Exception as error:
        raise CheckpointError(
            f"cannot restore {type(fresh).__name__}: {_summary(error)}"
        ) from error


def revive_part(files: Mapping[str, FileInPieces], fresh: Resharding, where: SavedShard) -> Any:
    """As `revive`, for a shard that takes its state from several shards of the saving run."""
    try:
        fresh.__load_shard__(
            _read(files, fresh, ArrayReader(files.get(ARRAYS), {}))["state"], where
        )
    except Exception as error:
        raise CheckpointError(
            f"cannot restore {type(fresh).__name__}: {_summary(error)}"
        ) from error
    return fresh


def _read(files: Mapping[str, FileInPieces], fresh: object, reader: ArrayReader) -> Any:
    if (pickled := files.get(PICKLE)) is None:
        return load_flat(reader)
    saved = Unpickler(io.BytesIO(pickled.read(0, pickled.size)), fresh, reader).load()
    if (utilities := sys.modules.get("torch._utils")) is not None:
        # PyTorch keeps each sparse tensor that is unpickled, until this has checked them.
        utilities._validate_loaded_sparse_tensors()  # noqa: SLF001
    return saved


def _summary(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
