"""Only its death, or its being out of reach for the stated time, may lose a server."""

import gc
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import coordinator
from tests.proxy import Proxy
from tests.support import PATIENCE, Tally, block, ready_workers, run_script, script, wait_until

COUNTER = """
        import os, resource, signal, sys, warnings, coordinator
        class Counter:
            count = 0
            def add(self):
                self.count += 1
                return self.count
"""


@pytest.mark.alone
def test_a_lost_worker_does_not_wait_behind_every_caller(start, flag):
    c, began = start(12, server_timeout=1.5), flag()
    tally, workers = c.host(Tally), ready_workers(c, 12)
    c.fetch(c.gang(12, lambda tally: tally.read(), tally))  # Every worker is now connected.
    values = [c.schedule(lambda tally: tally.add(0.25, began), tally) for _ in range(12)]
    began.wait()
    began.clear()
    began.wait()  # The second call has begun, and ten more are waiting behind it.
    os.kill(workers[0].pid, signal.SIGKILL)
    assert sorted(c.fetch(values)) == list(range(1, 13))


@pytest.mark.slow
def test_shrinking_does_not_hurry_a_server_that_is_in_a_long_method(start, flag):
    c, began = start(2, server_timeout=0.3), flag()
    tally, _ = c.host(Tally), ready_workers(c, 2)
    with ThreadPoolExecutor() as pool:
        added = pool.submit(tally.add, 1.5, began)
        began.wait()
        c.resize(1)
        assert added.result() == 1


def test_a_cancel_does_not_wait_behind_a_large_value(start, cluster, launch, flag):
    c, started = start(cluster=cluster, grace=1), flag()
    with Proxy(cluster.address) as proxy, ThreadPoolExecutor() as pool:
        launch("worker", "--workers=1", f"--connect={proxy.address}")
        c.schedule(block, started)
        worker = started.wait()
        proxy.bulk_flows.clear()
        shared = pool.submit(c.share, np.zeros(15 * 2**20, "u1"))
        assert proxy.stalled.wait(PATIENCE)
        try:
            pool.submit(c.cancel_all).result(PATIENCE / 4)
        finally:
            proxy.bulk_flows.set()
        assert c.schedule(lambda value: (os.getpid(), len(value)), shared.result()).fetch() == (
            worker,
            15 * 2**20,
        )


def shut_connections_to_servers():
    for sock in (each for each in gc.get_objects() if isinstance(each, socket.socket)):
        with suppress(OSError):
            if sock.getpeername():  # The inherited connections have no name.
                sock.shutdown(socket.SHUT_RDWR)


def test_a_worker_whose_idle_connection_is_shut_dials_again(start):
    c = start(1)
    tally = c.host(Tally)
    step = lambda tally: (tally.add(), shut_connections_to_servers(), tally.add())  # noqa: E731
    assert c.schedule(step, tally).fetch() == (1, None, 2)


def test_a_write_whose_reply_was_cut_off_is_applied_once(start, flag):
    def step(tally):
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: began.wait() and shut_connections_to_servers())
            return tally.add(0.3, began)

    c, began = start(1), flag()
    tally = c.host(Tally)
    assert (c.schedule(step, tally).fetch(), tally.read()) == (1, 1)


def test_a_host_that_is_back_after_a_reset_keeps_its_servers(start, cluster, launch, host, flag):
    c, began = start(cluster=cluster), flag()
    with Proxy(cluster.address) as proxy, ThreadPoolExecutor() as pool:
        launch("server", f"--connect={proxy.address}")
        host("--no-servers")
        tally = c.host(Tally)
        added = pool.submit(tally.add, 0.3, began)
        began.wait()
        proxy.is_refusing = True
        proxy.reset()
        assert proxy.refused.wait(PATIENCE)
        proxy.is_refusing = False
        assert added.result() == 1
        assert c.schedule(lambda tally: tally.add(), tally).fetch() == 2


