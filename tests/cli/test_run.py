"""`coordinator run`, with real scripts, hosts and signals."""

import re
import signal
import stat
import textwrap

import pytest

from coordinator.clusters.lobby import Lobby
from tests.hosts import TOKEN
from tests.support import wait_until
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.tcp import Address

COUNTING = """
    import os, sys, time, numpy as np, coordinator

    def add(total):
        total.assign_add(np.random.rand(2))

    def train(stop, **options):
        with coordinator.Coordinator(seed=0) as c:
            total = c.variable(np.zeros(2), replicated=True)
            given = {name: c.checkpoints(each) for name, each in options.items()}
            for step in c.steps(add, total, accumulate=2, stop=stop, **given):
                print("step", step.number, flush=True)
                while step.number == 3 and os.path.exists(os.environ["HOLD"]):
                    time.sleep(0.01)
            print("total", total.read().tolist(), flush=True)
"""
LOADING = "while os.path.exists(os.environ['HOLD']): time.sleep(0.01)\n"


@pytest.fixture
def run(launch, tmp_path):
    """Each call has a working folder of its own, as if the disk had been wiped."""

    def run(ending, *options, arguments=(), env=None):
        (script := tmp_path / "train.py").write_text(textwrap.dedent(COUNTING) + ending)
        env = {"XDG_CONFIG_HOME": str(tmp_path), "HOLD": str(tmp_path / "hold"), **(env or {})}
        return launch("run", *options, script, *arguments, env=env)

    return run


def totals(process):
    assert process.wait() == 0
    return re.findall("^total .*", process.log, re.M)


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("print(sys.argv[1:], __name__)", 0, "['--listen', 'a b'] __main__"),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('a reason')", 1, "a reason"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 15); time.sleep(60)", 143, ""),
        ("os.kill(os.getpid(), 2); time.sleep(60)", 130, "KeyboardInterrupt"),
    ],
)
def test_the_script_gets_its_arguments_and_its_status_is_passed_on(run, ending, status, said):
    script = run(ending, arguments=["--listen", "a b"])
    assert script.wait() == status and said in script.log and "runpy" not in script.log


@pytest.mark.parametrize(
    ("options", "env", "problem"),
    [
        ("--listen=7070", {}, "'7070' is not an address. Write HOST:PORT"),
        ("--listen=192.0.2.1:7070", {}, "cannot listen on 192.0.2.1:7070"),
        ("--listen=127.0.0.1:0", {"COORDINATOR_TOKEN": "short"}, "fewer than 16 characters"),
        ("--listen=127.0.0.1:0 --token-file=absent", {}, "cannot read the token file"),
        ("--tls=off", {}, "need --listen"),
        ("--checkpoints=s4://bucket/run", {}, "cannot open a s4:// URL"),
        ("--checkpoints=/dev/null/run", {}, "cannot write to /dev/null/run"),
        ("--checkpoints=", {}, "the checkpoint path is empty"),
        ("--gpus-per-worker=1.5", {}, "must be a count, or between 0 and 1"),
    ],
)
def test_a_mistake_is_named_before_the_script_starts(run, options, env, problem):
    script = run("print('it has started')", *options.split(), env=env)
    assert script.wait() and problem in script.log
    assert "Traceback" not in script.log and "it has started" not in script.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "own"), [(signal.SIGINT, ""), (signal.SIGTERM, "checkpoints='local'")]
)
def test_a_signalled_loop_saves_and_the_same_command_resumes(run, tmp_path, number, own):
    command = f"train(6, {own})", f"--checkpoints={tmp_path / 'kept'}"
    calm = run("train(6)")
    calm.wait()
    (tmp_path / "hold").touch()
    (first := run(*command)).says("step 3")
    first.process.send_signal(number)
    (tmp_path / "hold").unlink()
    assert first.wait() == 128 + number
    assert totals(second := run(*command)) == totals(calm)
    assert f"resumed from step 3, in {tmp_path / 'kept'}" in second.log
    assert "step 1" not in second.log


@pytest.mark.slow
def test_each_training_of_a_script_resumes_from_its_own_place_even_if_one_is_skipped(run, tmp_path):
    place, phases = f"--checkpoints={tmp_path / 'kept'}", "train({}, checkpoints='{}')\n"
    first, second = phases.format(5, "a/saves"), phases.format(2, "b/saves")
    (ended,) = totals(run(first, place))
    (alone,) = totals(skipping := run(second, place))
    assert "step 1" in skipping.log and alone != ended
    assert totals(both := run(first + second, place)) == [ended, alone]
    assert re.findall(r"resumed from step (\d), in .*/(\w+)", both.log) == [
        ("5", "kept"),
        ("2", "2"),
    ]


