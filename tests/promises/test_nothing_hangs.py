"""A bad host, a slow function or an odd argument costs what it must, and never the whole run."""

import os
import signal
import subprocess
import threading

import anyio
import psutil
import pytest

import coordinator
from tests.hosts import TOKEN
from tests.support import PATIENCE, block, is_alive, ready_workers, run_script, wait_until


def fail_where_told(worker):
    if "BAD_HOST" in os.environ:
        raise OSError("the disk is not mounted")


BAD_HOST = {"COORDINATOR_TOKEN": TOKEN, "BAD_HOST": "1"}


@pytest.mark.slow
def test_a_host_that_cannot_start_workers_is_set_aside(start, cluster, host):
    c = start(2, cluster=cluster, setup=fail_where_told)
    host(workers=2, env=BAD_HOST).says("joined")
    wait_until(lambda: c.statistics().workers_lost)
    with pytest.warns(RuntimeWarning, match="is set aside.*the disk is not mounted"):
        host(workers=2)
        assert c.fetch(c.gang(2, lambda: "BAD_HOST" in os.environ)) == [False, False]


@pytest.mark.slow
def test_the_run_fails_when_no_host_is_left(start, cluster, host):
    c = start(1, cluster=cluster, setup=fail_where_told)
    host(env=BAD_HOST)
    with pytest.raises(coordinator.WorkerStartError, match="the disk is not mounted"):
        c.schedule(int).fetch()


def test_a_slow_env_function_holds_up_no_call(start):
    def env(worker):
        if worker.index == 1:
            entered.set()
            waited.append(may_return.wait(PATIENCE / 4))
        return {}

    entered, may_return, waited = threading.Event(), threading.Event(), []
    c = start(1, env=env)
    threading.Thread(target=c.resize, args=(2,)).start()
    assert entered.wait(PATIENCE)
    assert c.done() and c.schedule(abs, -1).fetch() == 1
    may_return.set()
    ready_workers(c, 2)
    assert waited == [True]


def test_what_a_function_captures_counts_towards_the_queues_bytes(start, flag):
    def capturing(table):
        return lambda: len(table)

    c, started = start(1), flag()
    c.schedule(block, started)
    started.wait()
    for first in range(20):
        c.schedule(capturing(tuple(str(first + n).rjust(1000) for n in range(100))))
    assert c.statistics().queued_bytes >= 20 * 100 * 1000


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.partial_run(int, fetches=["\ud800"]),
        lambda c: c.partial_run(int, feeds=["\ud800"], fetches=["out"]),
        lambda c: c.partial_run(int, fetches=["x" * 2**27]),
        lambda c: c.resize(2**40),
        lambda c: c.dataset(iter, shards=2**40),
    ],
)
def test_no_argument_can_close_the_coordinator(start, call):
    c = start(1)
    with pytest.raises(ValueError):
        call(c)
    assert c.schedule(abs, -1).fetch() == 1


def test_an_error_from_a_file_whose_name_is_not_text_arrives(start):
    code = compile("1 / 0", "\udcff.py", "exec")
    with pytest.raises(ZeroDivisionError):
        start(1).schedule(exec, code).fetch()


def test_a_child_in_its_own_session_does_not_outlive_a_killed_supervisor(start):
    c = start(1)
    child = c.schedule(lambda: subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
    child = psutil.Process(child.fetch())
    try:
        os.kill(c.schedule(os.getppid).fetch(), signal.SIGKILL)
        wait_until(lambda: c.statistics().workers_lost)
        c.close()
        assert not is_alive(child.pid)
    finally:
        if is_alive(child.pid):
            child.kill()


def test_nothing_newer_than_the_oldest_anyio_is_needed_to_wait(start, monkeypatch):
    monkeypatch.delattr(anyio, "move_on_at", raising=False)
    monkeypatch.setattr(anyio, "__getattr__", None, raising=False)
    assert start(1).schedule(abs, -1).fetch() == 1


PRELOADS = {
    "torch": "import torch as xp; xp.ones(1000, 1000).exp()",
    "jax": "import jax.numpy as xp; xp.exp(xp.ones((1000, 1000))).block_until_ready()",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", PRELOADS)
def test_a_preloaded_module_that_has_used_native_threads_hangs_no_worker(tmp_path, library):
    pytest.importorskip(library)
    (tmp_path / "warm.py").write_text(
        f"{PRELOADS[library]}\ndef multiply(): return float((xp.ones((1000, 1000)) * 2).sum())"
    )
    source = """
        import coordinator
        with coordinator.Coordinator(1, preload=["warm"], env={"OMP_NUM_THREADS": 2}) as c:
            print(c.schedule(lambda: __import__("warm").multiply(), timeout=30).fetch())
    """
    assert run_script(tmp_path, source) == "2000000.0\n"
