import functools
import gc
import operator
import re
import subprocess
import sys
import weakref

import pytest

from coordinator.core.backlog import Backlog
from coordinator.core.queue import ClosureQueue
from tests.simulation.kills import kill_workers
from tests.simulation.program import simulate
from tests.simulation.referee import Broken
from tests.support import ROOT
from workers.server.ledger import Ledger
from workers.steps.tree import RankTree

refuses = Ledger.refuses


def total_from_the_right(tree):
    """This is the right sum in exact arithmetic, but not with floats."""
    return functools.reduce(operator.add, [tree.sums[each] for each in sorted(tree.sums)][::-1])


def add_later(tree, span, total):
    tree.sums[span] = total


# What to take out, what to put in its place, and what must then be seen to go wrong.
SAFEGUARDS = {
    "generation check": (
        (ClosureQueue, "is_draining", lambda self, closure: False),
        "do not count the attempts of their generations",
    ),
    "fence": (
        (Ledger, "refuses", lambda self, stamp: False),
        "had a write applied after it had settled",
    ),
    "fence against old generations": (
        (Ledger, "refuses", lambda self, stamp: stamp.worker in self._banned),
        "had a write applied past its generation's fence",
    ),
    "fence against lost workers": (
        (Ledger, "refuses", lambda self, s: refuses(self, s) and s.generation < self._generation),
        "had a write applied (twice|after it had settled)",
    ),
    "write de-duplication": (
        (Ledger, "find", lambda self, invoke, stamp: None),
        "had a write applied twice",
    ),
    "fixed order of sums": (
        (RankTree, "add", add_later, RankTree, "finish", total_from_the_right),
        "the weights are",
    ),
    "checkpoint's hold on new closures": (
        (Backlog, "hold_from", lambda self, number: None),
        "were running during a save|writes were applied after a restore",
    ),
}
QUICK = ("generation check", "fence against old generations", "write de-duplication")


@pytest.mark.parametrize(
    "seeds",
    [range(50), pytest.param(range(50, 600), marks=pytest.mark.slow)],
    ids=["a few", "hundreds"],
)
def test_random_programs_keep_the_promises_under_random_faults(seeds):
    counts = [simulate(seed).counts for seed in seeds]
    did = (
        "gang",
        "epoch",
        "reports",
        "restored",
        "writes",
        "retried",
        "cancelled",
        "pause",
        "step",
    )
    for met in (*did, "Boom", "WorkerCrashed"):
        assert any(each[met] for each in counts), f"no run met {met}"


@pytest.mark.parametrize(
    "safeguard",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in SAFEGUARDS],
)
def test_the_simulation_fails_without(safeguard, monkeypatch):
    patch, symptom = SAFEGUARDS[safeguard]
    for at in range(0, len(patch), 3):
        monkeypatch.setattr(*patch[at : at + 3])
    # Searched for, as any change to the messages gives each seed another run.
    for seed in range(2000):
        try:
            simulate(seed)
        except Broken as broken:
            if re.search(symptom, str(broken)):
                print(broken)
                monkeypatch.undo()
                simulate(seed)
                return
    pytest.fail(f"no seed missed the {safeguard}")


def test_a_seed_gives_the_same_run_again_and_another_seed_does_not():
    first, second = ([simulate(seed).referee.history for seed in range(8)] for _ in range(2))
    assert first == second
    assert len(set(map(tuple, first))) == len(first)


def test_a_run_that_has_ended_leaves_nothing_in_memory():
    worlds = [weakref.ref(simulate(seed).referee._world) for seed in range(30)]
    for _ in range(3):  # A handle's finalizer lets go of more, for the next collection.
        gc.collect()
    assert [seed for seed, world in enumerate(worlds) if world() is not None] == []


@pytest.mark.slow
def test_a_seed_gives_the_same_run_in_another_interpreter():
    command = [sys.executable, "-m", "tests.simulation.soak", "--replay"]
    for seed in range(3):
        replay = subprocess.check_output([*command, str(seed)], cwd=ROOT, text=True)
        assert replay.splitlines() == simulate(seed).referee.history


@pytest.mark.slow
def test_real_kills_leave_counters_exact_and_memory_and_descriptors_flat():
    assert kill_workers(60).retried > 0
