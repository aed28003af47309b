"""`examples/trainer.py` on real models, which it downloads from the Hugging Face Hub."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests import storms
from tests.hosts import TOKEN
from tests.support import ROOT, run, wait_until

pytest.importorskip("peft")

from tests.transformers.jobs import TIMINGS

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]

EXAMPLE = ROOT / "examples/trainer.py"
IMPORT = "from coordinator.transformers import Seq2SeqTrainer, Trainer"
TASKS = [
    "language",
    *(pytest.param(each, marks=pytest.mark.soak) for each in ("classifier", "seq2seq")),
]

# In place of the import, this gives both Trainers a coordinator with the arguments that follow.
ON_A_COORDINATOR = """
import atexit, functools, coordinator, coordinator.transformers as ours
c = coordinator.Coordinator({}, threads_per_worker=1, preload=["coordinator.transformers", "peft"])
atexit.register(c.close)
Trainer = functools.partial(ours.Trainer, coordinator=c)
Seq2SeqTrainer = functools.partial(ours.Seq2SeqTrainer, coordinator=c)
"""


def script(path, task, folder, imports, *options):
    source = EXAMPLE.read_text()
    assert IMPORT in source
    path.write_text(source.replace(IMPORT, imports))
    return [sys.executable, "-u", path, task, folder, *options]


def history(folder):
    (file,) = folder.glob("checkpoint-*/trainer_state.json")
    logs = json.loads(file.read_text())["log_history"]
    return [{key: each[key] for key in each if not key.endswith(TIMINGS)} for each in logs]


def weights(folder):
    (file,) = folder.glob("out/*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("task", TASKS)
def test_with_only_the_import_changed_it_logs_what_the_stock_trainer_does(task, tmp_path):
    for name, imports in (("ours", IMPORT), ("stock", IMPORT.replace("coordinator.", ""))):
        run(*script(tmp_path / f"{name}.py", task, tmp_path / name, imports, "--no-dropout"))
    stock = history(tmp_path / "stock")
    assert len(stock) > 12
    for mine, theirs in zip(history(tmp_path / "ours"), stock, strict=True):
        assert mine == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_kills_of_a_worker_a_machine_and_the_script_change_no_bit(task, tmp_path, launch, port):
    def command(name, folder, options):
        return script(
            tmp_path / f"{name}.py", task, tmp_path / folder, ON_A_COORDINATOR.format(options)
        )

    run(*command("calm", "calm", "1"))
    cluster = f"2, cluster=coordinator.ListeningCluster('127.0.0.1:{port}', token={TOKEN!r})"
    first, _ = (launch("worker", f"--connect=127.0.0.1:{port}", "--workers=1") for _ in range(2))
    with subprocess.Popen(
        command("doomed", "run", cluster), stdout=subprocess.PIPE, text=True
    ) as doomed:
        try:
            for step, _ in enumerate((line for line in doomed.stdout if "'loss'" in line), 1):
                if step == 1:
                    wait_until(lambda: storms.statistics(doomed.pid)["replicas"] == 2)
                    storms.kill_a_worker(doomed.pid)
                if step == 2:
                    first.stop()
                if step == 5:
                    break
        finally:
            doomed.kill()
    assert doomed.returncode == -signal.SIGKILL
    assert run(*command("resumed", "run", "3")).count("'loss'") <= 8
    assert weights(tmp_path / "run") == weights(tmp_path / "calm")


def test_sigterm_to_the_whole_job_saves(tmp_path):
    command = script(tmp_path / "ours.py", "language", tmp_path, IMPORT)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doomed:
        assert any("'loss'" in line for line in doomed.stdout)
        for process in (script_ := psutil.Process(doomed.pid), *script_.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        doomed.communicate()
    assert doomed.returncode == 128 + signal.SIGTERM and history(tmp_path)
