import subprocess
import sys

import pytest

SUITE = """
import pytest, trio

@pytest.mark.trio
async def test_step(simulated_coordinator, simulated_cluster, autojump_clock):
    simulated_cluster.worker(0).kill()
    assert simulated_cluster.seed != 6

@pytest.mark.trio
@pytest.mark.parametrize("cluster_seed", [0])
async def test_unreported(simulated_coordinator, autojump_clock):
    await simulated_coordinator.schedule(divmod, 1, 0)
    await trio.sleep(1)

@pytest.mark.trio
@pytest.mark.parametrize("cluster_seed", [40])
async def test_own_seed(simulated_cluster):
    assert simulated_cluster.seed == 40
"""


@pytest.mark.slow
def test_a_suite_runs_over_seeds_and_a_failure_shows_its_seed_and_history(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["coordinator.testing.fixtures"]')
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "--cluster-seed=5", "--cluster-seeds=3"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 3 passed" in out, out
    assert "test_unreported[0] - ZeroDivisionError" in out
    assert "test_step[seed6]" in out and "simulated cluster, seed 6" in out and "is killed" in out
