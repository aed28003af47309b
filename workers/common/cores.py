"""Sharing a host's cores, so that n workers do not each start a thread for every one."""

import os
from collections.abc import Mapping

_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")
_CAPS = (*(f"{library}_NUM_THREADS" for library in _LIBRARIES), "VECLIB_MAXIMUM_THREADS")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_caps(users_env: Mapping[str, str], workers: int, threads: int | None) -> dict[str, str]:
    """The variables to set. Unless `threads` is given, those that the user has set are kept."""
    if threads is not None:
        return dict.fromkeys(_CAPS, str(threads))
    # The libraries fall back on OMP_NUM_THREADS, so the caps do too.
    share = users_env.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // max(1, workers)))
    return {name: share for name in _CAPS if name not in users_env}
