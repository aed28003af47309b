"""A small job, as a hosted model and as the plain loop that it must agree with."""

from functools import partial

import torch
from torch import nn

import coordinator
import coordinator.torch
from tests.gpu.devices import DEVICE, OPTIONS

WIDTH = 64

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def momentum(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def learn(net, step, rank):
    draw = torch.Generator().manual_seed(100 * step + rank)
    net(torch.randn(4, WIDTH, generator=draw).to(DEVICE)).square().mean().backward()


def host(c, build=make_net, optimizer=momentum, **options):
    return coordinator.torch.host(c, build, optimizer, **OPTIONS | options)


def micro_batch(model, first, learn, look):
    me = coordinator.current()
    with model.step() as net:
        learn(net, me.step - first, me.rank)
        return look(net)


def train(c, model, steps=3, learn=learn, look=lambda _: None, done=0, **options):
    """Returns what `look` has seen in each block."""
    first, stop = c.global_step - done, c.global_step + steps
    loop = c.steps(micro_batch, model, first, learn, look, stop=stop, **options)
    return [value for step in loop for value in step.values]


def plain(build=make_net, optimizer=momentum, steps=3, learn=learn, accumulate=1):
    """Its gradients are added up in the order of the rank tree."""
    optimizer = optimizer(net := build().to(DEVICE))

    def total(step, first, width):
        if width == 1:
            net.zero_grad()
            learn(net, step, first)
            return [each.grad for each in net.parameters()]
        halves = [total(step, at, width // 2) for at in (first, first + width // 2)]
        return [*map(torch.add, *halves)]

    for step in range(1, steps + 1):
        for each, gradient in zip(net.parameters(), total(step, 0, accumulate), strict=True):
            each.grad = gradient / accumulate
        optimizer.step()
    return net.state_dict()
