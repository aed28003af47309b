import itertools
import socket

import pytest

import coordinator
from tests.support import Flag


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
