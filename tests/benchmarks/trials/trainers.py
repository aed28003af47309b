"""One training job, written for each contestant: `trainers NAME FOLDER`. None ever ends.

Each worker leaves its pid in FOLDER, and each applied step adds a line to FOLDER/steps.
"""

import itertools
import os
import sys
import time
import zlib
from datetime import timedelta
from pathlib import Path

RANKS, ACCELERATOR_SECONDS, MAX_RECORDS = 4, 0.2, 4096
DIGEST_EVERY = 10  # A digest at every step would slow the steps down.


def announce(folder, rank):
    (folder / f"draft-{rank}").write_text(str(os.getpid()))
    (folder / f"draft-{rank}").replace(folder / f"pid-{rank}")


def make_net():
    """`tally[i]` is in the loss of record i alone. So the weights show which records they hold."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    net.tally = nn.Parameter(torch.zeros(MAX_RECORDS))
    return net


def make_optimizer(net):
    import torch

    return torch.optim.AdamW(net.parameters(), lr=1e-3)


def make_loss(net, record):
    import torch

    x = torch.randn(8, 512, generator=torch.Generator().manual_seed(record))
    time.sleep(ACCELERATOR_SECONDS)
    return (net(x) - x).square().mean() + net.tally[record]


def note_step(folder, net):
    held = net.tally.detach().nonzero()
    digest = 0
    if (int(held.max()) // RANKS) % DIGEST_EVERY == 0:
        for parameter in net.parameters():
            digest = zlib.crc32(parameter.detach().numpy(), digest)
    with open(folder / "steps", "a") as file:
        file.write(f"{time.monotonic()} {len(held)} {int(held.max()) + 1} {digest}\n")


def micro_batch(model, records):
    with model.step() as net:
        make_loss(net, next(records)).backward()


def steps(folder, preload=("torch", "torch._dynamo", "coordinator.torch")):
    import coordinator.torch

    def set_up(worker):
        announce(folder, worker.index)

    with coordinator.Coordinator(
        RANKS, seed=0, threads_per_worker=1, preload=preload, setup=set_up
    ) as c:
        model = coordinator.torch.host(c, make_net, make_optimizer)
        data = c.dataset(lambda shard: range(shard.index, MAX_RECORDS, RANKS), shards=RANKS)
        c.fetch(c.gang(RANKS, int))
        for _ in c.steps(micro_batch, model, data, accumulate=RANKS):
            model.call(lambda net, _: note_step(folder, net))


def steps_cold(folder):
    steps(folder, preload=())


def torchrun(folder):
    announce(folder, rank := int(os.environ["RANK"]))
    import torch

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, record):
            return make_loss(self.net, record)

    torch.distributed.init_process_group("gloo")
    net, first = make_net(), 0
    optimizer = make_optimizer(net)
    if (saved := folder / "checkpoint").exists():
        first, weights, moments = torch.load(saved)
        net.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    loss = torch.nn.parallel.DistributedDataParallel(Loss(), find_unused_parameters=True)
    for step in itertools.count(first):
        optimizer.zero_grad()
        loss(step * RANKS + rank).backward()
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, net.state_dict(), optimizer.state_dict()), folder / "draft")
            (folder / "draft").replace(saved)
            note_step(folder, net)


def torchft(folder):
    announce(folder, group := int(os.environ["GROUP"]))
    import torch
    from torchft import Manager, ProcessGroupGloo

    net, limit = make_net(), timedelta(seconds=2)
    optimizer, parameters = make_optimizer(net), list(net.parameters())

    def load(state):
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])

    manager = Manager(
        pg=ProcessGroupGloo(limit),
        load_state_dict=load,
        state_dict=lambda: {"net": net.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        replica_id=f"group-{group}",
        timeout=limit,
        hostname="127.0.0.1",
        init_sync=False,
    )
    (folder / f"ready-{group}").touch()
    while len(list(folder.glob("ready-*"))) < RANKS:
        time.sleep(0.01)
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        make_loss(net, manager.current_step() * RANKS + group).backward()
        flat = torch.cat([each.grad.flatten() for each in parameters])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            parts = flat.split([each.numel() for each in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = part.view_as(parameter)
            optimizer.step()
            if manager.participating_rank() == 0:
                note_step(folder, net)


if __name__ == "__main__":
    from tests.benchmarks.trials import trainers  # Workers then get its functions by name.

    getattr(trainers, sys.argv[1])(Path(sys.argv[2]))
