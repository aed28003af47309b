"""DiLoCo beside synchronous steps: the same tokens, and a small fraction of the traffic.

    python examples/diloco.py

A small network learns the next byte of Python's help topics. Its workers and its server talk over
TCP, as they would between machines, and the traffic is what the loopback interface has counted.
The method is that of "DiLoCo: Distributed Low-Communication Training" (arXiv 2311.08105).
"""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pydoc_data.topics import topics

import psutil
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import coordinator
import coordinator.torch

CONTEXT, BATCH, ACCUMULATE, INNER_STEPS, OUTER_STEPS = 12, 128, 2, 30, 30


def make_net():
    return nn.Sequential(
        *(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256)),
        *(nn.GELU(), nn.Linear(256, 256)),
    )


def adamw(net):
    return torch.optim.AdamW(net.parameters(), lr=2e-3)


def nesterov(net):
    return torch.optim.SGD(net.parameters(), lr=0.7, momentum=0.9, nesterov=True)


def loss_of(net, windows):
    return cross_entropy(net(windows[:, :-1]), windows[:, -1])


def batches(text, shard):
    windows, rng = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(shard.index)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=rng)].long()


def synchronous(model, data):
    with model.step() as net:
        loss_of(net, next(data)).backward()


def local(model, data):
    with model.local_steps() as net:
        optimizer = adamw(net)  # A closure keeps nothing, so this starts afresh each time.
        for _ in range(INNER_STEPS):
            optimizer.zero_grad()
            loss_of(net, next(data)).backward()
            optimizer.step()


def train(text, held_out, micro_batch, optimizer, steps):
    """Returns the held-out loss, and the bytes that training has moved."""
    token = secrets.token_hex()
    cluster = coordinator.ListeningCluster("127.0.0.1:0", token=token)
    with (
        ExitStack() as hosts,
        coordinator.Coordinator(2, cluster=cluster, seed=0, threads_per_worker=1) as c,
    ):
        for role in (["server"], ["worker", "--workers=2", "--no-servers"]):
            command = [sys.executable, "-m", "coordinator", *role, f"--connect={cluster.address}"]
            env = os.environ | {"COORDINATOR_TOKEN": token}
            hosts.enter_context(subprocess.Popen(command, env=env))
        model, net = coordinator.torch.host(c, make_net, optimizer), make_net()
        data = c.dataset(lambda shard: batches(text, shard), shards=ACCUMULATE)
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        for _ in c.steps(micro_batch, model, data, accumulate=ACCUMULATE, stop=steps):
            pass
        traffic = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        net.load_state_dict(model.state_dict())
    return loss_of(net, held_out.unfold(0, CONTEXT + 1, 1).long()).item(), traffic


def main():
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    parts = text[:-20_000].clone(), text[-20_000:]
    plain = train(*parts, synchronous, adamw, OUTER_STEPS * INNER_STEPS)
    diloco = train(*parts, local, nesterov, OUTER_STEPS)
    for name, (loss, traffic) in {"Synchronous": plain, "DiLoCo": diloco}.items():
        print(f"{name}: held-out loss {loss:.3f}, traffic {traffic / 2**20:,.0f} MiB")
    print(f"DiLoCo moved {plain[1] / diloco[1]:.0f} times fewer bytes")
    return plain[1] >= 20 * diloco[1] and diloco[0] < 1.15 * plain[0]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
