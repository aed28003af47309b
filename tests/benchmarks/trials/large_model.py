"""What a step of 100 M parameters costs a replica's server, alone and beside a second one."""

import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import nn

from tests.benchmarks.stage import check
from tests.benchmarks.trials import Trial

LAYERS, WIDTH, RANKS, WARM_UP, SAMPLES = 24, 2048, 8, 2, 5
GRADIENT_BYTES = 4 * LAYERS * WIDTH**2
SETTINGS = {"threads_per_worker": 1, "preload": ["torch._dynamo", "coordinator.torch"]}
STATE = 3  # The weights and AdamW's two moments are each as large as a gradient.


def make_net():
    return nn.ParameterList(torch.zeros(WIDTH, WIDTH) for _ in range(LAYERS))


def make_optimizer(net):
    return torch.optim.AdamW(net.parameters(), fused=True)


def micro_batch(model):
    with model.step() as net:
        sum(each.sum() for each in net).backward()


class Bare(Trial):
    """The least that any server must do. It adds in place, and allocates nothing."""

    def measure(self, workload, is_quick):
        torch.set_num_threads(1)
        optimizer, arrived, seconds = make_optimizer(net := make_net()), make_net(), []
        for parameter in net:
            parameter.grad = torch.ones_like(parameter)
        for _ in range(WARM_UP + (1 if is_quick else SAMPLES)):
            began = time.process_time()
            for _ in range(RANKS - 1):
                for parameter, gradient in zip(net, arrived, strict=True):
                    parameter.grad += gradient.detach()
            optimizer.step()
            seconds.append(time.process_time() - began)
        return seconds[WARM_UP:]


class Server(Trial):
    def measure(self, workload, is_quick):
        samples = 1 if is_quick else SAMPLES
        return _exchange(samples) if workload == "exchange" else _figures(samples)[workload]


def _exchange(samples):
    """Two hosts on loopback have one micro-batch each."""
    import coordinator.torch
    from tests.benchmarks.contestants.ours_elsewhere import on_loopback

    with (
        on_loopback(hosts=2, workers=1) as (cluster, start_hosts),
        coordinator.Coordinator(2, cluster=cluster, **SETTINGS) as c,
    ):
        start_hosts()
        c.fetch(c.gang(2, int))
        model = coordinator.torch.host(c, make_net, make_optimizer, replicated=True)
        server = psutil.Process(c.statistics().servers[0].pid)
        loop = c.steps(micro_batch, model, accumulate=2, stop=WARM_UP + samples, backups=False)
        used = [sum(server.cpu_times()[:2]) for _ in loop]
        check(c.statistics().replicas == 2, "a replica was lost")
    return [later - earlier for earlier, later in itertools.pairwise(used[WARM_UP - 1 :])]


@functools.cache
def _figures(samples):
    import coordinator.torch

    with coordinator.Coordinator(1, **SETTINGS) as c:
        c.variable(0, replicated=True)
        server = psutil.Process(c.statistics().servers[0].pid)
        before, seconds = server.memory_info().rss, []
        model = coordinator.torch.host(c, make_net, make_optimizer, replicated=True)
        loop, peak = c.steps(micro_batch, model, accumulate=RANKS), before
        with ThreadPoolExecutor() as threads:
            for _ in range(WARM_UP + samples):
                began, step = sum(server.cpu_times()[:2]), threads.submit(next, loop)
                while not step.done():
                    peak = max(peak, server.memory_info().rss)
                    time.sleep(0.002)
                step.result()
                seconds.append(sum(server.cpu_times()[:2]) - began)
        check(model.steps() == len(seconds), "a step was lost or repeated")
    return {"time": seconds[WARM_UP:], "gradients": [(peak - before) / GRADIENT_BYTES - STATE]}
