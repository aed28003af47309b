import itertools
import os
import signal
import socket
import sys

import pytest

import coordinator
from tests.hosts import TOKEN, HostProcess
from tests.support import Flag

# A shell's background jobs ignore SIGINT, and would pass that on to the scripts that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start thousands of interpreters. With no bytecode, each would compile the library anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_itemcollected(item):
    if item.path.name == "test_real_models.py":
        item.add_marker("release")


@pytest.fixture
def start():
    """Opens coordinators, and closes them after the test without waiting for their closures."""
    opened = []

    def start(*args, **options):
        opened.append(coordinator.Coordinator(*args, **options))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@pytest.fixture
def c(start):
    return start(2)


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def port():
    """A port on loopback that refuses calls until the test listens on it.

    It stays bound, so the kernel hands it to nobody else meanwhile.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def flag(tmp_path):
    """Makes a new `Flag` at each call."""
    numbers = itertools.count()
    return lambda: Flag(tmp_path / f"flag-{next(numbers)}")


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
