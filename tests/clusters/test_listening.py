import logging
import os
import pickle
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress

import numpy as np
import pytest

import coordinator
from tests.clusters.certificates import tls_folder
from tests.hosts import TOKEN, Journal
from tests.support import PATIENCE, block, is_alive, ready_workers, wait_until
from workers.wire.protocol.frames import FrameWriter
from workers.wire.protocol.worker import BatchResult
from workers.wire.transport import admission, tcp
from workers.wire.transport.admission import Attach, Goodbye, Join, Versions, Welcome
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.handshake import Channel

slow = pytest.mark.slow


def call(cluster, note):
    channel = tcp.dial(tcp.Address.parse(cluster.address), Credentials(TOKEN))
    admission.send(channel, note)
    return channel


def is_dropped(sock):
    sock.settimeout(PATIENCE)
    with sock, suppress(ConnectionResetError):
        while sock.recv(4096):
            pass
    return True


def test_hosts_that_start_first_do_the_work_and_end_with_the_run(start, launch, port, tmp_path):
    address, tls = f"127.0.0.1:{port}", tls_folder(tmp_path / "tls")
    options = [f"--connect={address}", f"--tls={tls}"]
    worker = launch("worker", "--workers=2", "--no-servers", "--ready-file=ready", *options)
    server = launch("server", *options)
    worker.says("waiting up to 600 s")
    assert not (worker.folder / "ready").exists()

    c = start(cluster=coordinator.ListeningCluster(address, token=TOKEN, tls=tls))
    weights, offset = c.variable(np.zeros(300_000)), c.share(np.ones(300_000))
    for _ in range(10):
        c.schedule(lambda weights, offset: weights.assign_add(offset), weights, offset)
    c.join()
    assert (c.schedule(lambda weights: weights.read(), weights).fetch() == 10).all()
    assert c.schedule(lambda: os.environ.get("COORDINATOR_TOKEN")).fetch() is None
    assert {each.pid for each in ready_workers(c, 2)} < {each.pid for each in worker.family}
    assert c.statistics().servers[0].pid in {each.pid for each in server.family}
    assert (worker.folder / "ready").exists()

    family = worker.family + server.family
    c.close()
    assert (worker.wait(), server.wait()) == (0, 0)
    assert not any(is_alive(each.pid) for each in family)
    assert os.listdir(worker.folder) == os.listdir(server.folder) == ["log"]
    assert TOKEN not in worker.log + server.log


def test_a_host_drains_on_sigterm_and_a_later_one_takes_over(start, cluster, host, flag):
    c, started, release = start(cluster=cluster, grace=PATIENCE), flag(), flag()
    first = host()
    running = c.schedule(block, started, release, "finished", retries=0)
    waiting = c.schedule(os.getpid)
    started.wait()
    first.process.terminate()
    wait_until(lambda: c.statistics().workers[0].state == "stopping")
    release.set()
    assert (running.fetch(), first.wait(), waiting.done()) == ("finished", 0, False)
    second = host()
    assert waiting.fetch() in {each.pid for each in second.family}


def test_strangers_and_garbage_are_dropped_while_the_run_goes_on(
    start, cluster, host, tmp_path, caplog
):
    class Unpickled:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    c = start(cluster=cluster)
    host()
    journal = c.host(Journal)
    journal.add("before")
    (server,) = c._session.core._servers.by_id.values()
    frame = b"".join(FrameWriter(False).frame(BatchResult([pickle.dumps(Unpickled())], 0.0))[0])
    for address in map(tcp.Address.parse, (cluster.address, server.address)):
        with socket.create_connection(address):  # silent throughout
            for opening in (frame, b"closure-coordinator/raw\n" + frame, b"\xff" * 100):
                (sock := socket.create_connection(address)).sendall(opening + bytes(64))
                assert is_dropped(sock)
            with pytest.raises(ConnectionError, match="different token"):
                tcp.dial(address, Credentials("not-the-token-of-this-run"))
            oversized, truncated = (tcp.dial(address, Credentials(TOKEN)) for _ in range(2))
            oversized.write(b"\xff" * 4)
            truncated.write(b"\0\0")
            truncated.socket.shutdown(socket.SHUT_WR)
            assert is_dropped(oversized.socket) and is_dropped(truncated.socket)
            assert c.schedule(lambda journal: journal.add(), journal).fetch() == ["before"]
    assert not (tmp_path / "unpickled").exists()
    warned = {record.event for record in caplog.records if record.levelno >= logging.WARNING}
    assert warned == {"connection_refused"}
    assert TOKEN not in caplog.text


