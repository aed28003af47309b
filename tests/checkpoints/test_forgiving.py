"""Restoring into a run that is not laid out as the saving one was."""

import os

import numpy as np
import pytest

from coordinator import CheckpointError
from tests.steps.regression import Regression, micro_batch, setting


def test_only_loads_the_handles_given_and_leaves_the_rest_alone(start, tmp_path):
    first = start(0, seed=1)
    model, data = setting(first)
    list(first.steps(micro_batch, model, data, stop=4, checkpoints=first.checkpoints(tmp_path)))
    trained = model.read()

    c = start(0, seed=2)
    model, added, saves = c.host(Regression), c.variable(np.ones(2)), c.checkpoints(tmp_path)
    with pytest.raises(CheckpointError, match="only="):
        saves.restore()
    assert saves.restore(only=[model]) == {}
    assert (model.read() == trained).all() and added.read().all() and c.global_step == 0
    with pytest.raises(CheckpointError, match="variable-0"):
        saves.restore(only=[added])
    with pytest.raises(ValueError, match="`only` takes hosted objects"):
        saves.restore(only=["model"])


@pytest.mark.parametrize(("saved", "restored"), [(1, 3), (3, 1), (2, 5), (5, 3)])
def test_a_variable_restores_into_any_number_of_shards(start, tmp_path, saved, restored):
    c, array = start(0, servers=2), np.arange(22.0).reshape(11, 2)
    variable = c.variable(array, saved, name="table")
    c.checkpoints(tmp_path).save()
    c = start(0, servers=2)
    variable = c.variable(np.zeros_like(array), restored, name="table")
    c.checkpoints(tmp_path).restore()
    assert (variable.read() == array).all()


def test_a_variable_is_built_on_its_servers_from_a_function(start):
    c = start(1, servers=2)
    variable = c.variable(
        lambda rows: [[row, os.getpid()] for row in rows], 2, shape=(3, 2), dtype=int
    )
    first, second = (each.pid for each in c.statistics().servers)
    assert variable.read().tolist() == [[0, first], [1, first], [2, second]]
    with pytest.raises(ValueError, match=r"gave shape \(1,\)"):
        c.variable(lambda rows: [0], shape=(3, 2))
