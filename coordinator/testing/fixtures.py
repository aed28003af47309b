"""Fixtures for pytest-trio. In conftest.py: `pytest_plugins = ["coordinator.testing.fixtures"]`.

A test must itself take `autojump_clock`, as pytest-trio looks for a clock nowhere else.
"""

from collections.abc import AsyncIterator, Generator

import pytest
import pytest_trio  # type: ignore[import-untyped]

import coordinator
from coordinator.api.base import session_of
from coordinator.testing.cluster import SimulatedCluster

MAX_REPORTED_LINES = 200

_CLUSTER = pytest.StashKey[SimulatedCluster]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("coordinator")
    group.addoption("--cluster-seed", type=int, default=0, help="the simulated cluster's seed")
    group.addoption(
        "--cluster-seeds",
        type=int,
        default=1,
        help="run each test of a simulated cluster with this many seeds, from --cluster-seed on",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    first, count = map(metafunc.config.getoption, ("cluster_seed", "cluster_seeds"))
    if first < 0 or count < 1:
        raise pytest.UsageError("--cluster-seed must be 0 or more, and --cluster-seeds 1 or more")
    marks = metafunc.definition.iter_markers("parametrize")
    has_own = any("cluster_seed" in (mark.args or [mark.kwargs["argnames"]])[0] for mark in marks)
    if count > 1 and "cluster_seed" in metafunc.fixturenames and not has_own:
        metafunc.parametrize("cluster_seed", range(first, first + count), ids="seed{}".format)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and (cluster := item.stash.get(_CLUSTER, None)) is not None:
        history = "\n".join(cluster.history[-MAX_REPORTED_LINES:])
        report.sections.append((f"simulated cluster, seed {cluster.seed}", history))
    return report


@pytest.fixture
def cluster_seed(request: pytest.FixtureRequest) -> int:
    """Parametrize a test over this name to give it seeds of its own."""
    return int(request.config.getoption("cluster_seed"))


@pytest.fixture
def simulated_cluster(request: pytest.FixtureRequest, cluster_seed: int) -> SimulatedCluster:
    """Two hosts, for `open_coordinator(cluster=...)`. A test that fails shows its history."""
    cluster = request.node.stash[_CLUSTER] = SimulatedCluster(cluster_seed, hosts=2)
    return cluster


@pytest_trio.trio_fixture  # type: ignore[untyped-decorator]
async def simulated_coordinator(
    simulated_cluster: SimulatedCluster,
) -> AsyncIterator[coordinator.AsyncCoordinator]:
    """Two workers on `simulated_cluster`. After the test, an unreported error is raised, and
    what is still running is cancelled.
    """
    async with coordinator.open_coordinator(cluster=simulated_cluster) as c:
        yield c
        if (core := session_of(c).core).error is None:
            await c.aclose()
        elif not core.is_closed:
            await c.cancel_all()  # The end of the block then raises the error.
