"""One job of 4.2 M parameters, written for each contestant: `jobs NAME FOLDER`. None ever ends.

Each touches FOLDER/full once all its machines take part. `SLOWNESS` stretches a machine's sleeps.
"""

import itertools
import json
import os
import socket
import sys
import time
import zlib
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.benchmarks.machines.setting import HUB, Setting

WIDTH, LAYERS, MAX_RECORDS = 512, 8, 4000
DIGEST_EVERY = 10  # A digest at every step would slow the steps down.
SAVE_SECONDS = 5
PEER_TIMEOUT = timedelta(seconds=3)  # At their defaults, the peers would wait for minutes.


class Net(nn.Module):
    """`tally[i]` is in the loss of record i alone. So the weights show which records they hold."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        linear = (nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.layers = nn.ModuleList([nn.Embedding(4096, WIDTH), *linear])
        self.tally = nn.Parameter(torch.zeros(MAX_RECORDS))

    def forward(self, record, seconds):
        """A third of the time goes to the forward pass, and the rest to the backward pass."""
        pause = seconds * float(os.environ["SLOWNESS"]) / 3 / len(self.layers)
        x = torch.randint(4096, (8,), generator=torch.Generator().manual_seed(record))
        for layer in self.layers:
            time.sleep(pause)
            (x := layer(x)).register_hook(lambda _: time.sleep(2 * pause))
        return x.square().mean() + self.tally[record]


def make_optimizer(net, folder):
    ranks = Setting.load(folder).ranks

    def note_step(*_):
        held, digest = net.tally.detach().nonzero(), 0
        if int(held.max()) // ranks % DIGEST_EVERY == DIGEST_EVERY - 1:
            for parameter in net.parameters():
                digest = zlib.crc32(parameter.detach().numpy(), digest)
        with open(folder / "steps", "a") as file:
            file.write(
                json.dumps([time.monotonic(), len(held), int(held.max()) + 1, digest]) + "\n"
            )

    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    optimizer.register_step_post_hook(note_step)
    return optimizer


def micro_batch(model, records, seconds):
    with model.step() as net:
        net(next(records), seconds).backward()


def ours(folder, setting):
    import coordinator.torch

    ranks, workers = setting.ranks, setting.machines * setting.workers
    cluster = coordinator.ListeningCluster(f"{HUB}:7070", tls=setting.is_encrypted)
    preload = ["torch", "torch._dynamo", "coordinator.torch"]
    with coordinator.Coordinator(
        workers, cluster=cluster, seed=0, threads_per_worker=1, preload=preload
    ) as c:
        c.fetch(c.gang(workers, int))
        model = coordinator.torch.host(
            c,
            Net,
            lambda net: make_optimizer(net, folder),
            replicated=True,
            wire_dtype=torch.bfloat16 if setting.is_narrow else None,
        )
        data = c.dataset(lambda shard: range(shard.index, MAX_RECORDS, ranks), shards=ranks)
        for _ in c.steps(
            *(micro_batch, model, data, setting.micro_batch_seconds),
            accumulate=ranks,
            backups=True,
            checkpoints=c.checkpoints(folder / "checkpoints") if setting.saves else None,
            save_seconds=SAVE_SECONDS,
        ):
            if c.statistics().replicas == setting.machines:
                (folder / "full").touch()


def ddp(folder, setting, saves=False):
    """The step's records are dealt out among however many processes there are."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    dist.init_process_group("gloo", timeout=PEER_TIMEOUT * (3 if saves else 100))
    rank, size, net, first = dist.get_rank(), dist.get_world_size(), Net(), 0
    optimizer = make_optimizer(net, folder)
    if (saved := folder / "checkpoint").exists():
        first, weights, moments = torch.load(saved)
        net.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    shared = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1, init_sync=False)
    if setting.is_narrow:  # Under its own name, DDP would refuse this hook without NCCL.
        shared.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    for step in itertools.count(first):
        optimizer.zero_grad()
        records = range(step * setting.ranks + rank, (step + 1) * setting.ranks, size)
        for record in records:
            with nullcontext() if record == records[-1] else shared.no_sync():
                (shared(record, setting.micro_batch_seconds) * size / setting.ranks).backward()
        optimizer.step()
        if saves and rank == 0:
            torch.save((step + 1, net.state_dict(), optimizer.state_dict()), folder / "draft")
            (folder / "draft").replace(saved)
        if saves and step == first:  # Only now, as the processes take unequally long to start.
            dist.distributed_c10d._set_pg_timeout(PEER_TIMEOUT)
        if size == setting.machines * setting.workers:
            (folder / "full").touch()


def torchrun(folder, setting):
    ddp(folder, setting, saves=True)


def store(folder, setting):
    """torchrun's rendezvous needs this on a machine that stays."""
    _kept = dist.TCPStore(HUB, 29400, is_master=True, wait_for_workers=False)
    time.sleep(10**6)


def torchft(folder, setting):
    """Each machine is a group, with a fixed place in the step's records."""
    from torchft import Manager, ProcessGroupGloo

    net, place, here = Net(), int(os.environ["RANK"]), socket.gethostname()
    optimizer, parameters = make_optimizer(net, folder), list(net.parameters())

    def load(state):
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])

    own_store = dist.TCPStore(here, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(PEER_TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"net": net.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        replica_id=f"group-{here}",
        timeout=PEER_TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=here,
        store_port=own_store.port,
        lighthouse_addr=f"http://{HUB}:29510",
        init_sync=False,
    )
    (folder / f"ready-{place}").touch()
    while len(list(folder.glob("ready-*"))) < setting.machines:
        time.sleep(0.01)
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        for record in range(place, setting.ranks, setting.machines):
            record += manager.current_step() * setting.ranks
            (net(record, setting.micro_batch_seconds) / setting.each).backward()
        flat = torch.cat([each.grad.flatten() for each in parameters])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            parts = flat.split([each.numel() for each in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = part.view_as(parameter)
            optimizer.step()
            if manager.num_participants() == setting.machines:
                (folder / "full").touch()


if __name__ == "__main__":
    from tests.benchmarks.machines import jobs  # Workers then get its functions by name.

    getattr(jobs, sys.argv[1])(Path(sys.argv[2]), Setting.load(Path(sys.argv[2])))
