"""Replicated training on four machines with 400 Mbit/s links, which vanish without a word.

Each run must yield every step once, and end with the weights of a calm run on one server.
"""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import coordinator
from tests.clusters.machines import ADDRESS
from tests.hosts import TOKEN
from tests.support import wait_until

pytestmark = [pytest.mark.alone, pytest.mark.timeout(900)]

SETTINGS = {"seed": 0, "threads_per_worker": 1}


class Run:
    """A loop of steps that a test advances, and the machines that it runs on."""

    def __init__(self, start, machine, caplog):
        self._start, self._machine, self._caplog = start, machine, caplog
        self.machines, self.steps = [], []

    def open(self, host, micro_batch, *arguments, preload=("torch",), accumulate=4, **options):
        cluster = coordinator.ListeningCluster(ADDRESS, token=TOKEN)
        self.c = c = self._start(4, cluster=cluster, preload=preload, **SETTINGS)
        self.add(4)
        wait_until(lambda: self.seen("host_joined") == 4)
        self.model = host(c, replicated=True)
        if "checkpoints" in options:
            options["checkpoints"] = c.checkpoints(options["checkpoints"])
        self._loop = c.steps(micro_batch, self.model, *arguments, accumulate=accumulate, **options)
        self._calm = host, micro_batch, accumulate, preload
        self.train_until(lambda: len(self.steps) >= 2 and self.replicas() == self.names())

    def add(self, count):
        self.machines += [self._machine("worker --workers=1", "400mbit") for _ in range(count)]

    def preempt(self, machines, *, replaces=True):
        for each in machines:
            each.preempt()
            self.machines.remove(each)
        self.add(len(machines) * replaces)

    def names(self):
        return {each.name for each in self.machines}

    def replicas(self, state="replica"):
        return {each.host for each in self.c.statistics().servers if each.state == state}

    def seen(self, event):
        return sum(getattr(each, "event", None) == event for each in self._caplog.records)

    def train_until(self, condition):
        self.steps.append(next(self._loop).number)
        while not condition():
            self.steps.append(next(self._loop).number)

    def recover(self):
        self.train_until(lambda: self.replicas() == self.names())

    def check(self, digest, *arguments, may_repeat=False):
        self.train_until(lambda: True)
        found, last = digest(self.model), self.steps[-1]
        assert may_repeat or self.steps == [*range(1, last + 1)]
        self._loop.close()
        self.c.close()
        host, micro_batch, accumulate, preload = self._calm
        c = self._start(1, preload=preload, **SETTINGS)
        model = host(c, replicated=False)
        list(c.steps(micro_batch, model, *arguments, accumulate=accumulate, stop=last))
        assert found == digest(model)
        print(f"{last} steps, with {self.seen('host_lost')} hosts lost")


@pytest.fixture
def run(start, machine, caplog):
    caplog.set_level(logging.INFO, "coordinator")
    return Run(start, machine, caplog)


@pytest.fixture
def job(torch):
    from tests.clusters import job

    return job


def open_job(run, job, optimizer="adamw", **options):
    def host(c, replicated):
        make = job.make_net, getattr(job, optimizer)
        return coordinator.torch.host(c, *make, replicated=replicated)

    run.open(host, job.micro_batch, 0.6, **options)


def lose_every_first_machine(run):
    first = list(run.machines)
    for pair in (first[:2], first[2:]):
        run.preempt(pair)
        run.recover()


@pytest.mark.release
def test_a_machine_is_replaced_every_fifteen_seconds(run, job):
    """On a crowded machine the last kill may have to wait, until some newcomer has caught up."""
    open_job(run, job)
    began = time.monotonic()
    for nth, victim in enumerate(list(run.machines)):
        run.train_until(
            lambda nth=nth, victim=victim: (
                time.monotonic() - began >= 15 * nth and run.replicas() - {victim.name}
            )
        )
        print(f"a machine goes after {time.monotonic() - began:.1f} s")
        run.preempt([victim])
    run.recover()
    run.check(job.digest, 0)


