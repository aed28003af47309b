"""Arenas on an NVIDIA GPU, from the driver's virtual memory calls. Only a GPU runs this file.

`torch.multiprocessing` cannot serve: there a consumer that is killed pins the memory for good.
"""

import functools
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from workers.arenas.memory import Device
from workers.wire.memory.segments import Descriptor

MARGIN_BYTES = 2**30  # Slots leave this much free, for workspaces and a new worker's context.


@functools.cache
def gpu(index: int) -> "Gpu | None":
    """None where arenas cannot be had: on ROCm, or without the driver's bindings or its support."""
    if torch.version.hip:  # It has the same calls, but they are not reliable.
        return None
    try:
        found = Gpu(index)
        found.create(1)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError):
        return None
    return found


def name_of(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.name, self.where = name_of(index), torch.device("cuda", index)
        driver: Any = import_module("cuda.bindings.driver")
        self._driver = driver
        self._by_descriptor = (
            driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        )
        self._location = location = driver.CUmemLocation()
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        self._properties = properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location, properties.requestedHandleTypes = location, self._by_descriptor
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._grain: int = self._call("cuMemGetAllocationGranularity", properties, least)

    def create(self, size: int) -> Descriptor:
        handle = self._call("cuMemCreate", self._rounded(size), self._properties, 0)
        try:
            fd = self._call("cuMemExportToShareableHandle", handle, self._by_descriptor, 0)
        finally:
            self._call("cuMemRelease", handle)
        self.map(descriptor := Descriptor(int(fd)), size, is_writable=True).zero_()
        return descriptor

    def map(self, descriptor: Descriptor, size: int, *, is_writable: bool) -> Tensor:
        driver, whole = self._driver, self._rounded(size)
        handle = self._call("cuMemImportFromShareableHandle", descriptor.fd, self._by_descriptor)
        try:
            address = self._call("cuMemAddressReserve", whole, self._grain, 0, 0)
            self._call("cuMemMap", address, whole, 0, handle, 0)
        finally:
            self._call("cuMemRelease", handle)
        mapping = _Mapping(int(address), size)
        weakref.finalize(mapping, self._unmap, address, whole).atexit = False
        access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
        access.location, access.flags = self._location, flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        if is_writable:
            access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._call("cuMemSetAccess", address, whole, [access], 1)
        with torch.cuda.device(self.where):
            return torch.as_tensor(mapping, device=self.where)

    def mark(self) -> Callable[[], object]:
        event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.where))
        return event.synchronize  # type: ignore[no-any-return]

    def wait(self) -> None:
        torch.cuda.synchronize(self.where)

    def free_bytes(self) -> float:
        return torch.cuda.mem_get_info(self.where)[0] - MARGIN_BYTES

    def speed_up(self, memory: Tensor) -> None:
        """Registered memory crosses the bus five times as fast. If it is refused, it still does."""
        address = memory.data_ptr()
        if not self._try("cuMemHostRegister", address, memory.nbytes, 0)[0]:
            storage = memory.untyped_storage()
            weakref.finalize(storage, self._try, "cuMemHostUnregister", address).atexit = False

    def _unmap(self, address: Any, size: int) -> None:
        self.wait()  # Queued kernels may still use it.
        self._call("cuMemUnmap", address, size)
        self._call("cuMemAddressFree", address, size)

    def _rounded(self, size: int) -> int:
        return -(-size // self._grain) * self._grain

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = self._try(function, *arguments)
        if status:
            is_full = status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            kind = torch.OutOfMemoryError if is_full else RuntimeError
            raise kind(f"{function} failed on {self.where} with {status.name}")
        return results[0] if results else None

    def _try(self, function: str, *arguments: Any) -> Any:
        with torch.cuda.device(self.where):
            torch.cuda.synchronize()  # This makes PyTorch's context the thread's current one.
            return getattr(self._driver, function)(*arguments)


class _Mapping:
    """PyTorch keeps this alive for as long as a tensor uses its memory."""

    def __init__(self, address: int, size: int) -> None:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = interface
