"""Replicas in real processes, on hosts that dial in over loopback."""

import numpy as np
import psutil
import pytest

import coordinator
from coordinator import accumulated, current, read_only
from tests.clusters.certificates import tls_folder
from tests.hosts import TOKEN
from tests.support import run_script, wait_until

SETTINGS = {"seed": 0, "threads_per_worker": 1}


class Weights:
    def __init__(self):
        self.values = np.linspace(0, 1, 40_000, dtype="float32").reshape(200, 200)

    @read_only
    def read(self):
        return self.values

    @accumulated
    def apply(self, gradient):
        self.values = self.values - gradient / np.linalg.norm(gradient)


def micro_batch(weights):
    weights.apply(weights.read() * current().rng.normal(size=(200, 200)).astype("float32"))


def replicas(c):
    return [each.pid for each in c.statistics().servers if each.state == "replica"]


def replace_first_hosts(c, loop, hosts, start_host):
    """Run the loop, and after each of its first steps kill one host and wait for a new one."""
    for step in loop:
        if step.number <= len(hosts):
            wait_until(lambda: len(replicas(c)) == len(hosts))
            before = set(replicas(c))
            hosts[step.number - 1].stop()
            start_host()
            wait_until(lambda before=before: set(replicas(c)) - before)


def test_over_tls_the_bits_are_those_of_one_server_when_every_first_host_goes(
    start, launch, tmp_path
):
    def host():
        return launch("worker", "--workers=1", f"--connect={cluster.address}", f"--tls={tls}")

    calm = start(1, **SETTINGS)
    expected = calm.host(Weights)
    list(calm.steps(micro_batch, expected, accumulate=5, stop=4))

    tls = tls_folder(tmp_path / "tls")
    cluster = coordinator.ListeningCluster("127.0.0.1:0", token=TOKEN, tls=tls)
    c = start(2, cluster=cluster, **SETTINGS)
    hosts, weights = [host(), host()], c.host(Weights, replicated=True)
    replace_first_hosts(c, c.steps(micro_batch, weights, accumulate=5, stop=4), hosts, host)
    assert weights.read().tobytes() == expected.read().tobytes()


def test_on_one_machine_there_is_one_replica_which_a_checkpoint_brings_back(start, tmp_path):
    c, numbers = start(2, **SETTINGS), []
    weights, saves = c.host(Weights, replicated=True), c.checkpoints(tmp_path)
    for step in c.steps(micro_batch, weights, accumulate=2, stop=3, checkpoints=saves):
        numbers.append(step.number)
        if numbers == [1, 2]:
            (pid,) = replicas(c)
            psutil.Process(pid).kill()
    assert numbers == [1, 2, 1, 2, 3] and c.statistics().replicas == 1


def make_net():
    from torch import nn

    layers = nn.Embedding(3000, 8, sparse=True), nn.Linear(8, 4096), nn.BatchNorm1d(4096)
    return nn.Sequential(*layers, nn.Dropout())


def plain_step(model):
    import torch

    with model.step() as net:
        net(torch.randint(3000, (4,))).square().mean().backward()


def local_steps(model):
    import torch

    with model.local_steps() as net:
        for _ in range(2):
            net(torch.randint(3000, (4,))).square().mean().backward()
            torch.optim.SGD(net.parameters(), lr=0.1).step()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("block", [plain_step, local_steps])
def test_a_module_with_sparse_rows_buffers_and_calls_has_one_servers_bits(
    torch, start, cluster, host, block
):
    import coordinator.torch

    def train(c, replicated, run):
        sgd = lambda net: torch.optim.SGD(net.parameters(), lr=0.1)  # noqa: E731
        model = coordinator.torch.host(c, make_net, sgd, replicated=replicated, clip_norm=0.1)
        run(c.steps(block, model, accumulate=3, stop=2))
        model.call(lambda net, *_: torch.nn.init.normal_(net[1].bias))
        list(c.steps(block, model, accumulate=3, stop=4))
        return model.state_dict()

    expected = train(start(1, **SETTINGS), False, list)
    c = start(2, cluster=cluster, preload=["torch"], **SETTINGS)
    hosts = [host(), host()]
    found = train(c, True, lambda loop: replace_first_hosts(c, loop, hosts, host))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_replica_with_better_kernels_is_restarted_with_the_others(torch, start, cluster, host):
    import coordinator.torch

    def block(model):
        with model.step() as net:
            net(torch.randn(4, 256)).square().mean().backward()

    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU has only one kind of kernels")
    c = start(1, cluster=cluster, preload=["torch"], **SETTINGS)
    host(env={"COORDINATOR_TOKEN": TOKEN, "ATEN_CPU_CAPABILITY": "default"})
    adamw = lambda net: torch.optim.AdamW(net.parameters())  # noqa: E731
    model = coordinator.torch.host(c, lambda: torch.nn.Linear(256, 256), adamw, replicated=True)
    host()
    wait_until(lambda: len(replicas(c)) == 2)
    with pytest.warns(RuntimeWarning, match="CPUs differ") as warned:
        for _ in c.steps(block, model, stop=20):
            wait_until(lambda: len(replicas(c)) == 2)
    assert sum("differed" in str(each.message) for each in warned) == 1


WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None

import numpy as np, trio.testing, coordinator
from coordinator.testing import SimulatedCluster

async def main():
    cluster = SimulatedCluster(hosts=2, server_host=False)
    async with coordinator.open_coordinator(2, cluster=cluster) as c:
        total = await c.variable(np.zeros(1), replicated=True)
        async for _ in c.steps(lambda it: it.assign_add(1), total, accumulate=2, stop=9):
            pass
        print(c.statistics().replicas, await total.read())

trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
"""


def test_replicas_of_numpy_objects_need_no_pytorch(tmp_path):
    assert run_script(tmp_path, WITHOUT_PYTORCH) == "2 [18.]\n"
