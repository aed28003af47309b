"""Hosts that dialled in are seen like the local one."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

import coordinator
from coordinator.clusters.listening import ListeningCluster
from tests.support import COMMAND, block, ready_workers


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="top needs Linux")
def test_every_host_is_examined_traced_and_asked_for_stacks(tmp_path, flag, command):
    token, trace = os.urandom(16).hex(), tmp_path / "trace.json"
    cluster = ListeningCluster("127.0.0.1:0", token=token)
    with ExitStack() as hosts, coordinator.Coordinator(cluster=cluster, trace=trace) as c:
        assert c.diagnostics() == []
        for name, version in (("a", "1.0"), ("b", "2.0")):
            (info := tmp_path / name / f"skewed-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: skewed\nVersion: {version}\n")
            words = ["worker", "--workers", "1", "--connect", cluster.address]
            env = {**os.environ, "COORDINATOR_TOKEN": token, "NAME": name}
            host = subprocess.Popen([*COMMAND, *words], env=env, cwd=info.parent)
            hosts.enter_context(host)
            hosts.callback(host.terminate)
        ready_workers(c, 2)
        release = flag()
        for started in (flag(), flag()):
            c.schedule(block, started, release)
            started.wait()

        reports = c.diagnostics({"name": lambda: os.environ["NAME"]})
        found = {report.probes["name"]: report.packages["skewed"] for report in reports}
        assert found == {"a": "1.0", "b": "2.0"}
        out = command("doctor", "ME")
        assert "skewed 1.0" in out and "skewed 2.0" in out
        assert all("in block" in command("top", "ME", "--stack", index) for index in (0, 1))
        release.set()
        c.join()
        c.fetch(c.gang(2, int))
    spans = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    assert sorted(span["name"] for span in spans) == ["block", "block", "int", "int"]
    assert len({span["tid"] for span in spans}) == 2
