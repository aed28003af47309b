import ctypes
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import anyio.to_thread
import psutil
import pytest

import coordinator
from coordinator.observing import admin_socket
from tests.observing.conftest import ODD_NAME, SPELLED_OUT
from tests.support import PATIENCE, block, is_alive, ready_workers, script, wait_until
from workers.wire.transport import handshake

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="top needs Linux")


def stuck_in_c(started):
    lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
    lock(mutex)
    started.set()
    lock(mutex)  # for ever, with the GIL, and deaf to signals


def stuck_in_python(started):
    started.set()
    while True:
        time.sleep(0)


def test_top_shows_the_queue_each_closure_and_recent_deaths(start, flag, command):
    c = start(1)
    victim = ready_workers(c, 1)[0].pid
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: c.statistics().workers_lost)
    c.cancel_all()
    c.schedule(block, started := flag(), name=ODD_NAME)
    c.schedule(int), c.schedule(int)
    pid = started.wait()
    out = command("top", "ME", "--interval", 0.05)
    assert "generation 1" in out
    assert "2 queued, 1 in flight, 0 draining" in out
    assert f"worker 0 (pid {victim}) was killed by SIGKILL" in out
    assert re.search(rf"worker 0 +{pid} .* busy ", out)
    assert f"0 {SPELLED_OUT}" in out


@pytest.mark.parametrize("stuck", [stuck_in_c, stuck_in_python])
def test_the_stack_of_a_stuck_worker_is_printed(start, flag, command, stuck):
    c = start(1, grace=0)
    c.schedule(stuck, started := flag())
    pid = started.wait()
    for _ in range(2):
        out = command("top", "ME", "--stack", 0)
        assert re.search(rf'test_top.py", line \d+ in {stuck.__name__}', out)
    assert is_alive(pid)
    assert "The workers are: 0" in command("top", "ME", "--stack", 5, code=1)


@pytest.mark.slow
def test_a_frozen_worker_has_no_stack_to_give(start, command):
    pid = ready_workers(start(1, grace=0, heartbeat_timeout=60), 1)[0].pid
    os.kill(pid, signal.SIGSTOP)
    assert "it is frozen" in command("top", "ME", "--stack", 0, code=1)


@pytest.mark.anyio
async def test_top_attaches_to_an_async_coordinator(flag, command):
    async with coordinator.open_coordinator(0) as c:
        await c.schedule(block, started := flag(), release := flag())
        await anyio.to_thread.run_sync(started.wait)
        out = await anyio.to_thread.run_sync(command, "top", "ME", "--stack", 0)
        release.set()
    assert "in block" in out


def test_a_caller_without_the_token_is_told_nothing(start, command):
    start(0)
    found = admin_socket.find(os.getpid())[-1]
    with socket.socket(socket.AF_UNIX) as silent, socket.socket(socket.AF_UNIX) as wrong:
        silent.connect(f"\0{found.name}")
        wrong.connect(f"\0{found.name}")
        with pytest.raises(handshake.Refused):
            handshake.prove(wrong, b"another token", dialled=True)
        wrong.settimeout(PATIENCE)
        assert wrong.recv(1) == b""
        assert "generation 0" in command("top", "ME", "--interval", 0.05)


def test_closing_hangs_up_on_viewers_and_opens_no_port(start):
    ports, doors = psutil.Process().net_connections("inet"), admin_socket.find(os.getpid())
    c = start(0)
    assert psutil.Process().net_connections("inet") == ports
    with admin_socket.find(os.getpid())[-1].connect() as viewer, viewer.makefile("rb") as answers:
        viewer.sendall(b"status\n")
        assert b"statistics" in answers.readline()
        c.close()
        assert answers.readline() == b""
    start(0, top=False)
    assert admin_socket.find(os.getpid()) == doors


@pytest.mark.slow
def test_top_chooses_among_runs_and_a_killed_one_leaves_nothing(
    tmp_path, start, command, monkeypatch
):
    source = """
        import coordinator, time
        with coordinator.Coordinator(1):
            print(flush=True)
            time.sleep(999)
    """
    (scratch := tmp_path / "scratch").mkdir()
    with script(tmp_path, source, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        process.stdout.readline()
        monkeypatch.setattr(psutil, "pids", lambda: [process.pid])
        assert "train.py" in command("top", "--interval", 0.05)
        start(0)
        monkeypatch.setattr(psutil, "pids", lambda: [process.pid, os.getpid()])
        assert f"give one's PID:\n  {process.pid}: " in command("top", code=1)
        [found] = admin_socket.find(process.pid)
        process.kill()
    assert "no coordinator is open" in command("top", process.pid, code=1)
    assert found.name not in Path("/proc/net/unix").read_text()
    wait_until(lambda: not os.listdir(scratch))