@pytest.mark.alone
def test_a_crowded_server_dials_again_before_its_next_method(start, cluster, launch, host, flag):
    c, began = start(2, cluster=cluster, server_timeout=3.8), flag()
    with Proxy(cluster.address) as proxy:
        launch("server", f"--connect={proxy.address}")
        host("--no-servers", workers=2)
        tally = c.host(Tally)
        c.fetch(c.gang(2, lambda tally: tally.read(), tally))  # Both workers are now connected.
        values = c.gang(2, lambda tally: tally.add(2, began), tally)
        began.wait()
        proxy.reset()
        assert sorted(c.fetch(values)) == [1, 2]


@pytest.mark.alone
def test_a_job_that_is_suspended_whole_loses_nothing(tmp_path):
    source = f"""{COUNTER}
        with coordinator.Coordinator(1, heartbeat_timeout=1) as c:
            counter = c.host(Counter)
            print(c.schedule(lambda counter: counter.add(), counter).fetch(), flush=True)
            sys.stdin.readline()
            print(counter.add(), c.statistics().workers_lost)
    """
    with script(tmp_path, source, stdin=-1) as run:
        assert run.stdout.readline() == "1\n"
        job = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        for process in reversed(job):
            process.suspend()
            time.sleep(0.1)  # Each parent has time to see that its child has stopped.
        time.sleep(1.5)  # This is the fault itself.
        for process in job:
            process.resume()
            time.sleep(0.1)
        assert run.communicate("\n", timeout=PATIENCE) == ("2 0\n", "")


def test_a_script_that_traps_sigterm_can_save_after_its_whole_job_got_one(tmp_path):
    source = f"""{COUNTER}
        import psutil
        with coordinator.Coordinator(1, grace=0) as c:
            counter, saves = c.host(Counter), c.checkpoints("run")
            c.schedule(lambda counter: counter.add(), counter).fetch()
            signal.signal(signal.SIGTERM, lambda *_: None)
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                process.terminate()
            while not c.statistics().workers_lost:
                pass
            saves.save()
            saves.restore()
            print(counter.add())
    """
    assert run_script(tmp_path, source) == "2\n"


def test_a_host_that_is_told_to_leave_keeps_its_servers_for_a_last_save(
    start, cluster, host, tmp_path
):
    c, leaving = start(cluster=cluster, grace=0), host()
    tally = c.host(Tally)
    c.schedule(lambda tally: tally.add(), tally).fetch()
    for process in leaving.family:
        process.terminate()
    wait_until(lambda: not c.statistics().workers)
    assert c.checkpoints(tmp_path / "run").save().number == 1
    c.close()
    assert leaving.wait() == 0


def test_a_leaving_host_gives_up_its_servers_after_server_grace(start, cluster, host):
    c, leaving = start(cluster=cluster, grace=0, server_grace=0.2), host()
    tally = c.host(Tally)
    leaving.process.terminate()
    assert leaving.wait() == 0
    host()
    with pytest.raises(coordinator.ServerLost):
        tally.read()


@pytest.mark.slow
def test_a_low_soft_limit_on_files_does_not_limit_the_workers(tmp_path):
    source = f"""{COUNTER}
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 4096))
        with coordinator.Coordinator(1) as c:
            counter = c.host(Counter)
            counter.add()
            c.resize(30)
            c.fetch(c.gang(30, int))
            print(counter.add(), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """
    assert run_script(tmp_path, source) == "2 128\n"


@pytest.mark.slow
def test_a_hard_limit_on_files_is_named_and_costs_no_state(tmp_path):
    source = f"""{COUNTER}
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with coordinator.Coordinator(1) as c:
            counter = c.host(Counter)
            counter.add()
            c.resize(30)
            try:
                c.fetch(c.gang(30, int))
            except coordinator.WorkerStartError as error:
                print("ulimit -n" in str(error), counter.add())
    """
    assert run_script(tmp_path, source) == "True 2\n"


@pytest.mark.slow
def test_many_large_results_can_be_kept_under_a_low_limit_on_files(tmp_path):
    source = f"""{COUNTER}
        import numpy
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with coordinator.Coordinator(1) as c:
            kept = [c.schedule(numpy.full, 2**16, n).fetch() for n in range(300)]
            print([each[-1] for each in kept] == list(range(300)), c.statistics().workers_lost)
    """
    assert run_script(tmp_path, source) == "True 0\n"
