import os
import signal
from fractions import Fraction

import numpy as np
import pytest

from coordinator import (
    ClosureCancelled,
    ClosureTimeout,
    CoordinatorError,
    WorkerCrashed,
    current,
)
from tests.samples import Journal, die_once
from tests.support import Flag, block, fail, ready_workers, wait_until


def total():
    return current().all_reduce(current().rank + 1)


def test_collectives_give_every_member_the_same_answer(start):
    def member():
        me = current()
        mine = np.array([me.rank, 5 - me.rank])
        reduced = [me.all_reduce(mine, op).tolist() for op in ("sum", "mean", "prod", "min", "max")]
        large = me.all_reduce({"w": [np.full(100_000, me.rank)], "n": 1})
        large["w"][0] += 1
        me.barrier()
        return me.size, reduced, large["w"][0][-1], large["n"], me.broadcast(os.getpid(), root=2)

    c = start(3)
    results = c.fetch(c.gang(3, member))
    reduced = [[3, 12], [1, 4], [0, 60], [0, 3], [2, 5]]
    assert results == [(3, reduced, 4, 3, c.statistics().workers[2].pid)] * 3
    assert c.fetch(c.gang(1, total)) == [1]


def test_collectives_are_awaited_in_an_async_def_and_a_cancel_ends_them(start, flag):
    async def member(stuck):
        if stuck and current().rank == 1:
            block(stuck)
        return await current().all_reduce(1)

    for backend in ("trio", "asyncio"):
        c = start(2, async_backend=backend, grace=999)
        members = c.gang(2, member, stuck := flag())
        stuck.wait()
        members[0].cancel()
        assert c.join() and c.fetch(c.gang(2, member, None)) == [2, 2]


def test_members_settle_together(c, flag):
    quick, slow = c.gang(
        2, lambda *flags: current().rank and block(*flags), flag(), release := flag()
    )
    wait_until(lambda: sorted(each.state for each in c.statistics().workers) == ["busy", "idle"])
    assert not (quick.done() or slow.done())
    release.set()
    assert c.fetch([quick, slow]) == [0, None]


@pytest.mark.parametrize("rounds", [0, 1], ids=["forming", "later"])
def test_a_member_that_fails_is_cancelled_or_times_out_releases_the_others(start, flag, rounds):
    def member(end, stuck):
        for _ in range(rounds):
            total()
        if current().rank == 1:
            stuck.set()
            end()
        return total()

    c = start(2, grace=999)
    for end, options, outcome in [
        (fail, {}, ValueError),
        (fail, {"isolate": True}, ValueError),
        (signal.pause, {"timeout": 0.1}, ClosureTimeout),
        (signal.pause, {}, ClosureCancelled),
    ]:
        members = c.gang(2, member, end, stuck := flag(), **options)
        if outcome is ClosureCancelled:
            stuck.wait()
            members[0].cancel()
        with pytest.raises(outcome):
            c.fetch(members)
        assert all(each.done() for each in members)
        assert c.fetch(c.gang(2, total)) == [3, 3]
    assert (c.generation, c.statistics().workers_lost) == (2, 0)


def test_a_lost_member_retries_the_whole_gang_whose_writes_count_once(c):
    def member(journal):
        journal.add(current().rank)
        total()
        if current().rank == 1:
            die_once()
        return current().attempt, total()

    journal = c.host(Journal)
    assert c.fetch(c.gang(2, member, journal)) == [(1, 3), (1, 3)]
    assert sorted(journal.read()) == [0, 1]
    with pytest.raises(WorkerCrashed):
        c.fetch(c.gang(2, lambda: total() if current().rank else die_once(99), retries=1))


def test_an_error_that_a_peers_death_caused_is_retried_in_a_gang_with_a_rendezvous(c, tmp_path):
    def member(victim):
        address = current().rendezvous
        if current().attempt == 0 and current().rank == 1:
            block(victim)
        elif current().attempt == 0:
            os.kill(victim.wait(), signal.SIGKILL)
            raise ConnectionResetError("closed by peer")
        return address

    first, second = c.fetch(c.gang(2, member, Flag(tmp_path / "victim"), rendezvous=True))
    assert first == second and first.startswith("tcp://127.0.0.1:")
    with pytest.raises(ValueError, match="on purpose"):
        c.fetch(c.gang(2, fail, rendezvous=True))
    assert c.generation == 1


@pytest.mark.shared
def test_members_that_disagree_get_an_error_that_names_it(c):
    for member, kind, text in [
        (
            lambda me: me.barrier() if me.rank else total(),
            ValueError,
            r"all_reduce.* but .*barrier",
        ),
        (lambda me: me.all_reduce(np.ones(me.rank + 1)), ValueError, r"\(1,\).* but .*\(2,\)"),
        (lambda me: me.broadcast(1, root=me.rank), ValueError, r"root=0.* but .*root=1"),
        (lambda me: me.rank or me.barrier(), ValueError, "member 1 returned without calling"),
        (lambda me: me.all_reduce(1, "median"), ValueError, "`op` must be one of"),
        (lambda me: me.all_reduce("text"), TypeError, "numbers and arrays"),
        (lambda me: me.rendezvous, RuntimeError, "rendezvous=True"),
    ]:
        with pytest.raises(kind, match=text):
            c.fetch(c.gang(2, lambda member: member(current()), member))
    with pytest.raises(RuntimeError, match="not in a gang"):
        c.schedule(total).fetch()


def test_a_gang_larger_than_the_cluster_is_refused_even_once_it_is_queued(c, flag):
    with pytest.raises(ValueError, match="gang of 3 needs 3 workers, and there are 2"):
        c.gang(3, total)
    ready_workers(c, 2)
    c.schedule(block, flag(), release := flag())
    members = c.gang(2, total)
    c.resize(1)
    release.set()
    with pytest.raises(CoordinatorError, match="gang of 2 cannot start on 1 worker"):
        c.fetch(members)


@pytest.mark.shared
def test_a_mean_of_small_integers_does_not_wrap_and_booleans_are_counted(c):
    def member():
        me = current()
        assert me.all_reduce(np.int8(100) if me.rank else 100, "mean") == 100
        third = me.all_reduce(Fraction(1, 3), "mean")
        return me.all_reduce(np.uint8([200]), "mean").tolist(), me.all_reduce(np.True_), third

    assert c.fetch(c.gang(2, member)) == [([200], 2, Fraction(1, 3))] * 2
