"""Hosting a PyTorch module, so that a step is the usual forward and backward in one block."""

from coordinator.extras import require

require("torch", __name__, "torch", "numpy")

from coordinator.torch.model import Model, host  # noqa: E402

__all__ = ["Model", "host"]
