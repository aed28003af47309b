import itertools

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
def flag(tmp_path):
    """Makes a new `Flag` at each call."""
    numbers = itertools.count()
    return lambda: Flag(tmp_path / f"flag-{next(numbers)}")
