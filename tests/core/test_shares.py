"""Sharing out a step's ranks among workers, and its sums among replicas."""

import random

import pytest

from coordinator.core.servers.replicas.exchanges import shares_of
from coordinator.core.steps.paces import FORGET_STEPS, Paces
from coordinator.core.steps.shares import Shares
from workers.steps.tree import Span


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_ends_soonest_and_each_team_sends_the_fewest_sums(seed):
    rng = random.Random(seed)
    paces = {worker: rng.choice([1, 1, 2, 3]) for worker in range(1, rng.randint(3, 12))}
    count, ranks = rng.randint(2, len(paces)), rng.randint(1, 70)
    groups = [list(paces)[at::count] for at in range(count)]
    shares = Shares(groups, paces.__getitem__, ranks)
    end = max(shares.workers.count(worker) * pace for worker, pace in paces.items())
    assert len(shares.workers) == ranks > sum((end - 1) // pace for pace in paces.values())
    for group in groups:
        own = [rank for rank, worker in enumerate(shares.workers) if worker in group]
        spans = {Span.around(rank, shares.goal(rank)) for rank in own}
        assert sorted(rank for span in spans for rank in span.within(ranks)) == own
        assert len(spans) <= len(own).bit_count()


def test_a_pace_ignores_the_first_micro_batch_and_a_hiccup_and_is_forgotten_in_the_end():
    paces = Paces()
    for worker, seconds in {1: [60, 1, 9, 1], 2: [60, 1.1], 3: [60, 1.2], 4: [60, 3]}.items():
        for each in seconds:
            paces.note(worker, each)
    paces.review({1, 2, 3, 4})
    assert [*map(paces.of, [1, 2, 3, 4])] == [1.1, 1.1, 1.1, 3]
    for _ in range(FORGET_STEPS):
        paces.note(1, 1)
        paces.review({1, 2, 3, 4})
    assert paces.of(4) == 1


def busiest_link(shares, are_spare):
    """In gradients, when each host that has workers brings one."""
    loads = []
    for share, is_spare in zip(shares, are_spare, strict=True):
        others = are_spare.count(False) - (not is_spare)
        loads += [(1 - share) * (not is_spare) + share * (len(shares) - 1)]
        loads += [share * others + 1 - share]
    return max(loads)


@pytest.mark.parametrize(("busy", "spare"), [(2, 1), (4, 1), (4, 4), (8, 2), (8, 16)])
def test_hosts_without_workers_relieve_the_busiest_link(busy, spare):
    shares = shares_of(are_spare := [False] * busy + [True] * spare)
    assert sum(shares) == pytest.approx(1) and min(shares[busy:]) > 0
    for share in (each / 100 / spare for each in range(101)):
        other = [(1 - spare * share) / busy] * busy + [share] * spare
        assert busiest_link(shares, are_spare) <= busiest_link(other, are_spare) + 1e-9
