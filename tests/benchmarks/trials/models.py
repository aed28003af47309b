"""What a step of a hosted module costs, in time and in bytes."""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from tests.benchmarks.stage import check
from tests.benchmarks.trials import Trial
from tests.benchmarks.workloads import timed

RANKS, STEPS, SAMPLES = 4, 50, 6


class Empty(nn.Module):
    """It computes next to nothing, so a step is all overhead."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(1_000_000))

    def forward(self):
        return self.weights.sum()


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=1)


def empty_step(model):
    with model.step() as net:
        net().backward()


def _rates(step, weights, samples):
    rates = []
    for _ in range(1 + samples):
        began = time.perf_counter()
        for _ in range(STEPS):
            step()
        rates.append(STEPS / (time.perf_counter() - began))
    check(weights().eq(-STEPS * len(rates)).all(), "a step was lost or repeated")
    return rates[1:]


def _ddp_rank(rank, store, samples, results):
    def step():
        optimizer.zero_grad()
        ddp().backward()
        optimizer.step()

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    ddp = nn.parallel.DistributedDataParallel(net := Empty())
    optimizer = sgd(net)
    results.put(_rates(step, lambda: net.weights, samples))


class Ddp(Trial):
    def measure(self, workload, is_quick):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"{folder}/store", 1 if is_quick else SAMPLES, results
            torch.multiprocessing.spawn(_ddp_rank, arguments, RANKS)
        return results.get()


def make_layers():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))


def dense_step(model):
    with model.step() as net:
        net(torch.ones(256)).tanh().mean().backward()


def make_table(rows):
    torch.manual_seed(0)
    return nn.Embedding(rows, 32, sparse=True)


def adagrad(net):
    return torch.optim.Adagrad(net.parameters(), lr=0.1)


def table_loss(net, step):
    rows = torch.randint(net.num_embeddings, (700,), generator=torch.Generator().manual_seed(step))
    return net(rows).square().sum()


def sparse_step(model):
    import coordinator

    with model.step() as net:
        table_loss(net, coordinator.current().step).backward()


def make_adapted(mib):
    """An adapter on a frozen table, of which a step reads one row whatever its size."""
    return nn.Sequential(nn.Embedding(1024 * mib, 256).requires_grad_(False), nn.Linear(256, 8))


def adapter_step(model):
    with model.step() as net:
        net(torch.tensor(0)).sum().backward()


class Hosted(Trial):
    def measure(self, workload, is_quick):
        kind, _, size = workload.partition("-")
        if kind == "empty":
            return self._empty(1 if is_quick else SAMPLES)
        if kind == "frozen":
            return self._frozen(int(size), 1 if is_quick else SAMPLES)
        return [{"shards": self._shards, "table": self._table}[kind](int(size))]

    def _empty(self, samples):
        import coordinator.torch

        with coordinator.Coordinator(RANKS, threads_per_worker=1, preload=["torch"]) as c:
            model = coordinator.torch.host(c, Empty, sgd)
            c.fetch(c.gang(RANKS, int))
            loop = c.steps(empty_step, model, accumulate=RANKS)
            return _rates(partial(next, loop), lambda: model.state_dict()["weights"], samples)

    def _frozen(self, mib, samples):
        import coordinator.torch

        with coordinator.Coordinator(1, threads_per_worker=1, preload=["torch"]) as c:
            loop = c.steps(adapter_step, coordinator.torch.host(c, partial(make_adapted, mib), sgd))
            return [timed(next, loop)[0] for _ in range(STEPS * (1 + samples))][STEPS:]

    def _shards(self, shards):
        with _over_tcp(make_layers, sgd, shards) as (c, model):
            return _busiest_servers_bytes(c, c.steps(dense_step, model, accumulate=2))

    def _table(self, rows):
        with _over_tcp(partial(make_table, rows), adagrad, 1) as (c, model):
            traffic = _busiest_servers_bytes(c, c.steps(sparse_step, model))
            trained, steps = model.state_dict()["weight"], c.global_step
        optimizer = adagrad(plain := make_table(rows))
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            table_loss(plain, step).backward()
            optimizer.step()
        check(torch.equal(trained, plain.weight), "the table differs from a plain loop's")
        return traffic


@contextmanager
def _over_tcp(module, optimizer, shards):
    import coordinator.torch
    from tests.support import COMMAND

    token = secrets.token_hex()
    cluster = coordinator.ListeningCluster("127.0.0.1:0", token=token, tls=False)
    with ExitStack() as host, coordinator.Coordinator(cluster=cluster, preload=["torch"]) as c:
        command = [*COMMAND, "worker", "--workers=2", "--tls=off", f"--connect={cluster.address}"]
        host.enter_context(subprocess.Popen(command, env=os.environ | {"COORDINATOR_TOKEN": token}))
        model = coordinator.torch.host(c, module, optimizer, shards=shards)
        c.fetch(c.gang(2, int))
        yield c, model


def _busiest_servers_bytes(c, loop, steps=20):
    from tests.support import tcp_bytes

    next(loop)
    before = {server.pid: tcp_bytes(server.pid) for server in c.statistics().servers}
    for _ in range(steps):
        next(loop)
    return max(tcp_bytes(pid) - earlier for pid, earlier in before.items()) / steps
