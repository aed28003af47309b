"""Arrays out of a safetensors file."""

import importlib
import json
from typing import Any

from workers.common.errors import CheckpointError
from workers.common.machine import gpus
from workers.common.machine.files import FileInPieces
from workers.common.snapshot.writer import Reference
from workers.common.values.arrays import bytes_of, library_of


class ArrayReader:
    """Builds arrays from references, sharing whatever was shared when they were saved."""

    def __init__(self, file: FileInPieces | None, constructed: dict[str, Any]) -> None:
        self.constructed = constructed
        self._file = file
        self._entries: dict[str, Any] = {}
        self._wholes: dict[str, Any] = {}
        self._arrays: dict[int, Any] = {}
        if file is not None:
            size = int.from_bytes(file.read(0, 8), "little")
            self._entries, self._data_start = json.loads(file.read(8, size)), 8 + size
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", {})

    def array(self, reference: Reference) -> Any:
        if reference["id"] not in self._arrays:
            build = {"numpy": self._numpy, "torch": self._torch, "jax": self._jax}
            self._arrays[reference["id"]] = build[reference["library"]](reference)
        return self._arrays[reference["id"]]

    def _fill(self, array: Any, entry: dict[str, Any]) -> Any:
        start, end = entry["data_offsets"]
        if end - start != array.nbytes:
            raise CheckpointError(f"an array of shape {entry['shape']} has {end - start} bytes")
        if self._file is not None and array.nbytes:
            self._file.read_into(self._data_start + start, bytes_of(array))
        return array

    def _numpy(self, reference: Reference) -> Any:
        import numpy

        key, dtype = reference["key"], reference["dtype"]
        if key not in self._wholes:
            if dtype.startswith(("bfloat", "float8")):
                dtype = getattr(importlib.import_module("ml_dtypes"), dtype)
            entry = self._entries.pop(key)
            whole = self._fill(numpy.empty(entry["shape"], dtype), entry)
            if order := reference.get("order"):
                self._wholes[key] = whole.transpose(order).copy().transpose(numpy.argsort(order))
            else:
                self._wholes[key] = whole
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
            if library_of(self.constructed.get(key)) == "torch":
                device = self.constructed[key].device
            elif (
                gpus.are_for_workers
                or (device.index or 0) >= torch.get_device_module(device).device_count()
            ):
                device = "cpu"
            whole = self._fill(torch.empty(entry["shape"], dtype=dtype, device="cpu"), entry)
            if order := reference.get("order"):
                whole = torch.empty_permuted(whole.shape, order, dtype=dtype).copy_(whole)
            self._wholes[key] = whole.to(device)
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
        placed = library_of(like) == "jax" and like.committed
        return jax.device_put(array, like.sharding) if placed else array
