import ctypes
import os
import shutil
import subprocess
import sys

import pytest

import coordinator
from tests.clusters.hosts import TOKEN, HostProcess

CLONE_NEWNET = 0x40000000


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """These tests may themselves be running in a job."""
    for name in list(os.environ):
        if name.startswith(("COORDINATOR_", "SLURM_", "TF_CONFIG")):
            monkeypatch.delenv(name)


@pytest.fixture
def launch(tmp_path_factory):
    """Starts `coordinator ARGUMENTS`, and ends what is left of it after the test."""
    launched = []

    def launch(*arguments, **options):
        launched.append(HostProcess(tmp_path_factory.mktemp("host"), arguments, **options))
        return launched[-1]

    yield launch
    for host in launched:
        host.stop()


@pytest.fixture
def cluster():
    return coordinator.ListeningCluster("127.0.0.1:0", token=TOKEN)


@pytest.fixture
def host(launch, cluster):
    """Starts a host of `cluster`, which a coordinator must have opened."""

    def host(*arguments, workers=1, **options):
        command = ["worker", f"--workers={workers}"] if workers else ["server"]
        return launch(*command, f"--connect={cluster.address}", *arguments, **options)

    return host


@pytest.fixture
def own_network():
    """Puts this thread, and all that it starts, in a new network that has only loopback."""
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root on Linux, and the packages of .ci/system-packages")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0
