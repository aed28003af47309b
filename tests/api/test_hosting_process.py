"""We are a guest in the user's process: its output, logging, environment and imports."""

import logging
import os
import signal
import sys

import psutil
import pytest
import structlog

from coordinator import current
from tests.support import PATIENCE, block, fail, ready_workers, run_script, script, wait_until


def test_output_is_shown_while_the_closure_runs_and_is_labelled(start, flag, capsys):
    def noisy(started):
        print("printed é")
        logging.getLogger("mine").warning("logged")
        print("no newline", end="", flush=True)
        block(started)

    def is_shown():
        shown.append("".join(capsys.readouterr()))
        return all(line in "".join(shown) for line in expected)

    expected, shown = ["[worker 0] printed é\n", "logged\n", "[worker 0] no newline\n"], []
    start(1).schedule(noisy, flag())
    wait_until(is_shown)


@pytest.mark.slow
def test_ten_megabytes_straight_to_the_descriptor_arrive_whole(start, capsys):
    def flood():
        with open(1, "wb", closefd=False) as raw:
            raw.write(b"x" * 5_000_000 + b"\xff\n" + b"x\n" * 2_500_000)

    c = start(1)
    c.schedule(flood).fetch()
    c.close()
    out = capsys.readouterr().out
    assert (out.count("x"), out.count("\ufffd")) == (7_500_000, 1)
    assert out.count("\n") == out.count("[worker 0] ")


@pytest.mark.parametrize(("env", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_blas_threads_are_capped_unless_the_user_has_chosen(tmp_path, env, threads):
    source = """
        import os, coordinator
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

        def threads():
            import numpy, threadpoolctl
            return threadpoolctl.threadpool_info()[0]["num_threads"]

        with coordinator.Coordinator(4) as c:
            print(*set(c.fetch(c.gang(4, threads))), len(os.sched_getaffinity(0)))
    """
    clean = {name: value for name, value in os.environ.items() if "_THREADS" not in name}
    seen, cores = map(int, run_script(tmp_path, source, env=clean | env).split())
    assert seen == min(threads, cores)


def test_env_reaches_each_worker_and_not_the_user(start):
    fixed = start(1, env={"RATE": 0.5})
    assert fixed.schedule(os.getenv, "RATE").fetch() == "0.5"
    varied = start(2, env=lambda worker: {"RANK": worker.index})
    pairs = varied.map(lambda _: (os.environ["RANK"], current().worker.index), range(20))
    assert all(rank == str(index) for rank, index in pairs)
    assert not {"RATE", "RANK"} & os.environ.keys()


def test_preloaded_random_generators_differ_between_workers(start):
    c = start(2, preload=["numpy.random"])
    drawn = c.per_worker(lambda worker: sys.modules["numpy.random"].random())
    ready_workers(c, 2)
    assert len(set(c.fetch(c.gang(2, lambda drawn: drawn, drawn)))) == 2


def test_the_process_is_left_as_it_was_found(tmp_path):
    source = """
        import logging, multiprocessing, os, signal, sys
        def found():
            return (
                [signal.getsignal(number) for number in signal.valid_signals()],
                multiprocessing.get_start_method(allow_none=True),
                (logging.root.level, logging.root.handlers[:]),
                dict(os.environ),
                (sys.excepthook, sys.getswitchinterval()),
            )
        before = found()
        import coordinator
        heavy = lambda: {"trio", "anyio", "structlog", "numpy", "rich"} & sys.modules.keys()
        assert not heavy(), heavy()
        with coordinator.Coordinator(1) as c:
            assert not c.schedule(heavy).fetch()
            c.schedule(lambda: coordinator.current().attempt or os._exit(1)).fetch()
            assert found() == before
        assert found() == before and "structlog" not in sys.modules
    """
    with script(tmp_path, source) as run:
        assert run.communicate(timeout=PATIENCE) == ("", "")


def test_no_tcp_port_is_opened(c):
    c.schedule(lambda items: items.append(1), c.host(list)).fetch()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert not [each for process in processes for each in process.net_connections("inet")]


def test_events_carry_the_closure_attempt_worker_and_generation(start, caplog):
    caplog.set_level(logging.DEBUG, "coordinator")
    c = start(1)
    with pytest.raises(ValueError, match="on purpose"):
        c.schedule(lambda: fail() if current().attempt else signal.raise_signal(9)).fetch()
    c.close()
    records = [record for record in caplog.records if record.name == "coordinator"]
    story = "closure_sent worker_lost closure_retried worker_ready closure_sent closure_failed"
    assert f"{story} cancel_all generation_started" in " ".join(each.event for each in records)
    for event in ("closure_retried", "closure_failed"):
        (record,) = [record for record in records if record.event == event]
        assert (record.closure, record.attempt, record.worker, record.generation) == (0, 1, 0, 0)
    assert record.getMessage().startswith("closure_failed closure=0 ")
    formatter = structlog.stdlib.ProcessorFormatter(processor=structlog.processors.JSONRenderer())
    assert '"closure": 0' in formatter.format(record)
    assert not structlog.is_configured()


def test_a_users_own_workers_module_is_named(tmp_path):
    (tmp_path / "workers.py").write_text("raise SystemExit('it was imported')")
    with script(tmp_path, "import coordinator") as run:
        _, err = run.communicate(timeout=PATIENCE)
    assert f"{tmp_path}/workers.py hides the `workers` package" in err
    assert "Rename it" in err


def test_windows_is_refused_clearly(tmp_path):
    with script(tmp_path, "import sys; sys.platform = 'win32'; import coordinator") as run:
        assert "does not run on Windows" in run.communicate(timeout=PATIENCE)[1]


def test_a_coordinator_that_is_never_closed_ends_with_the_program(tmp_path):
    source = """
        import os, time, coordinator
        c = coordinator.Coordinator(1)
        print(c.schedule(os.getppid).fetch())
        c.schedule(time.sleep, 999)
    """
    assert not psutil.pid_exists(int(run_script(tmp_path, source)))


@pytest.mark.slow
def test_a_million_dropped_closures_stay_within_the_bound(tmp_path):
    source = """
        import sys, coordinator
        with coordinator.Coordinator(2, max_queued=1000) as c:
            for i in range(1_000_000):
                c.schedule(abs, i)
                if i % 100_000 == 99_999:
                    print(c.statistics().queued, sys.getallocatedblocks())
    """
    rows = [line.split() for line in run_script(tmp_path, source).splitlines()]
    queued, blocks = ([int(row[at]) for row in rows] for at in (0, 1))
    assert max(queued) <= 1000 + 2048  # batches that were handed back need no room
    assert max(blocks) - min(blocks) < 30_000
