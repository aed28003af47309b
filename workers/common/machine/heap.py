"""Having the C library keep freed memory, since each step allocates the same large buffers again.

By default glibc hands them back to the kernel, and the page faults cost more than the sums do.
Other C libraries lack these calls, and are left as they are.
"""

import functools
from typing import Any

KEPT_BYTES = 2**31 - 1  # This is the most that `mallopt` takes.
MAX_KEPT_BUFFER_BYTES = 32 * 2**20  # So is this, for a single buffer.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    if mallopt := _find("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, MAX_KEPT_BUFFER_BYTES)
        mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)


def release_freed_memory() -> None:
    if trim := _find("malloc_trim"):
        trim(0)


@functools.cache
def _find(function: str) -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), function, None)
