"""Which GPUs a process gets, and whether it can still use them. CUDA is never started here."""

import functools
import glob
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from workers.common.errors import WorkerStartError

_CUDA, _HIP, _ROCR = (f"{layer}_VISIBLE_DEVICES" for layer in ("CUDA", "HIP", "ROCR"))
_OTHER_DRIVERS = "/dev/kfd", "/dev/dxg"  # These are ROCm's, and that of WSL2.
_OUT_OF_MEMORY = 2  # CUDA and HIP have the same code for it.
COUNT_SECONDS = 120.0  # PyTorch may be slow to load from a new machine's disk.
_PCI_DEVICES, _NVIDIA_DISPLAY = "/sys/bus/pci/devices/*", ("0x10de", "0x03")  # A vendor and class.
# It fails if PyTorch is built for GPUs and can run a kernel on none of them.
_TRIAL = """
import importlib.util, sys
if importlib.util.find_spec("torch"):
    import torch
    if torch.version.cuda or torch.version.hip:
        for index in range(torch.cuda.device_count() or 1):
            try:
                torch.ones(1, device=f"cuda:{index}").item()
                sys.exit()
            except Exception as error:
                problem = str(error).strip().partition("\\n")[0]
        sys.exit(problem)
"""

are_for_workers = False  # If so, a tensor that is sent to this process lands on its CPU.


