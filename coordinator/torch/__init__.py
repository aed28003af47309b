"""Hosting a PyTorch module, so that a step is the usual forward and backward in one block."""

from coordinator.torch.model import Model, host

__all__ = ["Model", "host"]
