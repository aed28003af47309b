import importlib
import json
import os
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata

import psutil
import pytest

import coordinator
from tests.observing.conftest import ODD_NAME
from tests.samples import hold_the_gil
from tests.support import block, fail, is_alive, ready_workers, script, wait_until


@pytest.fixture
def aborting(tmp_path, monkeypatch):
    """An installed package that aborts whoever imports it."""
    (tmp_path / "aborting.py").write_text(
        "import os\nos.write(2, b'registered twice\\n')\nos.abort()"
    )
    (info := tmp_path / "aborting-1.2.3.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: Aborting\nVersion: 1.2.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    return partial(importlib.import_module, "aborting")


def test_a_host_is_described_while_its_workers_hold_the_gil(start, flag, tmp_path, monkeypatch):
    (tmp_path / "uninstalled.py").write_text("__version__ = '4.5'")
    (damaged := tmp_path / "damaged-1.dist-info").mkdir()
    (damaged / "METADATA").write_bytes(b"Name: \xff\xfe")
    monkeypatch.syspath_prepend(tmp_path)
    c = start(1, grace=0, preload=["uninstalled"], env={"COLOUR": "teal"})
    c.schedule(hold_the_gil, started := flag())
    started.wait()
    [report] = c.diagnostics({"colour": lambda: os.environ["COLOUR"]})
    assert report.host == c.statistics().workers[0].host
    assert platform.python_version() in report.python
    assert f"of {psutil.virtual_memory().total / 2**30:.1f} GiB" in report.memory
    assert os.getcwd() in report.disk
    assert report.packages["msgspec"] == metadata.version("msgspec")
    assert report.packages["uninstalled"] == "4.5"
    assert report.probes == {"colour": "teal"}


@pytest.mark.parametrize("workers", [0, 1])
def test_probes_that_abort_fail_or_exit_do_not_touch_the_run(aborting, start, workers):
    c = start(workers)
    before = ready_workers(c, 1)
    probes = {"aborts": aborting, "fails": fail, "exits": lambda: os._exit(3), "works": lambda: 7}
    [report] = c.diagnostics(probes)
    assert {name: str(finding) for name, finding in report.probes.items()} == {
        "aborts": "n/a (its process was killed by SIGABRT: registered twice)",
        "fails": "n/a (ValueError: on purpose)",
        "exits": "n/a (its process exited with code 3)",
        "works": "7",
    }
    assert not report.probes["aborts"]
    assert report.packages["aborting"] == "1.2.3"
    assert "aborting" not in sys.modules
    assert c.schedule(abs, -1).fetch() == 1
    assert ready_workers(c, 1) == before


def hang_with_a_child(started):
    code = f"from tests.support import *; block(Flag({started.path!r}))"
    subprocess.run([sys.executable, "-c", code], start_new_session=True)


@pytest.mark.alone
def test_a_hung_probe_is_killed_with_its_children_and_heartbeats_go_on(start, flag):
    c = start(1, heartbeat_timeout=2)
    started = flag()
    [report] = c.diagnostics({"hangs": partial(hang_with_a_child, started)}, timeout=5)
    assert str(report.probes["hangs"]) == "n/a (no answer within 5 s)"
    assert report.python
    assert not is_alive(started.wait())
    assert c.statistics().workers_lost == 0


@pytest.mark.slow
def test_a_probe_outlives_a_workers_death_but_not_the_coordinator(start, flag):
    c = start(1)
    started, release, hung = flag(), flag(), flag()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(c.diagnostics, {"slow": partial(block, started, release, "done")})
        second = threads.submit(c.diagnostics, {"hung": partial(block, hung)})
        started.wait(), hung.wait()
        os.kill(ready_workers(c, 1)[0].pid, signal.SIGKILL)
        wait_until(lambda: c.statistics().workers_lost)
        release.set()
        assert first.result()[0].probes == {"slow": "done"}
        c.close()
        with pytest.raises(coordinator.CoordinatorClosed):
            second.result()
    wait_until(lambda: not is_alive(hung.wait()))


@pytest.mark.slow
def test_no_probe_outlives_a_killed_script(tmp_path, flag):
    started = flag()
    source = f"""
        import coordinator
        from tests.support import Flag, block
        with coordinator.Coordinator(1) as c:
            c.diagnostics({{"hung": lambda: block(Flag({started.path!r}))}}, timeout=999)
    """
    with script(tmp_path, source) as process:
        probe = started.wait()
        process.kill()
    wait_until(lambda: not is_alive(probe))


def test_a_host_that_is_lost_meanwhile_shows_why(start):
    c = start(1)
    supervisor = psutil.Process(ready_workers(c, 1)[0].pid).ppid()
    [report] = c.diagnostics({"x": lambda: (os.kill(supervisor, signal.SIGKILL), time.sleep(999))})
    assert str(report.python) == "n/a (the host was lost, or did not answer)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (
            "echo '0, NVIDIA H100, 80000 MiB, 81559 MiB, 570.1'",
            "GPU 0: NVIDIA H100, 80000 MiB free of 81559 MiB, driver 570.1",
        ),
        ("echo no driver; exit 9", "n/a (RuntimeError: nvidia-smi ended with code 9: no driver)"),
    ],
)
def test_devices_come_from_nvidia_smi(start, tmp_path, program, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{program}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    [report] = start(1, env={"PATH": tmp_path}).diagnostics()
    assert str(report.devices).splitlines()[0] == expected


@pytest.mark.anyio
async def test_the_async_api_has_diagnostics():
    async with coordinator.open_coordinator(0) as c:
        [report] = await c.diagnostics({"pid": os.getpid})
    assert int(report.probes["pid"]) != os.getpid()


def test_bad_probes_are_refused_by_name(start):
    c = start(0)
    with pytest.raises(TypeError, match="dict from names to functions"):
        c.diagnostics([os.getpid])
    with pytest.raises(TypeError, match=r"probes\['pid'\]"):
        c.diagnostics({"pid": 3})
    with pytest.raises(ValueError, match="must be printable"):
        c.diagnostics({ODD_NAME: int})
    with pytest.raises(ValueError, match="not capture it"):
        c.diagnostics({"large": partial(len, bytes(2**20))})


def test_doctor_survives_a_module_that_aborts(aborting, command):
    out = command("doctor", "--probe", "aborting", "--probe", "os:getcwd", "--probe", ODD_NAME)
    assert "n/a (its process was killed by SIGABRT: registered twice)" in out
    assert f"msgspec {metadata.version('msgspec')}" in out
    assert any(line.split() == ["os:getcwd", os.getcwd()] for line in out.splitlines())
    assert "\x1b" not in out


def test_doctor_asks_a_running_coordinator_and_sends_it_no_code(start, command):
    host = ready_workers(start(1), 1)[0].host
    assert [report["host"] for report in json.loads(command("doctor", "ME", "--json"))] == [host]
    assert "cannot send code" in command("doctor", "ME", "--probe", "os", code=2)