def test_three_of_four_go_at_once_and_later_three_again(run, job):
    open_job(run, job)
    for _ in range(2):
        run.preempt(run.machines[:3])  # The second time, the first survivor is among them.
        run.recover()
    run.check(job.digest, 0)


def cutting_micro_batch(model, seconds, step):
    from tests.clusters import job

    me = coordinator.current()
    loss = job.micro_batch(model, seconds)
    if (me.step, me.rank, me.attempt) == (step, 0, 0):
        os.system("ip link set eth0 down")
    return loss


def test_a_link_goes_down_in_mid_step_and_comes_back_after_it_was_given_up(run, job):
    def host(c, replicated):
        return coordinator.torch.host(c, job.make_net, job.adamw, replicated=replicated)

    run.open(host, cutting_micro_batch, 0.6, 12)
    run.train_until(lambda: run.seen("host_lost") and len(run.replicas()) == 3)
    (victim,) = [each for each in run.machines if each.name not in run.replicas()]
    victim.bring_up()
    run.recover()
    run.check(job.digest, 0, None)


def test_a_machine_is_killed_while_it_catches_up_and_so_is_its_source(run, job):
    def copying():
        return [each for each in members.all if each.copy is not None]

    def strike():
        wait_until(lambda: runtime.read(copying))
        (learner,) = runtime.read(copying)
        names = learner.host.offer.host, learner.lags[0].source.host.offer.host
        run.preempt([each for each in run.machines if each.name in names], replaces=False)
        assert learner.copy is not None

    open_job(run, job)
    runtime, members = run.c._session.runtime, run.c._session.core._replicas.members
    run.preempt(run.machines[:1])
    with ThreadPoolExecutor(1) as beside:
        struck = beside.submit(strike)
        run.train_until(struck.done)
        struck.result()
    run.add(2)
    run.recover()
    run.check(job.digest, 0)


def test_with_all_four_killed_a_checkpoint_brings_the_run_back(run, job, private):
    open_job(run, job, checkpoints=private / "run", save_seconds=3)
    run.train_until(lambda: run.seen("checkpoint_saved") >= 3)
    run.preempt(list(run.machines))
    run.recover()
    assert run.seen("steps_rolled_back") == 1
    run.check(job.digest, 0, may_repeat=True)


@pytest.mark.release
def test_muon_outlives_every_first_machine(run, job):
    open_job(run, job, "muon")
    lose_every_first_machine(run)
    run.check(job.digest, 0)


@pytest.mark.release
def test_optax_outlives_every_first_machine(run):
    pytest.importorskip("optax")
    from examples import optax_mlp

    def host(c, replicated):
        return c.host(optax_mlp.Model, replicated=replicated)

    run.open(host, paced, optax_mlp.micro_batch, 0.3, preload=())
    lose_every_first_machine(run)
    run.check(optax_mlp.digest, optax_mlp.micro_batch, 0)


def paced(model, micro_batch, seconds):
    time.sleep(seconds)
    return micro_batch(model)


@pytest.fixture
def distilgpt2(monkeypatch):
    """The model is downloaded before the test leaves this machine's network."""
    pytest.importorskip("peft")
    from examples import gpt2

    gpt2.make_net(lora=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return gpt2


def random_tokens(model):
    import torch

    from examples import gpt2

    tokens = torch.from_numpy(coordinator.current().rng.integers(50_000, size=(1, 8)))
    return gpt2.micro_batch(model, iter([tokens]), None)


@pytest.mark.release
def test_distilgpt2_with_lora_outlives_every_first_machine(distilgpt2, run, job):
    def host(c, replicated):
        return distilgpt2.host(c, lora=True, replicated=replicated)

    preload = "transformers.models.gpt2.modeling_gpt2", "peft"
    run.open(host, paced, random_tokens, 2, preload=preload)
    lose_every_first_machine(run)
    run.check(job.digest, random_tokens, 0)
