"""Real signals to real processes."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from coordinator import WorkerCrashed, WorkerStartError, current
from coordinator.core.staffing import START_TRIES
from tests.support import PATIENCE, Flag, block, is_alive, ready_workers, script, wait_until


def block_once(started):
    if current().attempt == 0:
        block(started)
    return current().attempt, current().worker.restarts


def segfault():
    ctypes.string_at(0)


def family(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def test_a_killed_workers_closure_is_retried_and_the_user_sees_no_error(start, flag):
    c = start(1)
    value = c.schedule(block_once, started := flag())
    os.kill(started.wait(), signal.SIGKILL)
    assert value.fetch() == (1, 1)
    statistics = c.statistics()
    assert (statistics.retried, statistics.workers_lost, statistics.generation) == (1, 1, 0)


def test_a_worker_that_dies_idle_is_replaced_before_it_is_needed(start):
    c = start(1)
    os.kill(ready_workers(c, 1)[0].pid, signal.SIGKILL)
    wait_until(lambda: [worker.restarts for worker in c.statistics().workers] == [1])
    assert c.schedule(lambda: current().attempt, retries=0).fetch() == 0


@pytest.mark.parametrize(
    ("fn", "args", "story"),
    [
        (segfault, (), r"'segfault'.* 4 attempt.*SIGSEGV[\s\S]*test_faults.py\", line \d+ in segf"),
        (os._exit, (7,), r"'_exit'.* 4 attempt.*exited with code 7"),
        (signal.raise_signal, (signal.SIGKILL,), r"SIGKILL, as the kernel does when memory"),
    ],
    ids=["segfault", "exit", "kill"],
)
def test_a_closure_that_always_kills_its_worker_is_explained(c, fn, args, story):
    c.schedule(fn, *args)
    with pytest.raises(WorkerCrashed, match=story):
        c.join()
    assert c.statistics().workers_lost == 4
    assert c.schedule(int, 1).fetch() == 1


def test_only_the_running_closure_is_charged_and_finished_ones_are_not_run_again(start, tmp_path):
    def step(i, path):
        with open(path, "a") as file:
            file.write(f"{i}\n")
        if i % 40 == 20 and current().attempt == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return current().attempt

    c, log = start(1), tmp_path / "runs"
    values = [c.schedule(step, i, str(log), retries=int(i % 40 == 20)) for i in range(200)]
    assert c.fetch(values) == [int(i % 40 == 20) for i in range(200)]
    assert len(log.read_text().split()) == 205


def test_an_eviction_uses_up_no_retry(start, tmp_path):
    def step():
        if (attempt := current().attempt) < 20:
            block(Flag(tmp_path / str(attempt)))
        return attempt

    value = start(1, preload=[__name__]).schedule(step, retries=0)
    for attempt in range(20):
        os.kill(Flag(tmp_path / str(attempt)).wait(), signal.SIGTERM)
    assert value.fetch() == 20


@pytest.mark.alone
def test_holding_the_gil_is_not_being_frozen(start):
    c = start(1, heartbeat_timeout=1)
    assert c.schedule(lambda: ctypes.PyDLL(None).sleep(3) + current().attempt).fetch() == 0


@pytest.mark.parametrize(
    ("whom", "number"),
    [
        *(("worker", each) for each in (signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM)),
        *(("supervisor", each) for each in (signal.SIGSTOP, signal.SIGKILL)),
    ],
)
def test_a_frozen_or_dead_process_is_noticed_and_its_closure_retried(start, flag, whom, number):
    c = start(1, heartbeat_timeout=1, grace=0.1)
    value = c.schedule(block_once, started := flag())
    worker = started.wait()
    supervisor = psutil.Process(worker).ppid()
    os.kill(victim := worker if whom == "worker" else supervisor, number)
    assert value.fetch() == (1, 1)
    wait_until(lambda: not (is_alive(worker) or is_alive(victim)))


def test_a_worker_whose_connection_breaks_is_replaced(start):
    def sever():
        if current().attempt == 0:
            os.closerange(3, 1000)
            signal.pause()
        return "second attempt"

    assert start(1).schedule(sever).fetch() == "second attempt"


@pytest.mark.parametrize(
    ("workers", "how", "story"),
    [(1, lambda: __import__("no_such_module"), "no_such_module"), (16, os.abort, "SIGABRT")],
    ids=["raises", "aborts"],
)
@pytest.mark.slow
def test_a_broken_set_up_ends_in_one_error(start, tmp_path, workers, how, story):
    def setup(worker, folder=str(tmp_path)):
        Path(folder, f"{worker.index}-{worker.restarts}").touch()
        how()

    c = start(workers, setup=setup)
    with pytest.raises(WorkerStartError, match=story) as caught:
        c.schedule(int).fetch()
    assert isinstance(caught.value.__cause__, ImportError) == (workers == 1)
    wait_until(lambda: not c.statistics().workers)
    assert c.join() and c.generation == 1
    assert START_TRIES <= len(list(tmp_path.iterdir())) <= START_TRIES * workers


def test_set_up_that_fails_for_a_moment_is_tried_again(start):
    c = start(1, setup=lambda worker: 1 / max(worker.restarts - 1, 0))
    assert c.schedule(lambda: current().worker.restarts).fetch() == 2


@pytest.mark.parametrize(
    ("source", "story"), [("1 / 0", "ZeroDivision"), ("import os; os._exit(3)", "code 3")]
)
def test_a_broken_preload_is_raised_at_the_start(start, tmp_path, monkeypatch, source, story):
    (tmp_path / "broken_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerStartError, match=story):
        start(1, preload=["broken_module"])


def test_a_broken_env_function_is_raised_at_the_start(start):
    with pytest.raises(WorkerStartError, match=r"`env` failed.*IndexError"):
        start(1, env=lambda worker: [][worker.index])


def test_a_closures_own_processes_work_and_end_with_the_worker(start):
    def parent():
        pool = sys.kept_pool = multiprocessing.get_context("fork").Pool(2)
        subprocess.run("setsid sleep 999 &", shell=True, check=True)
        return pool.map(abs, [-1, -2]), os.getpid()

    c = start(1)
    results, worker = c.schedule(parent).fetch()
    children = family(worker)
    assert (results, len(children)) == ([1, 2], 3)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: c.statistics().workers_lost)
    assert not any(map(is_alive, children))
    children = family(c.schedule(parent).fetch()[1])
    c.close()
    assert not any(map(is_alive, children))


def test_a_forked_child_that_returns_from_the_closure_is_not_a_second_worker(start):
    def forks():
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        return "child"

    c = start(1)
    assert c.fetch([c.schedule(forks) for _ in range(5)]) == [0] * 5


BUSY_RUN = """
    import ctypes, os, subprocess, sys, time, coordinator

    def step(i):
        subprocess.Popen(["sleep", "999"], start_new_session=True)
        scratch = coordinator.current().temporaries.directory
        print("started", i, scratch)
        ctypes.PyDLL(None).sleep(999) if i == {gil} else time.sleep(999)

    with coordinator.Coordinator({workers}) as c:
        if {forks} and os.fork() == 0:  # holds copies of all the coordinator's sockets
            sys.stdin.read()
            os._exit(0)
        for i in range({closures}):
            c.schedule(step, i)
