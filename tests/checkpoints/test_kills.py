import json
import os
import random
import signal
import subprocess
import sys

import pytest

from coordinator.checkpoints import lock
from coordinator.checkpoints.folder import Folder
from tests.checkpoints.samples import loaded_step, save
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FILES = ["manifest.json", "model.arrays.safetensors", "model.state.pickle"]


def kill_saves(location, options, kills):
    """Kills runs that keep one checkpoint, each on the leftovers of the one before."""

    def run(step, fatal_line):
        command = [sys.executable, "-m", "tests.checkpoints.doomed_run", location]
        command += [json.dumps(argument) for argument in (options, step, fatal_line)]
        return subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT)

    folder = Folder(location, keep=1, storage_options=options)
    run(0, None)
    lines = int(run(1, None).stdout)
    newest, outcomes = 1, set()
    for step, line in enumerate([0, *random.Random(0).sample(range(1, lines), kills)], start=2):
        assert run(step, line).returncode == -signal.SIGKILL
        before, newest = newest, loaded_step(folder)
        assert newest in (before, step), f"killed at line {line} of {lines}"
        assert not [verdict for verdict in folder.verify() if verdict.problem]
        outcomes.add("new" if newest == step else "old")
    assert outcomes == {"old", "new"}
    save(folder, 1000)
    folder.close()
    return f"ckpt-{folder.list()[0].number}"


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_a_whole_checkpoint_and_leftovers_are_swept(tmp_path):
    last = kill_saves(str(tmp_path), None, kills=50)
    assert set(os.listdir(tmp_path)) == {".coordinator-lock", last}
    assert sorted(os.listdir(tmp_path / last)) == FILES


@pytest.mark.slow
def test_the_same_holds_on_s3(s3, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRE_SECONDS", 0.1)
    last = kill_saves(s3.url, s3.options, kills=15)
    assert s3.files() == {f"{last}/{name}" for name in FILES}
