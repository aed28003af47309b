"""Checkpoints whose every byte follows from a step number, so that a mixture of two shows."""

import random

from coordinator.checkpoints.manifest import Part


def parts(step, size=1000):
    data = random.Random(step).randbytes
    return {
        "model": Part("object", {}, {"arrays.safetensors": data(size), "state.pickle": data(10)}),
        "data": Part("dataset", {"positions": [step, step + 1]}, {}),
    }


def save(folder, *steps, size=1000):
    for step in steps:
        folder.save(parts(step, size), {"step": step})


def loaded_step(folder, size=1000):
    checkpoint, loaded = folder.load()
    assert loaded == parts(checkpoint.meta["step"], size)
    return checkpoint.meta["step"]


def steps(folder):
    return [checkpoint.meta["step"] for checkpoint in folder.list()]
