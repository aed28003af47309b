"""Which GPUs a worker gets, and whether it can still use them. CUDA is never started here."""

import glob
import math
import sys
from collections.abc import Mapping

from workers.common.errors import WorkerStartError


def assign(env: Mapping[str, str], per_worker: float, local_rank: int) -> dict[str, str]:
    """The variables for the host's `local_rank`-th worker. Those with a fraction share a device."""
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = [device.strip() for device in visible.split(",") if device.strip()]
    else:
        devices = [str(index) for index, _ in enumerate(glob.glob("/dev/nvidia[0-9]*"))]
    count = math.ceil(per_worker)
    first = (
        local_rank // math.floor(1 / per_worker + 1e-9)
        if 0 < per_worker < 1
        else local_rank * count
    )
    if first + count > len(devices):
        raise WorkerStartError(
            f"{local_rank + 1} worker(s) with gpus_per_worker={per_worker:g} need {first + count} "
            f"GPU(s), and this host has {len(devices)}. Use fewer workers, or a smaller fraction."
        )
    assigned = {"CUDA_VISIBLE_DEVICES": ",".join(devices[first : first + count])}
    if 0 < per_worker < 1 and "XLA_PYTHON_CLIENT_PREALLOCATE" not in env:
        # Otherwise JAX takes most of the GPU's memory.
        assigned["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return assigned


def is_poisoned() -> bool:
    """After a device-side assert, every CUDA call in the process fails."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    try:
        if cuda is not None and cuda.is_initialized():
            cuda.synchronize()
    except Exception:
        return True
    return False