def test_a_process_of_another_run_or_of_a_lost_host_is_not_let_in(start, cluster):
    start(cluster=cluster)
    keep_alive = call(cluster, Join("ghost", admission.versions()))
    ticket = admission.receive(keep_alive, Welcome).ticket
    assert is_dropped(call(cluster, Attach(b"of another run", None)).socket)
    supervisor = call(cluster, Attach(ticket, None))
    assert supervisor.read(4)  # it is being configured
    assert is_dropped(call(cluster, Attach(ticket, None)).socket)  # a host has only one
    supervisor.socket.close()
    assert is_dropped(keep_alive.socket)
    assert is_dropped(call(cluster, Attach(ticket, None)).socket)


def test_a_host_with_another_python_is_refused_naming_both_versions(start, cluster, host):
    start(cluster=cluster)
    older = "import sys, types, coordinator.cli, workers.supervisor.remote as remote\n" + (
        "remote.admission.sys = types.SimpleNamespace(version_info=types.SimpleNamespace("
        "major=3, minor=9)); coordinator.cli.main()"
    )
    both = f"runs CPython 3.9 and the coordinator CPython 3.{sys.version_info.minor}"
    with pytest.warns(RuntimeWarning, match=both) as caught:
        refused = host(command=[sys.executable, "-c", older])
        assert refused.wait() == 1
        wait_until(lambda: caught.list)
    assert both in refused.log and "same minor version" in refused.log


def test_another_protocol_is_refused_and_other_packages_are_warned_of(start, cluster):
    start(cluster=cluster)
    ours = admission.versions()
    other = Versions(ours.protocol, ours.python, ours.packages | {"numpy": "0.1", "pip": "0.1"})
    with warnings.catch_warnings(record=True, action="always") as caught:
        channel = call(cluster, Join("old", Versions("0", ours.python, {})))
        with channel.socket:
            assert "speaks protocol 0" in admission.receive(channel, Goodbye).problem
        for _ in range(2):
            with (channel := call(cluster, Join("odd", other))).socket:
                admission.receive(channel, Welcome)
        wait_until(lambda: len(caught) >= 2)
    refusal, difference = (str(each.message) for each in caught)
    assert "Install the same release" in refusal
    assert f"Host odd has numpy 0.1 (here {np.__version__})." in difference


def test_a_port_in_use_is_named_and_is_free_again_after_the_run(start, port):
    cluster = coordinator.ListeningCluster(f"127.0.0.1:{port}", token=TOKEN)
    c = start(cluster=cluster)
    again = coordinator.ListeningCluster(cluster.address, token=TOKEN)
    with pytest.raises(OSError, match=f"listen on {cluster.address}: Address already in use. Ch"):
        start(cluster=again)
    with pytest.raises(RuntimeError, match="serves another coordinator"):
        start(cluster=cluster)
    silent = Channel(socket.create_connection(tcp.Address.parse(cluster.address)))
    silent.read(1)
    c.close()
    assert is_dropped(silent.socket)
    start(cluster=again)


def test_with_no_host_there_is_a_warning_and_then_an_error(start, cluster, monkeypatch):
    # Or one late tick could pass over both the time of the warning and the limit.
    monkeypatch.setattr("coordinator.core.watchdog.WARN_SECONDS", 0)
    c = start(cluster=cluster, start_timeout=0.6)
    with (
        pytest.warns(RuntimeWarning, match="there is no worker"),
        pytest.raises(coordinator.WorkerStartError, match=r"`start_timeout` \(0.6 s\)"),
    ):
        c.schedule(int).fetch()


def test_an_unreachable_coordinator_is_one_message(launch, port):
    address = f"127.0.0.1:{port}"
    lonely = launch("worker", f"--connect={address}", "--timeout=0")
    assert lonely.wait() == 1
    (line,) = lonely.log.splitlines()
    assert f"could not reach a coordinator at {address}" in line and "Check that" in line


@slow
def test_a_host_with_the_wrong_token_or_certificate_gives_up_at_once(start, launch, tmp_path):
    ours, other = tls_folder(tmp_path / "ours"), tls_folder(tmp_path / "other")
    start(cluster=(cluster := coordinator.ListeningCluster("127.0.0.1:0", token=TOKEN, tls=ours)))
    for token, tls, cause in [(TOKEN * 2, ours, "different token"), (TOKEN, other, "certificate")]:
        env = {"COORDINATOR_TOKEN": token, "COORDINATOR_TLS": str(tls)}
        refused = launch("worker", f"--connect={cluster.address}", env=env)
        assert refused.wait() == 1
        (line,) = refused.log.splitlines()
        assert cause in line and TOKEN not in line


@slow
@pytest.mark.anyio
async def test_the_async_api_listens_too(cluster, host):
    async with coordinator.open_coordinator(cluster=cluster) as c:
        worker = host()
        assert await (await c.schedule(pow, 2, 5)).fetch() == 32
    assert worker.wait() == 0


@slow
@pytest.mark.parametrize(
    ("listens", "calls"), [("[::1]", "[::1]"), ("", "[::1]"), ("", "127.0.0.1")]
)
def test_ipv6_and_every_interface(own_network, start, launch, listens, calls):
    c = start(cluster=coordinator.ListeningCluster(f"{listens}:7070", token=TOKEN))
    launch("worker", "--workers=1", f"--connect={calls}:7070")
    assert c.schedule(lambda journal: journal.add(1), c.host(Journal)).fetch() == [1]