def assign(env: Mapping[str, str], per_worker: float, local_rank: int) -> dict[str, str]:
    """The environment for the host's `local_rank`-th worker. Fractions share a device."""
    variables, devices = _visible(env)
    each = math.ceil(per_worker)
    first = local_rank // _sharers(per_worker) * each
    if first + each > len(devices):
        raise WorkerStartError(
            f"{local_rank + 1} worker(s) with gpus_per_worker={per_worker:g} need {first + each} "
            f"GPU(s), and this host has {len(devices)}. Use fewer workers, or a smaller fraction."
        )
    assigned = dict.fromkeys(variables, ",".join(devices[first : first + each]))
    if 0 < per_worker < 1 and "XLA_PYTHON_CLIENT_PREALLOCATE" not in env:
        # Otherwise JAX takes most of the GPU's memory.
        assigned["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return assigned


def fitting(env: Mapping[str, str], per_worker: float | None, workers: int) -> int:
    """How many of `workers` fit on the GPUs. At least 1, so that `assign` reports a shortage."""
    if not per_worker:
        return workers
    room = len(_visible(env)[1]) // math.ceil(per_worker) * _sharers(per_worker)
    return max(1, min(workers, room))


def visible(env: Mapping[str, str]) -> int:
    return len(_visible(env)[1])


def deal(env: Mapping[str, str], local_rank: int) -> dict[str, str]:
    """The environment that gives each worker one GPU in turn. It is empty if there is none."""
    return assign(env, 1, local_rank % found) if (found := visible(env)) else {}


@functools.cache
def working() -> tuple[int, str]:
    """How many GPUs this process may use. If it has some and none works, 0 and the reason."""
    if not count():
        is_unusable = not named(os.environ) and _has_nvidia_card()
        return visible(os.environ), "its NVIDIA card has no driver or device file" * is_unusable
    if not (found := visible(os.environ)):
        return 0, ""
    try:
        trial = _run_apart(_TRIAL)
    except subprocess.TimeoutExpired:
        return 0, f"PyTorch could not run a kernel within {COUNT_SECONDS:g} s"
    if trial.returncode:
        cause = trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"
        return 0, f"PyTorch could not run a kernel: {cause}"
    return found, ""


def named(env: Mapping[str, str]) -> dict[str, str]:
    """The `*_VISIBLE_DEVICES` variables that are set in `env`."""
    return {name: env[name] for name in (_CUDA, _HIP, _ROCR) if name in env}


def hidden(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that hide every GPU. AMD's driver reads CUDA's too, unless HIP's is set."""
    return dict.fromkeys([_CUDA, _HIP] if _HIP in env else [_CUDA], "")


def leave_to_workers() -> None:
    """For a server, which uses a GPU only for a model that is hosted there.

    Hiding the GPUs would be for good, since a process looks for them only once. But JAX and
    TensorFlow must be kept from taking most of a GPU's memory, as they do by default.
    """
    global are_for_workers
    are_for_workers = True
    os.environ.update(JAX_PLATFORMS="cpu", TF_FORCE_GPU_ALLOW_GROWTH="true")
    if (jax := sys.modules.get("jax")) is not None:
        jax.config.update("jax_platforms", "cpu")


@functools.cache
def count() -> int:
    """Only NVIDIA's Linux driver has a file for each GPU. Otherwise PyTorch is asked, apart."""
    if (found := _nvidia()) or not any(map(os.path.exists, _OTHER_DRIVERS)):
        return len(found)
    try:
        return int(_run_apart("import torch; print(torch.cuda.device_count())").stdout)
    except (subprocess.TimeoutExpired, ValueError):
        return 0


def identify(env: Mapping[str, str]) -> str:
    """A fingerprint that two processes on one machine share only if they see the same GPUs.

    The variables are not enough. Slurm can give each task other devices, all numbered from 0.
    """
    return ascii(
        [[env.get(name) for name in (_CUDA, _HIP, _ROCR)], _open_to_us("/dev/dri/*"), _nvidia()]
    )


def _run_apart(program: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-c", program]
    return subprocess.run(command, capture_output=True, errors="replace", timeout=COUNT_SECONDS)


def _has_nvidia_card() -> bool:
    return any(
        (Path(each, "vendor").read_text()[:6], Path(each, "class").read_text()[:4])
        == _NVIDIA_DISPLAY
        for each in glob.glob(_PCI_DEVICES)
    )


def _sharers(per_worker: float) -> int:
    return math.floor(1 / per_worker + 1e-9) if 0 < per_worker < 1 else 1


def _visible(env: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The variables that choose a device here, and the values that they may take."""
    if variables := [name for name in (_HIP, _CUDA) if name in env]:  # HIP's takes precedence.
        return variables, _listed(env[variables[0]])
    if _ROCR in env:  # ROCR filters first, and HIP numbers the remaining devices from 0.
        return [_HIP], [str(index) for index, _ in enumerate(_listed(env[_ROCR]))]
    return [_CUDA], [*map(str, range(count()))]


def _listed(text: str) -> list[str]:
    """Parse a device list. Like the drivers, stop at the first invalid entry, such as -1."""
    entries = (entry.strip() for entry in text.split(","))
    return list(
        takewhile(lambda each: each.isdecimal() or each.startswith(("GPU-", "MIG-")), entries)
    )


def _nvidia() -> list[str]:
    return _open_to_us("/dev/nvidia[0-9]*")


def _open_to_us(pattern: str) -> list[str]:
    return sorted(path for path in glob.glob(pattern) if os.access(path, os.R_OK))


def allow_determinism() -> None:
    """Older versions of PyTorch demand this, and look for it only at their first use of cuBLAS."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def release_cache() -> None:
    """Let other processes have the memory that PyTorch keeps for tensors which have been freed."""
    if is_started():
        sys.modules["torch"].cuda.empty_cache()


def is_started() -> bool:
    """Whether PyTorch has started CUDA in this process, after which no fork can use it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and cuda.is_initialized()


def is_poisoned() -> bool:
    """Whether CUDA is unusable here, as it is for good after a device-side assert."""
    try:
        if is_started():
            sys.modules["torch"].cuda.synchronize()
    except Exception:
        return True
    return False


def is_device_error(error: BaseException) -> bool:
    """Whether a GPU or its driver has raised this, or its cause, other than for lack of memory."""
    torch: Any = sys.modules.get("torch")
    kinds = (
        getattr(torch, "AcceleratorError", ()),
        getattr(getattr(torch, "cuda", 0), "CudaError", ()),
    )
    return any(
        isinstance(each, kinds) and getattr(each, "error_code", None) != _OUT_OF_MEMORY
        for each in (error, error.__cause__)
    )
