"""The jobs of `tests.benchmarks.jobs`, each with clipping and fused AdamW, in three kinds of loop.

A workload is `JOB/MICRO-BATCHES/FIGURE`. Each run has a process of its own, forked from one that
has imported the libraries and never started CUDA.
"""

import functools
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import torch

import coordinator
import coordinator.torch
from tests.benchmarks import jobs
from tests.benchmarks.contestants.ours_elsewhere import on_loopback
from tests.benchmarks.stage import check
from tests.benchmarks.trials import Trial

WARM_UP, MIN_STEPS, MAX_STEPS, SECONDS = 2, 3, 60, 6
MODELS = [f"transformers.models.{each}.modeling_{each}" for each in ("gpt2", "llama", "resnet")]
PRELOAD = [jobs.__name__, __name__, "peft", *MODELS, "coordinator.torch"]


class Clock:
    def __init__(self, is_quick):
        self._times, self._is_quick = [], is_quick

    @property
    def gaps(self):
        return [b - a for a, b in itertools.pairwise(self._times[WARM_UP - 1 :])]

    def has_enough(self):
        self._times.append(time.monotonic())
        count = len(self.gaps)
        is_long = count >= MAX_STEPS or (count >= MIN_STEPS and sum(self.gaps) > SECONDS)
        return is_long or (bool(self._is_quick) and count > 0)


def device_of(job):
    return "cpu" if job in ("wide", "deep") else jobs.DEVICE


