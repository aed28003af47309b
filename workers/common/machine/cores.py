"""Sharing a host's cores, so that n workers do not each start a thread for every one."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")
_CAPS = (
    *(f"{library}_NUM_THREADS" for library in _LIBRARIES),
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",  # JAX divides a sum among this many threads, which decides its last bits.
)
_VERSION_1 = ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a container limits its CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """The CPU quota of each cgroup that this process is in, and of their parents, rounded up."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Only version 1 names its controllers. It mounts each one separately.
            mount, files = ("cpu", _VERSION_1) if controllers else ("", ("cpu.max",))
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = root / "sys/fs/cgroup" / mount / group
                with suppress(OSError):  # A container sees its own group as the root.
                    quota, period = " ".join((folder / each).read_text() for each in files).split()
                    if quota.isdecimal():
                        yield math.ceil(int(quota) / int(period))


def thread_caps(users_env: Mapping[str, str], workers: int, threads: int | None) -> dict[str, str]:
    """The variables to set. Unless `threads` is given, those that the user has set are kept."""
    if threads is not None:
        return dict.fromkeys(_CAPS, str(threads))
    # The libraries fall back on OMP_NUM_THREADS, so the user's value for it sets the other caps.
    share = users_env.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // max(1, workers)))
    return {name: share for name in _CAPS if name not in users_env}


def spare_cores(workers: int, caps: Mapping[str, str]) -> int:
    """The cores that a host's workers leave, each with the threads that `caps` allow it."""
    threads = caps.get("OMP_NUM_THREADS", "")
    return usable_cores() - workers * int(threads) if threads.isdecimal() else 0


class SpareCores:
    """Lets a server add up tensors on more threads, which changes no bit of a sum.

    It would change the bits of a norm and of some optimizers, so the threads are only lent.
    """

    def __init__(self, count: int) -> None:
        self._count = count

    @contextmanager
    def lent(self) -> Iterator[None]:
        torch = sys.modules.get("torch") if self._count > 1 else None
        if torch is None or (own := torch.get_num_threads()) >= self._count:
            yield
            return
        torch.set_num_threads(self._count)
        try:
            yield
        finally:
            torch.set_num_threads(own)


def use_threads(count: int) -> None:
    """Give this process's libraries that many threads, whether or not they have been loaded."""
    if os.environ.get("OMP_NUM_THREADS") != str(count):
        from threadpoolctl import threadpool_limits

        os.environ.update(thread_caps({}, 1, count))
        threadpool_limits(count)
        if (torch := sys.modules.get("torch")) is not None:
            torch.set_num_threads(count)
