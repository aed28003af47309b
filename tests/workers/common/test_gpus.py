"""None of this needs a GPU: devices are only names, and CUDA is a stand-in."""

import os
import sys
import warnings
from types import SimpleNamespace

import pytest

from coordinator import WorkerStartError
from coordinator.clusters.gpus import GpuRule
from tests.hosts import TOKEN
from tests.support import fail, ready_workers
from workers.common.machine import gpus
from workers.common.machine.gpus import assign
from workers.wire.protocol.supervisor import Configure
from workers.wire.transport.admission import Join


@pytest.mark.parametrize(
    ("per_worker", "devices"),
    [(1, "4 5 6"), (2, "4,5 6,7"), (0.5, "4 4 5 5 6"), (1 / 3, "4 4 4 5"), (0.4, "4 4 5")],
)
def test_workers_get_whole_devices_or_share_one(per_worker, devices):
    env, devices = {"CUDA_VISIBLE_DEVICES": "4, 5,6,7"}, devices.split()
    seats = range(len(devices))
    assert [assign(env, per_worker, seat)["CUDA_VISIBLE_DEVICES"] for seat in seats] == devices


@pytest.mark.parametrize(
    ("env", "second"),
    [
        ({"CUDA": "GPU-8932f937,MIG-1c6e"}, {"CUDA": "MIG-1c6e"}),
        ({"HIP": "2,3"}, {"HIP": "3"}),
        ({"HIP": "2,3", "CUDA": "0"}, {"HIP": "3", "CUDA": "3"}),
        ({"ROCR": "2,3"}, {"HIP": "1"}),
        ({"CUDA": "-1"}, 0),
        ({"CUDA": "NoDevFiles"}, 0),
        ({"CUDA": "2,-1,3"}, 1),
    ],
)
def test_the_variables_are_read_as_the_drivers_read_them(env, second):
    def spelt_out(variables):
        return {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}

    if isinstance(second, dict):
        assert assign(spelt_out(env), 1, 1) == spelt_out(second)
    else:
        with pytest.raises(WorkerStartError, match=f"has {second}"):
            assign(spelt_out(env), 1, 1)


@pytest.mark.parametrize("visible", [("0,1,2,3", "0,1,2,3"), ("0,1", "2,3")])
def test_two_hosts_on_one_machine_share_no_device(start, cluster, host, visible):
    c = start(4, cluster=cluster, gpus_per_worker=1)
    for each in visible:
        host(workers=2, env={"COORDINATOR_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": each})
    assert sorted(c.fetch(c.gang(4, os.getenv, "CUDA_VISIBLE_DEVICES"))) == ["0", "1", "2", "3"]


