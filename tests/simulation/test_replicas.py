import gc
import re
import weakref

import pytest

from coordinator.core.servers.replicas.log import Log
from tests.simulation.host_kills import kill_hosts
from tests.simulation.referee import Broken
from tests.simulation.replicas import EVENTS, HAS_TORCH, NETWORK_FAULTS, POINTS, simulate
from tests.support import ROOT, run_script
from workers.steps.contributions import Contributions

offer = Contributions.offer
needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="flats need PyTorch")


def offer_any_attempt(contributions, sent, total, buckets):
    """Of two attempts of a rank that reach one replica, the first stands."""
    if buckets is None:
        total = (
            vars(contributions).setdefault("first", {}).setdefault((sent.target, sent.rank), total)
        )
    offer(contributions, sent, total, buckets)


# What to take out, what to put in its place, and what must then be seen to go wrong.
SAFEGUARDS = {
    "names on attempts": (Contributions, "offer", offer_any_attempt, "weights"),
    "check of what was streamed": (
        "workers.torch.worker.gradients._is_in",
        lambda *_: True,
        "weights",
    ),
    "tags on chunks": (
        "workers.steps.exchange._tag",
        lambda flat, span: hash(span) % 2**56,
        "weights",
    ),
    "comparison of digests": (Log, "_dissent", lambda *_: None, "differ in silence"),
    "keeping of the last copy": (
        "coordinator.core.servers.replicas.group.Replicas.is_worth_keeping",
        lambda *_: False,
        "ServerLost|current replica",
    ),
}


@pytest.mark.parametrize(
    "seeds",
    [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)],
    ids=["a few", "hundreds"],
)
def test_replicas_agree_and_no_step_is_undone_under_random_faults(seeds):
    counts = [simulate(seed).counts for seed in seeds]
    for met in (*EVENTS, *NETWORK_FAULTS, "struck", "compared"):
        assert any(each[met] for each in counts), f"no run met {met}"
    for point in POINTS if len(seeds) > 100 and HAS_TORCH else ():
        assert any(each[f"struck at {point}"] for each in counts), f"no fault came at {point}"


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_the_simulation_fails_without(safeguard, monkeypatch):
    *patch, symptom = SAFEGUARDS[safeguard]
    monkeypatch.setattr(*patch)
    for seed in range(500):
        try:
            simulate(seed)
        except Broken as broken:
            if re.search(symptom, str(broken)):
                return
    pytest.fail(f"no seed missed the {safeguard}")


def test_a_run_that_has_ended_leaves_nothing_in_memory():
    runs = [weakref.ref(simulate(seed)) for seed in range(8)]
    for _ in range(3):
        gc.collect()
    assert not any(run() for run in runs)


def test_a_seed_gives_the_same_run_again():
    first, second = ([simulate(seed).history for seed in range(4)] for _ in range(2))
    assert first == second


@needs_torch
@pytest.mark.slow
def test_real_hosts_are_killed_and_each_step_is_applied_once():
    assert kill_hosts(5).steps > 1


def test_replicas_of_numpy_objects_need_no_pytorch(tmp_path):
    source = f"""
        import sys
        sys.modules["torch"] = None
        sys.path.insert(0, {str(ROOT)!r})
        from tests.simulation.replicas import simulate
        print(any([simulate(seed).counts["compared"] for seed in range(10)]))
    """
    assert run_script(tmp_path, source) == "True\n"