@slow
@pytest.mark.parametrize("victim", ["host", "supervisor"])
def test_a_killed_host_or_supervisor_leaves_nothing_behind(start, cluster, host, flag, victim):
    def first_attempt_hangs(started):
        if not started.is_set():
            os.system("setsid sleep 999 &")
            block(started)
        return "retried"

    c, started = start(cluster=cluster), flag()
    worker = host()
    value = c.schedule(first_attempt_hangs, started)
    started.wait()
    _, supervisor, *rest = worker.family
    (scratch,) = worker.scratch
    assert len(rest) == 2
    (worker.process if victim == "host" else supervisor).kill()
    wait_until(lambda: not any(is_alive(each.pid) for each in (supervisor, *rest)))
    wait_until(lambda: not scratch.exists())
    if victim == "host":
        host()
    assert value.fetch() == "retried"


@slow
def test_a_host_outlives_a_killed_coordinator_and_joins_the_next(start, launch, port):
    address = f"127.0.0.1:{port}"
    program = (
        "import coordinator, time\n"
        f"c = coordinator.Coordinator(cluster=coordinator.ListeningCluster({address!r}))\n"
        "c.schedule(lambda: print('running') or time.sleep(999)).fetch()"
    )
    first = launch("-c", program, command=[sys.executable])
    worker = launch("worker", "--workers=1", f"--connect={address}")
    first.says("] running")
    _, *old = worker.family
    first.process.kill()
    worker.says("calling again")
    assert not any(is_alive(each.pid) for each in old)
    with start(cluster=coordinator.ListeningCluster(address, token=TOKEN)) as c:
        assert c.schedule(pow, 2, 5).fetch() == 32
    assert worker.wait() == 0


@pytest.mark.alone
def test_a_paused_coordinator_keeps_its_hosts(launch, port, flag):
    address, resumed = f"127.0.0.1:{port}", flag()
    program = f"""if True:
        import coordinator, os, signal
        cluster = coordinator.ListeningCluster({address!r})
        with coordinator.Coordinator(cluster=cluster, heartbeat_timeout=1) as c:
            def chatter(parent):
                os.kill(parent, signal.SIGSTOP)
                while not os.path.exists({resumed.path!r}):
                    print("x" * 100_000)
            c.schedule(chatter, os.getpid(), retries=0)
    """
    worker = launch("worker", "--workers=1", f"--connect={address}")
    paused = launch("-c", program, command=[sys.executable])
    wait_until(lambda: paused.process.status() == "stopped")
    time.sleep(4)  # the pause itself, which fills every buffer on the way
    resumed.set()
    paused.process.send_signal(signal.SIGCONT)
    assert (paused.wait(), worker.wait()) == (0, 0)
    assert "calling again" not in worker.log


@slow
def test_a_host_whose_preload_fails_does_not_come_back_to_fail_again(start, cluster, host):
    c = start(cluster=cluster, preload=["a_module_that_nobody_has"])
    value, broken = c.schedule(int), host()
    with pytest.raises(coordinator.WorkerStartError, match="a_module_that_nobody_has"):
        value.fetch()
    assert broken.wait() == 1
    assert "`preload`" in broken.log


@slow
def test_sigterm_ends_a_host_that_is_still_calling(launch, port):
    lonely = launch("server", f"--connect=127.0.0.1:{port}")
    lonely.says("waiting")
    lonely.process.terminate()
    assert lonely.wait() == 0


@pytest.mark.parametrize("is_joined", [False, True])
def test_until_success_makes_sigterm_a_failure(start, launch, port, is_joined):
    if is_joined:
        start(cluster=coordinator.ListeningCluster(f"127.0.0.1:{port}", token=TOKEN))
    host = launch("worker", f"--connect=127.0.0.1:{port}", "--workers=1", "--until-success")
    host.says("joined" if is_joined else "waiting")
    host.process.terminate()
    assert host.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("error", [ValueError(), SystemExit(143), KeyboardInterrupt()])
def test_until_success_has_a_host_wait_for_a_script_that_failed(launch, port, error):
    def run_script(ending, workers):
        cluster = coordinator.ListeningCluster(f"127.0.0.1:{port}", token=TOKEN)
        with suppress(type(ending)), coordinator.Coordinator(cluster=cluster) as c:
            ready_workers(c, workers)
            raise ending

    command = "worker", f"--connect=127.0.0.1:{port}", "--workers=1"
    plain, waiting = launch(*command), launch(*command, "--until-success")
    run_script(error, workers=2)
    assert plain.wait() == 0
    run_script(SystemExit(0), workers=1)
    assert waiting.wait() == 0 and "saw the script fail" in waiting.log
