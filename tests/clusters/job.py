"""A job of 4.2 M parameters, in which sleeps stand in for a GPU's work."""

import hashlib
import time

import torch
from torch import nn

import coordinator
import coordinator.torch

WIDTH, LAYERS, ACCUMULATE = 512, 8, 4


def make_net():
    return nn.Sequential(
        nn.Embedding(4096, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    )


def adamw(net):
    return torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)


def muon(net):
    """One round of its iteration, which is in bfloat16 and very slow on most CPUs."""
    matrices = [each for each in net[-2:].parameters() if each.ndim == 2]
    return torch.optim.Muon(matrices, lr=1e-3, ns_steps=1)


def micro_batch(model, seconds):
    """A third of the time goes to the forward pass, and the rest to the backward pass."""
    x = torch.from_numpy(coordinator.current().rng.integers(4096, size=8))
    with model.step() as net:
        for layer in net:
            time.sleep(seconds / 3 / len(net))
            x = layer(x)
            x.register_hook(lambda _: time.sleep(2 * seconds / 3 / len(net)))
        (loss := x.square().mean()).backward()
    return loss.item()


def digest(model):
    tensors = model.state_dict().values()
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
