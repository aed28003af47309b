from contextlib import closing
from importlib.util import find_spec

import pytest

import coordinator

collect_ignore_glob = [] if find_spec("torch") else ["*.py"]


@pytest.fixture(scope="package")
def c():
    from tests.gpu.devices import settings

    with closing(coordinator.Coordinator(1, **settings())) as c:
        yield c
