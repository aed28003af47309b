import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

import coordinator
from tests.clusters.recipes import CONTAINED
from tests.support import ROOT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "ray://head:10001"}, "ray job submit"),
        ({"resources_per_worker": {"num_gpus": 1}}, "write 'GPU'"),
        ({"resources_per_worker": {"cpu": 1}}, "write 'CPU'"),
        ({"resources_per_worker": {"CPU": -1}}, "`resources_per_worker` must be like"),
        ({"resources_per_server": 4}, "`resources_per_server` must be like"),
    ],
)
def test_options_that_could_only_hang_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        coordinator.RayCluster(**options)


def test_without_ray_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"closure-coordinator\[ray\]"):
        coordinator.Coordinator(cluster=coordinator.RayCluster())


@pytest.mark.release
@pytest.mark.timeout(600)
@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_on_a_real_ray_cluster(own_network):
    """Ray changes the process that it is in, so on_ray.py gets its own. Nothing outlives it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for Ray's Unix sockets
        # Without this file Ray asks the clouds' metadata addresses where it is.
        with open(f"{home}/ray_bootstrap_config.yaml", "w") as file:
            file.write("provider: {type: local}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "TMPDIR": home, "NO_GCE_CHECK": "true"}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"RAY_worker_niceness": "0"}  # or anything else on the machine starves them
        tests = [sys.executable, "-m", "pytest", "-xv", "--durations=9", "tests/clusters/on_ray.py"]
        subprocess.run([*CONTAINED, *tests], cwd=ROOT, env=env, check=True)
