"""The commands of "Training on spot GPUs", as written, on machines made of network namespaces."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.clusters.conftest import CLONE_NEWNET
from tests.clusters.machines import run
from tests.clusters.metadata import Metadata
from tests.clusters.recipes import PATH
from tests.s3 import running_s3
from tests.support import ROOT

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ON_HEAD, ON_HOSTS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/spot-gpus.md").read_text(), re.S)
IMPORT = "from transformers import Trainer, TrainingArguments"

# An ordinary script. Its callback waits after a step for as long as the test holds it there.
SCRIPT = f"""
import os, time, torch, transformers
{IMPORT}

class Hold(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **others):
        print("step", state.global_step, "is done", flush=True)
        while os.path.exists(os.environ["HOLD"] + str(state.global_step)):
            time.sleep(0.01)

transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8)
rows = [dict(input_ids=row, labels=row) for row in torch.randint(50, (80, 8))]
args = TrainingArguments(
    "output", per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=24,
    learning_rate=0.01, save_steps=5, save_total_limit=2, disable_tqdm=True,
)
model = transformers.GPT2LMHeadModel(config)
trainer = Trainer(model=model, args=args, train_dataset=rows, callbacks=[Hold])
trainer.train()
trainer.save_model("final")
"""

FIREWALL = """table inet wall {
    chain input {
        type filter hook input priority 0;
        iifname "eth0" tcp flags & (syn | ack) == syn tcp dport != { 7070, 7071 } drop;
    }
}"""


class Box:
    """A machine with one core, a name, a disk and a firewall that opens only the page's ports."""

    def __init__(self, launch, number, name, lab, env):
        self.disk, self._cable, self._launch = lab / name, f"cable{number}", launch
        self.disk.mkdir()
        holder = launch("echo up; exec sleep inf", command=["unshare", "--net", "sh", "-c"])
        holder.says("up")
        self._pid = holder.process.pid
        inside = f"nsenter --net --target {self._pid}"
        run(
            f"ip link add {self._cable} up master switch type veth peer name eth0 netns {self._pid}"
        )
        steps = f"link set lo up\nlink set eth0 up\naddress add 10.77.0.{number}/24 dev eth0\n"
        run(f"{inside} ip -batch -", input=steps)
        run(f"{inside} nft -f -", input=FIREWALL)
        with self._entered():
            self.cloud = Metadata("aws")
        threading.Thread(target=self.cloud.serve_forever, daemon=True).start()
        cores = sorted(os.sched_getaffinity(0))
        core = cores[number % len(cores)]
        self._shell = f"{inside} taskset -c {core} unshare --uts --mount sh -ec"
        self._prelude = f"hostname {name}; mount --bind {lab}/hosts /etc/hosts; cd\n"
        self._env = env | {"HOME": str(self.disk), "COORDINATOR_METADATA": self.cloud.address}

    def type(self, commands):
        typed = self._prelude + re.sub("^coordinator", "exec coordinator", commands, flags=re.M)
        self.shell = self._launch(typed, command=self._shell.split(), env=self._env)
        return self.shell

    def vanish(self):
        run(f"ip link set {self._cable} down")
        self.shell.stop()

    @contextmanager
    def _entered(self):
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{self._pid}/ns/net") as its:
            assert setns(its.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(ours.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def bucket(machine, tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("seaweedfs"), "bucket", "10.77.0.1") as server:
        yield server


@pytest.fixture
def box(bucket, launch, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n10.77.0.2 head\n")
    (ssh := tmp_path / "ssh").write_text(f'#!/bin/sh\ncd {tmp_path}/"$1" && shift && exec "$@"\n')
    ssh.chmod(0o755)
    env, boxes = {"PATH": f"{tmp_path}:{PATH}", "HOLD": f"{tmp_path}/hold-"}, []

    def box(name):
        its = env | bucket.env if name == "head" else env
        boxes.append(Box(launch, len(boxes) + 2, name, tmp_path, its))
        return boxes[-1]

    yield box
    for each in boxes:
        each.cloud.shutdown()
        each.cloud.server_close()


def test_a_fleet_that_is_reclaimed_and_a_wiped_script_end_with_a_calm_runs_weights(
    box, bucket, tmp_path
):
    def start_script():
        (head.disk / "train.py").write_text(ours)
        (script := head.type(ON_HEAD)).says("coordinator worker --connect head:7070")
        return script

    def release(step):
        script.says(f"step {step} is done")
        (tmp_path / f"hold-{step}").unlink()

    ours = SCRIPT.replace(IMPORT, IMPORT.replace("transformers", "coordinator.transformers"))
    for step in (2, 13, 17):
        (tmp_path / f"hold-{step}").touch()
    head, fleet = box("head"), [box("gpu-1"), box("gpu-2")]
    script = start_script()
    for each in fleet:
        each.type(ON_HOSTS)
    script.says("has joined, with 1 worker(s)", times=2)
    script.says("uploaded s3://bucket/run/checkpoint-1\n")
    release(2)

    script.says("step 13 is done")
    assert re.search(r"a step takes [\d.]+ s on 2 worker.*: computing \d+%", script.log)
    for each in fleet:
        each.cloud.has_warned = True
    script.says("has had notice", times=2)
    release(13)
    script.says("uploaded s3://bucket/run/checkpoint-13")
    for each in fleet:
        each.vanish()
    host = (late := box("gpu-3")).type(ON_HOSTS)

    script.says("step 17 is done")
    script.says("uploaded s3://bucket/run/checkpoint-15")
    assert script.log.count("step 12 is done") == 1  # The notice has cost no step.
    script.stop()
    shutil.rmtree(head.disk)
    head.disk.mkdir()
    (tmp_path / "hold-17").unlink()
    script = start_script()
    assert host.wait() == 1 and "different token" in host.log
    host = late.type(ON_HOSTS)
    script.says("resuming from s3://bucket/run/checkpoint-15")
    assert script.wait() == host.wait() == 0

    (calm := tmp_path / "calm").mkdir()
    (calm / "train.py").write_text(ours)
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    env = os.environ | {"HOLD": f"{tmp_path}/hold-"}
    subprocess.run([*one_core, sys.executable, "train.py"], cwd=calm, env=env, check=True)
    weights = (calm / "final/model.safetensors").read_bytes()
    assert (head.disk / "final/model.safetensors").read_bytes() == weights

    kept = {path.split("/")[1] for path in bucket.files()}
    assert kept == {"checkpoint-20", "checkpoint-24", ".coordinator-ended"}
    bucket.fs.get("bucket/run/checkpoint-24", str(tmp_path / "copy"), recursive=True)
    transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "copy").save_pretrained(tmp_path / "2")
    assert (tmp_path / "2/model.safetensors").read_bytes() == weights