def host_bytes():
    """Of this process and all below it. Shared pages count once."""
    total = 0
    for process in (me := psutil.Process(), *me.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def device_bytes():
    """Of all processes on the GPU."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def use_our_kernels(job):
    if device_of(job) == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False


def step(job, net, optimizer, numbers, accumulate, syncing=lambda _: nullcontext()):
    for number in numbers:
        with syncing(number):
            (loss := jobs.loss(job, net, number) / accumulate).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def plain(job, accumulate, is_quick):
    use_our_kernels(job)
    clock, net = Clock(is_quick), jobs.build(job).to(device_of(job))
    optimizer = jobs.optimizer(net)
    for first in itertools.count(0, accumulate):
        step(job, net, optimizer, range(first, first + accumulate), accumulate)
        if clock.has_enough():
            gradient = sum(each.nbytes for each in net.parameters() if each.requires_grad)
            used = device_bytes() if device_of(job) == "cuda" else host_bytes()
            return {"step": clock.gaps, "device": used, "gradient": gradient}


def micro_batch(model, job, accumulate):
    me = coordinator.current()
    with model.step() as net:
        (loss := jobs.loss(job, net, (me.step - 1) * accumulate + me.rank)).backward()
    return loss.item(), os.getpid()


def ours(job, accumulate, is_quick):
    clock, gpus = Clock(is_quick), 1 if device_of(job) == "cuda" else None
    with coordinator.Coordinator(1, gpus_per_worker=gpus, seed=0, preload=PRELOAD) as c:
        model = host(c, job)
        loop = c.steps(micro_batch, model, job, accumulate, accumulate=accumulate)
        last = next(each for each in loop if clock.has_enough())
        figures = {"step": clock.gaps, "host": [host_bytes()], "stall": []}
        figures["device"] = c.schedule(device_bytes).fetch() if gpus else figures["host"][0]
        for _ in range(0 if accumulate > 4 else 1 if is_quick else 3):
            os.kill(last.values[0][1], signal.SIGKILL)
            began, _, last = time.monotonic(), next(loop), next(loop)
            figures["stall"].append(time.monotonic() - began - 2 * statistics.median(clock.gaps))
        check(model.steps() == last.number, "a step was lost or repeated")
    return figures


def host(c, job, **options):
    make, options["device"] = functools.partial(jobs.build, job), device_of(job)
    return coordinator.torch.host(c, make, jobs.optimizer, clip_norm=1.0, **options)


def on_two_hosts(job, accumulate, is_quick, counts_reads=False):
    settings = {"seed": 0, "threads_per_worker": 1, "preload": PRELOAD}
    settings["server_setup"] = Reads.begin if counts_reads else None
    with (
        on_loopback(hosts=2, workers=1) as (cluster, start_hosts),
        coordinator.Coordinator(2, cluster=cluster, **settings) as c,
    ):
        start_hosts()
        c.fetch(c.gang(2, int))
        clock, model = Clock(is_quick), host(c, job, replicated=True)
        reads = c.host(Reads, replicated=True) if counts_reads else None
        loop = c.steps(micro_batch, model, job, accumulate, accumulate=accumulate, backups=False)
        counts = [
            reads and reads.count()
            for _ in itertools.takewhile(lambda _: not clock.has_enough(), loop)
        ]
        check(c.statistics().replicas == 2, "a replica was lost")
    return [b - a for a, b in itertools.pairwise(counts)] if counts_reads else clock.gaps


class Reads:
    """Counts a server's calls that would wait for a GPU, apart from those that send chunks."""

    NAMES = frozenset({"cpu", "item", "tolist", "equal", "__bool__", "__float__", "__int__"})
    total = 0

    @classmethod
    def begin(cls):
        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if getattr(func, "__name__", "") in cls.NAMES:
                    cls.total += sys._getframe(1).f_code.co_name != "as_block"
                return func(*args, **kwargs or {})

        Counting().__enter__()

    @coordinator.read_only
    def count(self):
        return type(self).total


def under_torchrun(folder, job, accumulate, figure, is_quick):
    """Runs in each of torchrun's processes. For a stall, it saves at its last step and dies."""
    import torch.distributed as dist

    use_our_kernels(job)
    dist.init_process_group("gloo")
    clock, net, accumulate = Clock(is_quick), jobs.build(job).to(device_of(job)), int(accumulate)
    optimizer, saved = jobs.optimizer(net), Path(folder, "checkpoint")
    rank, size = dist.get_rank(), dist.get_world_size()
    if before := torch.load(saved) if saved.exists() else None:
        net.load_state_dict(before["net"])
        optimizer.load_state_dict(before["optimizer"])
    shared = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    for first in itertools.count(0, accumulate):
        numbers = range(first + rank, first + accumulate, size)
        syncing = lambda at, last=numbers[-1]: nullcontext() if at == last else shared.no_sync()  # noqa: E731
        step(job, shared, optimizer, numbers, len(numbers), syncing)
        if before:
            killed_at, usual = json.loads(Path(folder, "killed").read_text())
            return Path(folder, "figures").write_text(str([time.monotonic() - killed_at - usual]))
        dist.broadcast(has_enough := torch.tensor(clock.has_enough()), 0)
        if has_enough and figure == "stall":
            torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, saved)
            Path(folder, "killed").write_text(
                str([time.monotonic(), statistics.median(clock.gaps)])
            )
            os.kill(os.getpid(), signal.SIGKILL)
        if has_enough:
            return rank or Path(folder, "figures").write_text(str(clock.gaps))


@functools.cache
def run(function, *arguments):
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(PRELOAD)
    with ProcessPoolExecutor(1, context) as apart:
        return apart.submit(function, *arguments).result()


class Plain(Trial):
    def measure(self, workload, is_quick):
        job, accumulate, figure = workload.split("/")
        return run(plain, job, int(accumulate), is_quick)[figure]


class Ours(Trial):
    def measure(self, workload, is_quick):
        job, accumulate, figure = workload.split("/")
        arguments = job, int(accumulate), is_quick
        if figure in ("hosts", "reads"):
            return run(on_two_hosts, *arguments, figure == "reads")
        if figure != "extra":
            return run(ours, *arguments)[figure]
        mine, theirs = run(ours, *arguments), run(plain, *arguments)
        return [max(mine["device"] - theirs["device"] - 2**30, 0) / theirs["gradient"]]


class Torchrun(Trial):
    def measure(self, workload, is_quick):
        job, accumulate, figure = workload.split("/")
        options = "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"
        env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "torch.distributed.run", *options]
            command += [f"--nproc-per-node={2 if figure == 'hosts' else 1}", "-m", __name__]
            command += [folder, job, accumulate, figure, "quick" * is_quick]
            subprocess.run(command, env=os.environ | env, check=True)
            return json.loads(Path(folder, "figures").read_text())


if __name__ == "__main__":
    under_torchrun(*sys.argv[1:])
