"""Anonymous files, from the C library. conda-forge builds Python without `os.memfd_create`."""

import ctypes
import errno
import os

_CLOSE_ON_EXEC = 1
_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)

IS_AVAILABLE = _create is not None  # macOS has no such call.


def create(name: str) -> int:
    fd: int = _create(name.encode(), _CLOSE_ON_EXEC) if _create else -1
    if fd < 0:
        code = ctypes.get_errno() if _create else errno.ENOSYS
        raise OSError(code, os.strerror(code))
    return fd
