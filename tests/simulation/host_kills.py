"""Real hosts, killed again and again while a replicated model trains on them."""

import os
from dataclasses import dataclass

import numpy as np

import coordinator
from coordinator.cli.saboteur import Saboteur
from tests.simulation.training import in_tree_order

HOSTS, RANKS, SIZE = 3, 5, 100_000  # Each parameter fills more than one bucket.
START = np.linspace(0, 1, 2 * SIZE)
KILL_SECONDS = 3  # A new host takes about this long to import PyTorch.


def make_net():
    import torch

    return torch.nn.ParameterList(map(torch.tensor, np.split(START, 2)))


def applied(values, gradient):
    return (values + 1e6 * gradient) % 1  # This magnifies the last bits.


def make_optimizer(net):
    import torch

    def magnify(*_):
        for each in net:
            each.data.numpy()[:] = applied(each.data.numpy(), each.grad.numpy())

    (optimizer := torch.optim.SGD(net.parameters(), lr=0)).register_step_post_hook(magnify)
    return optimizer


def micro_batch(model):
    noise = int.from_bytes(os.urandom(4))  # No two attempts are alike.
    with model.step() as net:
        for each in net:
            each.backward(each.detach() / (noise + 1))
    return noise


@dataclass
class Outcome:
    kills: int
    steps: int


def kill_hosts(kills, seed=0):
    """The script follows the training by itself, from the noise that each step has yielded."""
    from coordinator.torch import host

    saboteur, expected, steps = Saboteur(KILL_SECONDS, 0, ["kill"], seed, HOSTS), START, 0
    settings = {"threads_per_worker": 1, "preload": ["torch._dynamo", "coordinator.torch"]}
    with saboteur, coordinator.Coordinator(HOSTS, **settings) as c:
        model = host(c, make_net, make_optimizer, replicated=True, reduction="sum")
        for steps, step in enumerate(c.steps(micro_batch, model, accumulate=RANKS), 1):
            assert step.number == steps
            expected = applied(expected, in_tree_order([expected / (it + 1) for it in step.values]))
            found = np.concatenate([each.numpy() for each in model.state_dict().values()])
            assert found.tobytes() == expected.tobytes(), f"after step {steps}"
            if saboteur.done["kill"] >= kills:
                break
    return Outcome(saboteur.done["kill"], steps)
