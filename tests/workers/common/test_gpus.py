"""None of this needs a GPU: devices are only names, and CUDA is a stand-in."""

import os
import sys
from types import SimpleNamespace

import pytest

from coordinator import WorkerStartError
from tests.support import fail
from workers.common.gpus import assign


@pytest.mark.parametrize(
    ("per_worker", "devices"),
    [(1, "a b c"), (2, "a,b c,d"), (0.5, "a a b b c"), (1 / 3, "a a a b"), (0.4, "a a b")],
)
def test_workers_get_whole_devices_or_share_one(per_worker, devices):
    env, devices = {"CUDA_VISIBLE_DEVICES": "a, b,c,d"}, devices.split()
    seats = range(len(devices))
    assert [assign(env, per_worker, seat)["CUDA_VISIBLE_DEVICES"] for seat in seats] == devices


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
