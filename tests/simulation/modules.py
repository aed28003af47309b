"""The weights of `replicas` as a PyTorch module, so that its steps go through slots and buckets."""

import time

import torch
from torch import nn

import coordinator.testing
import coordinator.torch
from tests.simulation import replicas


class Net(nn.Module):
    """Each of its three parameters fills one bucket."""

    def __init__(self):
        super().__init__()
        values = torch.tensor(replicas.START[1], dtype=torch.float64)
        self.parts = nn.ParameterList(each.clone() for each in values.chunk(3))
        self.steps, self.drift = (nn.Parameter(torch.zeros(1), False) for _ in range(2))

    def read(self):
        return read(self.state_dict())

    def apply(self, total):
        """What it streams may turn out wrong, and it may be lost at any bucket."""
        program, gradients = replicas.program, torch.from_numpy(total["gradient"]).chunk(3)
        is_wrong = program.noise.random() < 0.2
        for part, gradient in zip(self.parts, gradients, strict=True):
            part.backward(gradient + is_wrong)
            time.sleep(program.noise.choice([0, 0.002]))
            coordinator.testing.point("backward")
        for part, gradient in zip(self.parts, gradients, strict=True):
            part.grad.numpy()[:] = gradient.numpy()


class Magnifying(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        steps, drift, *parts = self.param_groups[0]["params"]
        for part in parts:
            part.copy_(torch.from_numpy(replicas._applied(part.numpy(), part.grad.numpy())))
        steps += 1
        drift += replicas.program.drifts_here()


def read(state):
    return int(state["steps"]), tuple(torch.cat([state[f"parts.{at}"] for at in range(3)]).tolist())


def shift(net, by):
    for part in net.parts:
        part.data += by
    return by


class Handle:
    """It has the script's methods of `replicas.Weights`."""

    def __init__(self, model):
        self.model = model

    async def read(self):
        return read(await self.model.state_dict())

    async def shift(self, by):
        return await self.model.call(lambda net, _: shift(net, by))


async def host(c, replicated):
    options = {"replicated": replicated, "reduction": "sum"}
    return Handle(
        await coordinator.torch.host(c, Net, lambda net: Magnifying(net.parameters()), **options)
    )
