"""A PyTorch CNN with BatchNorm, trained on the digits by two workers, one of which is killed.

    python examples/torch_cnn.py

It must come within one point of the same network trained in a plain loop.
"""

import os
import signal
import sys
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import coordinator
import coordinator.torch

EPOCHS, SHARDS, BATCHES = 15, 4, 44


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10)),
    )


def make_optimizer(net):
    return torch.optim.AdamW(net.parameters(), lr=0.005)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * BATCHES)


def batches(x, y, count, seed):
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    return [(x[rows], y[rows]) for rows in order.tensor_split(count)]


def shard_of(x, y, shard):
    mine = slice(shard.index, None, shard.count)
    return enumerate(batches(x[mine], y[mine], BATCHES // shard.count, shard.seed))


def step(model, data):
    number, (x, y) = next(data)
    with model.step() as net:  # this worker's module, with the server's current weights
        loss = cross_entropy(net(x), y, label_smoothing=0.1)
        loss.backward()
    # The server has stepped. The retry of this closure will not make it step again.
    if (data.shard.epoch, data.shard.index, number, coordinator.current().attempt) == (3, 0, 5, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    return loss.item()


def train_on_workers(x, y):
    with coordinator.Coordinator(workers=2, preload=["torch"], seed=0) as c:
        model = coordinator.torch.host(c, make_net, make_optimizer, make_scheduler)
        data = c.dataset(partial(shard_of, x, y), shards=SHARDS)
        for epoch in range(EPOCHS):
            losses = c.epoch(step, model, data)
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
        net = make_net()
        net.load_state_dict(model.state_dict())
        return net, model.steps(), c.statistics().workers_lost


def train_serially(x, y):
    net = make_net()
    scheduler = make_scheduler(optimizer := make_optimizer(net))
    for epoch in range(EPOCHS):
        for images, labels in batches(x, y, BATCHES, epoch):
            optimizer.zero_grad()
            cross_entropy(net(images), labels, label_smoothing=0.1).backward()
            optimizer.step()
            scheduler.step()
    return net


def main():
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32").reshape(-1, 1, 8, 8)
    x, x_test, y, y_test = map(torch.tensor, train_test_split(x, y, random_state=0, stratify=y))

    def accuracy(net):
        return (net.eval()(x_test).argmax(1) == y_test).float().mean().item()

    torch.set_num_threads(1)  # threads only slow a network this small
    net, steps, lost = train_on_workers(x, y)
    ours, serial = accuracy(net), accuracy(train_serially(x, y))
    print(f"Accuracy {ours:.1%} (serial {serial:.1%}); {steps} steps; workers lost: {lost}")
    is_exact = steps == net[1].num_batches_tracked == EPOCHS * BATCHES
    return serial > 0.97 and ours >= serial - 0.01 and is_exact and lost == 1


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