@pytest.mark.slow
def test_each_worker_sees_its_own_device_and_too_few_is_an_error(start):
    c = start(2, gpus_per_worker=1, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert c.fetch(c.gang(2, os.getenv, "CUDA_VISIBLE_DEVICES")) == ["4", "6"]
    c.resize(3)
    with pytest.raises(WorkerStartError, match=r"need 3 GPU\(s\), and this host has 2"):
        c.fetch(c.gang(3, int))


@pytest.mark.parametrize("is_poisoned", [False, True])
def test_a_worker_is_replaced_after_an_error_only_if_its_cuda_is_poisoned(start, is_poisoned):
    def step():
        cuda = SimpleNamespace(
            is_initialized=lambda: True, synchronize=fail if is_poisoned else int
        )
        sys.modules["torch"] = SimpleNamespace(cuda=cuda)
        raise RuntimeError("CUDA error")

    c = start(1)
    before = c.schedule(os.getpid).fetch()
    with pytest.raises(RuntimeError, match="CUDA error"):
        c.schedule(step).fetch()
    assert (c.schedule(os.getpid).fetch() != before) == is_poisoned


@pytest.mark.parametrize(
    ("per_worker", "workers"), [(None, 8), (0, 8), (1, 3), (2, 1), (0.4, 6), (0.1, 8), (4, 1)]
)
def test_as_many_workers_fit_as_have_a_core_and_their_gpus(per_worker, workers):
    assert gpus.fitting({"CUDA_VISIBLE_DEVICES": "4,5,6"}, per_worker, 8) == workers


@pytest.mark.parametrize("named_by", ["script", "env", "host"])
def test_by_default_there_are_no_more_workers_than_gpus(
    start, cluster, launch, monkeypatch, named_by
):
    devices = {"CUDA_VISIBLE_DEVICES": "4"}
    if named_by != "env":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    options = {"script": {}, "env": {"env": devices}, "host": {"cluster": cluster}}[named_by]
    c = start(gpus_per_worker=1, **options)
    if named_by == "host":
        launch("worker", f"--connect={cluster.address}")
    assert c.schedule(os.getenv, "CUDA_VISIBLE_DEVICES").fetch() == "4"
    assert (len(c.statistics().workers), c.statistics().workers_lost) == (1, 0)


@pytest.mark.parametrize(
    ("options", "arguments", "seen"),
    [
        ({}, [], ["4", "5", "6"]),
        ({}, ["--workers=4"], ["4", "4", "5", "6"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": "4,5"}}, ["--workers=2"], ["4,5", "4,5"]),
    ],
)
def test_a_host_gives_each_gpu_a_worker_unless_told_otherwise(
    start, cluster, launch, options, arguments, seen
):
    c = start(cluster=cluster, **options)
    env = {"COORDINATOR_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": "4,5,6"}
    launch("worker", f"--connect={cluster.address}", *arguments, env=env)
    ready_workers(c, len(seen))
    assert sorted(c.fetch(c.gang(len(seen), os.getenv, "CUDA_VISIBLE_DEVICES"))) == seen


TORCH_WITH_TWO_GPUS = """
from types import SimpleNamespace as Names
version, cuda = Names(cuda={build}, hip=None), Names(device_count=lambda: 2)

def ones(size, device):
    if device not in {good}:
        raise RuntimeError("the driver is too old\\nSee the manual.")
    return Names(item=int)
"""


@pytest.mark.parametrize(
    ("build", "good", "found"),
    [
        (13, ["cuda:1"], (2, "")),
        (13, [], (0, "PyTorch could not run a kernel: the driver is too old")),
        (None, [], (2, "")),  # The script may use another library.
    ],
)
def test_gpus_work_if_a_kernel_runs_on_one(tmp_path, monkeypatch, build, good, found):
    (tmp_path / "torch.py").write_text(TORCH_WITH_TWO_GPUS.format(build=build, good=good))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "count", lambda: 2)
    assert gpus.working.__wrapped__() == found


@pytest.mark.parametrize(("kind", "is_problem"), [("0x030200", True), ("0x020000", False)])
def test_a_card_without_its_driver_keeps_its_host_out(tmp_path, monkeypatch, kind, is_problem):
    (tmp_path / "vendor").write_text("0x10de\n")
    (tmp_path / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(gpus, "_PCI_DEVICES", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "count", lambda: 0)
    join, config = Join("a", None, "", b"", *gpus.working.__wrapped__()), Configure([], {}, 1, 1, 0)
    objection = GpuRule(follows_first_host=True).objection(join, config)
    assert ("has no driver" in (objection or "")) == is_problem


class Devices:
    def seen(self):
        return os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("JAX_PLATFORMS"), gpus.are_for_workers


def test_a_local_server_sees_its_hosts_gpus_and_leaves_them_to_the_workers(start):
    c = start(1, env={"CUDA_VISIBLE_DEVICES": "4,5"}, gpus_per_worker=1)
    assert c.host(Devices).seen() == ("4,5", "cpu", True)


@pytest.mark.parametrize(
    ("workers", "named", "seen"),
    [(1, "5", ("4", "cpu", True)), (0, None, ("4", "cpu", True)), (0, "5", ("5", None, False))],
)
def test_a_remote_server_is_given_only_the_gpus_named_for_a_host_of_its_own(
    start, cluster, host, monkeypatch, workers, named, seen
):
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    c = start(cluster=cluster, env={"CUDA_VISIBLE_DEVICES": "4"})
    devices = {"CUDA_VISIBLE_DEVICES": named} if named else {}
    host(workers=workers, env={"COORDINATOR_TOKEN": TOKEN, **devices})
    assert c.host(Devices).seen() == seen


def test_where_the_driver_has_no_file_for_each_gpu_pytorch_counts_them(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 3")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_nvidia", list)
    monkeypatch.setattr(gpus, "_OTHER_DRIVERS", [tmp_path])
    monkeypatch.setattr(gpus, "count", gpus.count.__wrapped__)
    assert gpus.fitting({}, 1, 8) == 3 and gpus.assign({}, 1, 2) == {"CUDA_VISIBLE_DEVICES": "2"}


# This is PyTorch's own `torch.cuda`, over a driver that only notes which process has started it.
DRIVER = """
import os, torch

started_in = None

def start():
    global started_in
    started_in = started_in or os.getpid()
    return 1

def start_fully():
    torch.cuda._initialized = bool(start())

torch._C._cuda_getDeviceCount, torch.cuda.init = start, start_fully
torch.cuda._device_count_nvml = lambda: 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "is_named"), [("assert torch.cuda.is_available()", False), ("torch.cuda.init()", True)]
)
def test_a_preloaded_module_leaves_cuda_usable_in_the_workers(
    start, torch, tmp_path, monkeypatch, line, is_named
):
    (tmp_path / "eager.py").write_text(DRIVER + line)
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as warned:
        c = start(1, preload=["eager"])
        pids = c.schedule(lambda: (sys.modules["eager"].started_in, os.getpid()))
        started_in, worker = pids.fetch()
        c.close()
    assert started_in == (worker if is_named else None)
    assert any("'eager'" in str(each.message) for each in warned) == is_named
