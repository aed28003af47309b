import gc
import itertools
import os
import signal
import sys
from contextlib import closing

import pytest

import coordinator
from tests.hosts import TOKEN, HostProcess
from tests.support import Flag, reserved_port

# A shell's background jobs ignore SIGINT, and would pass that on to the scripts that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start thousands of interpreters. With no bytecode, each would compile the library anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_itemcollected(item):
    if item.path.name == "test_real_models.py":
        item.add_marker("release")
    if item.path.match("torch/test_model.py") and "start" not in item.fixturenames:
        item.add_marker("essential")  # These share one coordinator.


def pytest_collection_finish():
    """PyTorch and transformers are imported by now. Each collection would walk all they hold."""
    gc.collect()
    gc.freeze()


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
def c(request, start):
    """A coordinator with two workers. Tests that are marked `shared` get their module's."""
    if not request.node.get_closest_marker("shared"):
        yield start(2)
        return
    yield (c := request.getfixturevalue("shared_coordinator"))
    c.cancel_all()
    assert c.join()  # An error that this test left unreported must not reach the next.


@pytest.fixture(scope="module")
def shared_coordinator():
    with closing(coordinator.Coordinator(2)) as c:
        yield c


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
    with reserved_port() as port:
        yield port


@pytest.fixture
def flag(tmp_path):
    """Makes a new `Flag` at each call."""
    numbers = itertools.count()
    return lambda: Flag(tmp_path / f"flag-{next(numbers)}")


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """These tests may themselves be running in a job, or for a user who has a token."""
    monkeypatch.setenv("XDG_CONFIG_HOME", "/nonexistent")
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
