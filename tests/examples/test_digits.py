"""The demo, as users run it, and its model against a plain loop."""

import re
import sys

import numpy as np
import pytest

from examples import digits
from tests.support import COMMAND, ROOT, run

pytestmark = pytest.mark.slow


def run_example(folder, python=sys.executable, example=ROOT / "examples/digits.py"):
    shown = run(python, example, "run", cwd=folder)
    stormy, calm = re.findall(r"digest of the weights (\w+)", shown)
    assert stormy == calm
    return shown


@pytest.mark.timeout(300)
def test_the_demo_survives_its_faults_and_resumes(tmp_path):
    shown = run_example(tmp_path)
    story = "closure_retried", "cancel_all", "Step 200 is absent", "replica_caught_up"
    assert [part for part in story if part not in shown] == []
    assert shown.count("host_lost") == 3 and "steps_rolled_back" not in shown
    assert "ckpt" in run(*COMMAND, "checkpoints", "verify", tmp_path / "run")
    assert "It resumed from run" in run_example(tmp_path)


@pytest.mark.timeout(300)
@pytest.mark.alone
def test_sixteen_workers_come_within_a_point_of_a_plain_loop_on_the_same_batch(start):
    def batches(shard):
        rng = np.random.default_rng(shard.seed)
        return [(x[rows], y[rows]) for rows in rng.integers(len(x), size=(10, 8))]

    x, _, y, _ = digits.split()
    c = start(16, seed=0, threads_per_worker=1)
    opt, data = c.host(digits.Adam, digits.initial_weights()), c.dataset(batches, shards=16)
    list(c.steps(digits.micro_batch, opt, data, accumulate=16, stop=digits.STEPS))

    plain, rng = digits.Adam(digits.initial_weights()), np.random.default_rng(0)
    for rows in rng.integers(len(x), size=(digits.STEPS, 16 * 8)):
        plain.apply(digits.loss_and_grads(plain.params(), x[rows], y[rows])[1])
    ours, theirs = digits.report("ours", opt.params())[0], digits.report("plain", plain.params())[0]
    assert theirs > 0.96 and ours >= theirs - 0.01
