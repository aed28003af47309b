"""A short LoRA form of the distilgpt2 example. It downloads the model from the Hugging Face Hub."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]

COMMAND = [sys.executable, ROOT / "examples/gpt2.py", "--lora", "--steps=6"]


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    pytest.importorskip("peft")
    return run(*COMMAND, tmp_path_factory.mktemp("calm"), "--workers=1")


def test_with_sums_in_bfloat16_the_loss_follows_that_of_float32(calm, tmp_path):
    def losses(output):
        return [*map(float, re.findall(r"\d+\.\d{3}", output))]

    narrow = run(*COMMAND, tmp_path, "--wire-dtype=bfloat16")
    assert len(losses(calm)) == 8 and losses(narrow) == pytest.approx(losses(calm), abs=0.01)
    assert narrow.split()[-1] != calm.split()[-1]


def test_killed_workers_a_killed_script_and_more_workers_give_the_same_weights(calm, tmp_path):
    peft = pytest.importorskip("peft")
    stormy = [*COMMAND, tmp_path / "stormy", "--kill-every=2", "--save-seconds=0"]
    with subprocess.Popen(stormy, stdout=subprocess.PIPE, text=True) as doomed:
        assert any(line.startswith("step 4") for line in doomed.stdout)
        doomed.kill()
    resumed = run(*stormy, "--workers=3")

    assert "step 1:" not in resumed and resumed.splitlines()[-1] == calm.splitlines()[-1]
    before, after = map(float, re.search(r"loss (\S+), then (\S+)\.", calm).groups())
    assert after < before
    exported = peft.load_peft_weights(str(tmp_path / "stormy/export"))
    assert all(tensor.any() for tensor in exported.values())
