"""Hosts in network namespaces of their own, joined by a bridge, and cut off by nftables."""

import importlib
import logging
import os
import socket
import subprocess
import time

import numpy as np
import pytest

import coordinator
from tests.clusters.machines import ADDRESS
from tests.clusters.recipes import TRAINING_PATIENCE, calm_digest
from tests.hosts import TOKEN, Journal
from tests.support import COMMAND, block, is_alive, ready_workers, wait_until

pytestmark = pytest.mark.alone


@pytest.fixture
def cluster():
    return coordinator.ListeningCluster(ADDRESS, token=TOKEN)


@pytest.mark.timeout(TRAINING_PATIENCE)
def test_digits_train_while_a_host_is_cut_off_and_reconnected(machine, cluster, caplog):
    from examples import digits

    def seen(event, host=None):
        records = [each for each in caplog.records if getattr(each, "event", None) == event]
        return sum(host is None or each.host == host.name for each in records)

    machines = [machine(), victim := machine(), machine("server")]
    caplog.set_level(logging.INFO, "coordinator")
    with coordinator.Coordinator(2, cluster=cluster, seed=0, threads_per_worker=1) as c:
        opt, data = digits.setting(c)
        for step in c.steps(digits.micro_batch, opt, data, accumulate=4, stop=digits.STEPS):
            if step.number == 200:
                wait_until(lambda: seen("worker_ready", victim))
                victim.cut_off()
            elif step.number == 300:
                wait_until(lambda: seen("host_lost", victim) == 1)
                before = seen("worker_ready", victim)
                victim.reconnect()
                wait_until(lambda before=before: seen("worker_ready", victim) > before)
        assert digits.report("cut off", opt.params())[1] == calm_digest()
    assert seen("host_joined", victim) == 2
    assert [each.host.wait() for each in machines] == [0, 0, 0]


def test_an_old_attempts_result_and_writes_are_refused(machine, start, cluster, flag):
    started, release, refused = flag(), flag(), flag()

    def step(journal):
        attempt = coordinator.current().attempt
        journal.add(f"first write of attempt {attempt}")
        if attempt == 0:
            block(started, release)
            try:
                journal.add("a stale write")
            except coordinator.Interrupted:
                refused.set()
        return attempt

    victim, _ = machine(), machine("server")
    c = start(cluster=cluster, heartbeat_timeout=2)
    value = c.schedule(step, journal := c.host(Journal))
    started.wait()
    victim.host.process.suspend()  # so that it cannot notice, and the old attempt lives on
    _, supervisor, _ = victim.host.family
    supervisor.suspend()
    victim.cut_off()
    machine()
    assert value.fetch() == 1
    victim.reconnect()
    release.set()
    refused.wait()
    supervisor.resume()
    victim.host.process.resume()
    ready_workers(c, 2)
    assert (value.fetch(), journal.add()) == (1, ["first write of attempt 0"])


def test_cancel_all_returns_while_a_host_is_cut_off_and_the_host_stops_its_own_workers(
    machine, start, cluster, flag
):
    victim, _ = machine(), machine("server")
    grace, heartbeat_timeout, started = 2, 3, flag()
    c = start(cluster=cluster, grace=grace, heartbeat_timeout=heartbeat_timeout)
    journal = c.host(Journal)
    value = c.schedule(block, started)
    worker = started.wait()
    victim.cut_off()
    began = time.monotonic()
    c.cancel_all()
    print(f"cancel-all took {(seconds := time.monotonic() - began):.2f} s")
    assert seconds < grace + heartbeat_timeout  # the promise, and not a measure of speed
    with pytest.raises(coordinator.ClosureCancelled):
        value.fetch()

    victim.host.says("calling again")
    assert not is_alive(worker)
    victim.reconnect()
    assert c.schedule(lambda j: j.add(socket.gethostname()), journal).fetch() == [victim.name]


def test_modules_and_checkpoints_need_no_shared_file_system(
    machine, start, cluster, private, monkeypatch
):
    (private / "unshared").mkdir()
    (private / "unshared/__init__.py").write_text("from unshared.model import Model, step")
    (private / "unshared/model.py").write_text(
        "class Model:\n    steps = 0\n    def step(self): self.steps += 1; return self.steps\n"
        "def step(model, weights): weights.assign_add(1.0); return model.step()"
    )
    monkeypatch.syspath_prepend(private)
    unshared = importlib.import_module("unshared")
    machines = [machine(), machine("server"), machine("server")]
    initial = np.random.default_rng(0).random((1000, 1000))

    def open_run():
        c = start(cluster=cluster, servers=2)
        wait_until(lambda: len(c._session.core._staffing.hosts) == 3)
        state = c.host(unshared.Model), c.variable(initial, shards=2)
        return c, state, c.checkpoints(private / "run")

    c, state, saves = open_run()
    assert c.schedule(os.listdir, str(private)).fetch() == []
    assert len({server.host for server in c.statistics().servers}) == 2
    assert c.schedule(unshared.step, *state).fetch() == 1
    saves.save({"steps": 1})
    c.close()
    assert [each.host.wait() for each in machines] == [0, 0, 0]
    subprocess.run([*COMMAND, "checkpoints", "verify", private / "run"], check=True)

    machines = [machine(), machine("server"), machine("server")]
    c, (model, weights), saves = open_run()
    assert saves.restore() == {"steps": 1}
    assert (weights.read() == initial + 1).all()
    assert c.schedule(unshared.step, model, weights).fetch() == 2


def test_other_machines_reach_a_server_that_joined_through_loopback(machine, start, launch):
    c = start(cluster=coordinator.ListeningCluster(":7070", token=TOKEN))
    launch("server", "--connect=127.0.0.1:7070")
    machine()
    assert c.schedule(lambda journal: journal.add(1), c.host(Journal)).fetch() == [1]