@pytest.mark.slow
def test_two_trainings_without_names_are_refused(run, tmp_path):
    script = run("train(1); train(1)", f"--checkpoints={tmp_path / 'kept'}")
    assert script.wait() == 1 and "the script's second coordinator to train" in script.log


@pytest.mark.slow
def test_the_threads_can_be_chosen_without_an_edit(run):
    assert "with 3 thread(s) each" in run("train(7)", "--threads-per-worker=3").output()


def test_checkpoints_that_nothing_has_used_are_pointed_out(run, tmp_path):
    assert "nothing was saved in" in run("", f"--checkpoints={tmp_path / 'kept'}").output()


@pytest.mark.slow
def test_hosts_take_the_made_token_and_serve_until_the_script_has_succeeded(
    run, launch, port, tmp_path
):
    def host(**env):
        return launch(*command.split(), "--timeout=60", env=env)

    listen = f"--listen=127.0.0.1:{port}"
    (tmp_path / "hold").touch()
    (failing := run(f"{LOADING}train(1); 1 / 0", listen)).says("coordinator worker --connect")
    (command,) = re.findall("^    coordinator (.*)", failing.log, re.M)
    token = tmp_path / "coordinator/token"
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    assert token.read_text().strip() not in failing.log

    stranger, early = host(COORDINATOR_TOKEN=TOKEN), host(XDG_CONFIG_HOME=str(tmp_path))
    assert stranger.wait() == 1 and "different token" in stranger.log
    early.says("is not ready for hosts")
    (tmp_path / "hold").unlink()
    assert failing.wait() == 1

    script = run("train(1); train(2)", listen)
    assert len(totals(script)) == 2
    assert early.wait() == 0 and early.log.count("joined the coordinator") == 3


@pytest.mark.slow
def test_a_host_outwaits_its_timeout_for_a_script_that_is_still_loading(
    run, launch, port, tmp_path
):
    (tmp_path / "hold").touch()
    script = run(
        f"{LOADING}train(1)", f"--listen=127.0.0.1:{port}", env={"COORDINATOR_TOKEN": TOKEN}
    )
    script.says("listening")
    (host := launch("worker", f"--connect=127.0.0.1:{port}", "--timeout=0")).says("not ready")
    (tmp_path / "hold").unlink()
    assert totals(script) and host.wait() == 0


@pytest.mark.slow
def test_a_staying_host_that_is_told_of_a_success_gives_up_with_0(launch):
    (lobby := Lobby(Address("127.0.0.1", 0), Credentials(TOKEN))).finish(has_failed=False)
    assert launch("worker", f"--connect={lobby.address}", "--stay", "--timeout=0").wait() == 0


def test_two_coordinators_cannot_have_the_hosts_at_once(run):
    script = run("coordinator.Coordinator(), coordinator.Coordinator()", "--listen=127.0.0.1:0")
    assert script.wait() == 1 and "one coordinator at a time" in script.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "first", "second", "problem"),
    [
        ("--tls=off", "0", "", "has no GPU, and the run is on GPUs"),
        ("--tls=off", "", "0", "has GPUs, but the run is on CPUs"),
        ("--gpus-per-worker=1", "0", "", "has no GPU, and the script asks for GPUs"),
    ],
)
def test_a_host_that_would_train_on_other_hardware_says_so_and_leaves(
    run, launch, port, tmp_path, option, first, second, problem
):
    def host(devices):
        given = env | {"CUDA_VISIBLE_DEVICES": devices}
        return launch("worker", f"--connect=127.0.0.1:{port}", env=given)

    (tmp_path / "hold").touch()
    env = {"COORDINATOR_TOKEN": TOKEN, "COORDINATOR_TLS": "off"}
    script = run("train(4)", f"--listen=127.0.0.1:{port}", option, env=env)
    host(first)
    script.says("step 3")
    assert (odd := host(second)).wait() == 1 and problem in odd.log
    wait_until(lambda: problem in script.log)
    (tmp_path / "hold").unlink()
    assert totals(script)