"""


def test_one_ctrl_c_ends_the_run_with_one_traceback(tmp_path):
    source = BUSY_RUN.format(workers=2, closures=100, gil=None, forks=False)
    with script(tmp_path, source, start_new_session=True) as run:
        assert ["started" in run.stdout.readline() for _ in range(2)] == [True, True]
        processes = family(run.pid)
        os.killpg(run.pid, signal.SIGINT)  # as a terminal sends it
        out, err = run.communicate(timeout=PATIENCE)
    assert (out, err.count("Traceback"), err.splitlines()[-1]) == ("", 1, "KeyboardInterrupt")
    assert not any(map(is_alive, processes))


@pytest.mark.parametrize("forks", [False, True])
def test_nothing_outlives_a_killed_user_process(tmp_path, forks):
    source = BUSY_RUN.format(workers=3, closures=2, gil=1, forks=forks)
    with script(tmp_path, source, stdin=subprocess.PIPE) as run:
        scratch = [Path(run.stdout.readline().split()[-1]) for _ in range(2)]
        (supervisor,) = [each for each in psutil.Process(run.pid).children() if each.children()]
        processes = [supervisor.pid, *family(supervisor.pid)]
        assert len(processes) == 7 and all(path.exists() for path in scratch)
        run.kill()
        wait_until(lambda: not any(map(is_alive, processes)))
    assert not scratch[0].parent.parent.exists()


@pytest.mark.alone
def test_a_coordinator_that_was_paused_declares_nobody_dead(tmp_path):
    source = """
        import os, subprocess, coordinator
        with coordinator.Coordinator(1, heartbeat_timeout=1) as c:
            before = c.schedule(os.getpid).fetch()
            subprocess.run("kill -STOP $PPID; sleep 2; kill -CONT $PPID", shell=True)
            print(c.schedule(os.getpid).fetch() == before)
    """
    with script(tmp_path, source) as run:
        assert run.communicate(timeout=PATIENCE) == ("True\n", "")
