"""The example, as users run it and against the same loop run serially."""

import sys
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_digits

from examples import digits
from tests.samples import die_once
from tests.support import ROOT, run


def run_example(folder, python=sys.executable, example=ROOT / "examples/digits.py"):
    shown = run(python, example, "run", cwd=folder)
    assert f"after {digits.PLANNED_UPDATES} of {digits.PLANNED_UPDATES}" in shown
    return shown


@pytest.mark.slow
def test_the_example_survives_its_faults_and_resumes(tmp_path):
    shown = run_example(tmp_path)
    story = [
        "closure_retried",
        "cancel_all",
        "generation_started",
        "Caught Floating",
        "Caught Server",
    ]
    assert all(part in shown for part in story)
    assert "Resuming after epoch 40" in run_example(tmp_path)


@pytest.mark.parametrize("kills", [False, True])
def test_one_worker_gives_the_serial_weights_bit_for_bit(start, kills):
    def step(opt, data):
        number, x, y = next(data)
        _, grads = digits.loss_and_grads(opt.params(), x, y)
        if kills and number == 10:
            die_once()
        opt.apply(grads)
        if kills and number == 20:
            die_once()
        return data.shard

    x, y = load_digits(return_X_y=True)
    c = start(1, seed=0, preload=[digits.__name__])
    make = partial(digits.batches, x / 16, y)
    opt, data = c.host(digits.Adam, digits.initial_weights()), c.dataset(make, shards=1)
    shards = [c.epoch(step, opt, data)[0] for _ in range(2)]

    def serially():
        opt = digits.Adam(digits.initial_weights())
        for _, x, y in (batch for shard in shards for batch in make(shard)):
            opt.apply(digits.loss_and_grads(opt.params(), x, y)[1])
        return opt.params()

    assert c.statistics().retried == 4 * kills
    # On a worker, for the same number of BLAS threads.
    for ours, serial in zip(opt.params(), c.schedule(serially).fetch(), strict=True):
        np.testing.assert_array_equal(ours, serial, strict=True)
