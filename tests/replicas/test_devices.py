"""Machines that are unlike the others, on a simulated cluster. A mock stands for a GPU's error."""

import time

import pytest
import trio

import coordinator
from coordinator.testing import SimulatedCluster
from tests.replicas.test_simulated import Total, here, train, until_replicas
from workers.common.machine import gpus
from workers.server import digests

pytestmark = pytest.mark.trio

attempts = []


class DeviceError(Exception):
    pass


@pytest.fixture
def mocked(monkeypatch):
    monkeypatch.setattr(gpus, "is_device_error", lambda error: isinstance(error, DeviceError))
    attempts.clear()


def compute(total, data, broken):
    attempts.append(here())
    record = next(data)
    time.sleep(0.1)
    if here() in broken:
        raise DeviceError("uncorrectable ECC error")
    total.add(record)


async def test_a_worker_whose_device_keeps_failing_is_set_aside(mocked, autojump_clock):
    async with coordinator.open_coordinator(2, cluster=SimulatedCluster(hosts=2)) as c:
        total, data = await c.host(Total), c.dataset(lambda _: range(10), shards=2)
        with pytest.warns(RuntimeWarning, match="on host-1.* is set aside.*uncorrectable ECC"):
            async for _ in c.steps(compute, total, data, ["host-1"], accumulate=2, epochs=1):
                pass
        assert await total.read() == 90 and attempts.count("host-1") == 2
        assert {each.state for each in c.statistics().workers} == {"idle", "set aside"}


async def test_a_closure_that_is_run_again_reads_and_writes_once(mocked, autojump_clock):
    def closure(total, data):
        total.add(next(data))
        if not coordinator.current().attempt:
            raise DeviceError

    async with coordinator.open_coordinator(2, cluster=SimulatedCluster(hosts=2)) as c:
        total = await c.host(Total)
        await c.epoch(closure, total, c.dataset(lambda _: [1, 10], shards=1), retries=0)
        assert await total.read() == 11


@pytest.mark.parametrize("workers", [1, 4])
async def test_an_error_that_follows_its_closure_is_raised(mocked, workers, autojump_clock):
    async with coordinator.open_coordinator(workers, cluster=SimulatedCluster()) as c:
        total, data = await c.host(Total), c.dataset(lambda _: range(10), shards=1)
        with pytest.raises(DeviceError):
            await anext(c.steps(compute, total, data, ["host-0"]))
        await trio.sleep(1)
        assert len(attempts) == 3
        assert [each.state for each in c.statistics().workers] == ["idle"] * workers


async def test_running_out_of_memory_is_not_the_devices_fault(torch):
    kind = getattr(torch, "AcceleratorError", None) or pytest.skip("it came with PyTorch 2.8")
    error = kind("CUDA error")
    assert gpus.is_device_error(error)
    error.error_code = 2
    assert not any(map(gpus.is_device_error, [error, torch.OutOfMemoryError(), RuntimeError()]))


async def test_a_late_host_with_other_kernels_keeps_no_replica(monkeypatch, autojump_clock):
    monkeypatch.setattr(digests, "kernels", lambda: "default" if here() == "host-2" else "avx2")
    cluster = SimulatedCluster(hosts=2, server_host=False)
    async with coordinator.open_coordinator(2, cluster=cluster) as c:
        total = await c.host(Total, "host-2", replicated=True)
        cluster.add_host()
        await until_replicas(c, 3)
        with pytest.warns(RuntimeWarning) as caught:
            await train(c, total, steps=60)
        assert any("host-2 differed from the others, so that" in str(it.message) for it in caught)
        assert await total.read() == 360 and c.statistics().replicas == 2
