"""Which device each process computes on. The GPUs are for the workers, so the script has none."""

import inspect
import os
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch import nn
from transformers.utils.import_utils import enable_tf32

HOST = torch.device("cpu")


class Arithmetic(NamedTuple):
    """PyTorch's settings that hold for a whole process, and change what it computes."""

    dtype: torch.dtype
    tf32: bool | None
    matmul: str
    is_deterministic: bool

    @classmethod
    def of_script(cls, args: Any) -> "Arithmetic":
        """The arguments turn TF32 on only in a process that has a GPU, which the script may not."""
        tf32 = True if args.tf32 is None and args.torch_compile else args.tf32
        matmul = "highest"
        with suppress(RuntimeError):  # PyTorch refuses to say once its newer switch has been used.
            matmul = torch.get_float32_matmul_precision()
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return cls(torch.get_default_dtype(), tf32, matmul, is_deterministic)

    def adopt(self, device: torch.device) -> None:
        torch.set_default_dtype(self.dtype)
        if device != HOST and self.tf32 is not None:
            inspect.unwrap(enable_tf32)(self.tf32)  # Its cache would skip a second call.
        elif self.matmul != "highest":
            torch.set_float32_matmul_precision(self.matmul)
        if self.is_deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)


def of_worker(insists: bool) -> str:
    """Accelerate's own variable can name a device other than a GPU."""
    has_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")[:1] not in ("", "-")
    if insists and has_gpu and not torch.cuda.is_available():
        raise RuntimeError(
            f"this worker was given a GPU, but PyTorch {torch.__version__} cannot use it. Install "
            "a build for CUDA on the hosts, or set `use_cpu=True`."
        )
    return "cuda" if torch.cuda.is_available() else os.environ.get("ACCELERATE_TORCH_DEVICE", "cpu")


def keep_script_on_host(args: Any) -> None:
    """A Trainer that sees several GPUs would also multiply its batch, and use `DataParallel`."""
    _ = args.device  # The first look at this counts the GPUs, and resets Accelerate.
    vars(args).update(_setup_devices=HOST, _n_gpu=0)
    tell_accelerate(HOST)


def tell_accelerate(device: torch.device) -> PartialState:
    (state := PartialState()).device = device
    if shared := AcceleratorState._shared_state:  # noqa: SLF001
        shared["device"] = device
    return state


def move_to_host(model: nn.Module) -> None:
    """Free the GPU of a model that was loaded there, since a worker will need it."""
    places = {str(each) for each in (getattr(model, "hf_device_map", None) or {}).values()}
    if len(places) > 1 or "disk" in places:
        raise ValueError(
            f"the model's `device_map` spreads it over {sorted(places)}, but each worker needs the "
            "whole model on one device. Load it with `device_map='cpu'`, or use transformers' own "
            "Trainer for a model that does not fit."
        )
    if any(each.device != HOST for each in (*model.parameters(), *model.buffers())):
        nn.Module.to(model, HOST)  # The `to` of transformers refuses a quantized model.
        for layer in model.modules():
            vars(layer).pop("hf_device_map", None)
        torch.cuda.empty_cache()
