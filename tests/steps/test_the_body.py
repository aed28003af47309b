"""What a loop's body keeps, decides and schedules is the same after a resume or a rollback."""

import pickle
import random
import threading
import time

import numpy as np
import pytest

import coordinator
from coordinator import CheckpointError, current
from coordinator.testing import SimulatedCluster
from tests.steps.regression import kill_server, micro_batch, setting


def loop(c, saves, model, data, **options):
    return c.steps(micro_batch, model, data, accumulate=3, checkpoints=saves, **options)


# `c.state`


def test_a_state_is_resumed_and_a_value_that_is_newer_than_the_checkpoint_is_kept(start, tmp_path):
    with start() as c:
        progress, parts = c.state(seen=[], best=np.zeros(1)), setting(c)
        for step in loop(c, c.checkpoints(tmp_path), *parts, stop=3):
            progress.seen.append(step.number)
            progress.best = np.arange(step.number)
    with start() as c:
        progress, parts = c.state(seen=[], best=np.zeros(1), added=5), setting(c)
        for step in loop(c, c.checkpoints(tmp_path), *parts, stop=4):
            progress.seen.append(step.number)
        assert (progress.seen, [*progress.best], progress.added) == ([1, 2, 3, 4], [0, 1, 2], 5)


def test_a_state_is_rolled_back_with_the_weights(start, tmp_path):
    c, bodies = start(), []
    progress, parts = c.state(total=0), setting(c)
    for step in loop(c, c.checkpoints(tmp_path), *parts, stop=4):
        progress.total += step.number
        bodies.append(step.number)
        if len(bodies) == 2:
            c.checkpoints(tmp_path).save()
        if len(bodies) == 3:
            kill_server(c)
    assert bodies == [1, 2, 3, 3, 4] and progress.total == 10


@pytest.mark.parametrize("leaves", [False, True])
def test_a_change_after_the_bodys_own_save_is_not_lost(start, tmp_path, leaves):
    with start(0) as c:
        progress, saves = c.state(bad=0), c.checkpoints(tmp_path)
        for _ in loop(c, saves, *(parts := setting(c)), stop=1):
            saves.save()
            progress.bad = 1
            if leaves:
                break
    c = start(0)
    progress, parts = c.state(bad=0), setting(c)
    c.checkpoints(tmp_path).restore()
    assert progress.bad == 1 and parts[0].count() == 1


def test_a_value_that_cannot_be_saved_is_refused_at_once(start):
    c = start(1)
    with pytest.raises(CheckpointError, match="'lock' of a state"):
        c.state(fine=1, lock=threading.Lock())
    progress = c.state(best=1)
    for wrong in (threading.Lock(), c.variable(np.zeros(1))):
        with pytest.raises(CheckpointError, match="'best' of a state"):
            progress.best = wrong
    with pytest.raises(AttributeError, match=r"no value 'bets', only \['best'\]"):
        _ = progress.bets
    assert c.schedule(vars, progress).fetch() == {"best": 1}


# Labels


def test_keep_spares_a_label_until_a_later_save_takes_it(start, tmp_path):
    c = start(0)
    progress, saves = c.state(at=0), c.checkpoints(tmp_path, keep=2)
    for progress.at, label in enumerate(["best", "first", None, "best", None, None, None]):
        saves.save(label=label)
    kept = [(each.number, each.label) for each in saves.list()]
    assert kept == [(2, "first"), (4, "best"), (6, None), (7, None)]
    saves.restore("best")
    assert progress.at == 3
    with pytest.raises(CheckpointError, match=r"label 'bets', only \['best', 'first'\]"):
        saves.restore("bets")


@pytest.mark.parametrize("wrong", ["", 5, "a\nb", "x" * 201])
def test_a_label_is_a_short_line_of_text(start, tmp_path, wrong):
    with pytest.raises((TypeError, ValueError), match="a label"):
        start(0).checkpoints(tmp_path).save(label=wrong)


# `step.finish`


@pytest.mark.anyio
@pytest.mark.parametrize("staleness", [0, 2])
async def test_a_finished_loop_trains_no_further_when_it_is_run_again(tmp_path, staleness):
    async def run():
        async with coordinator.open_coordinator(2) as c:
            total, saves = await c.variable(np.zeros(1), replicated=True), c.checkpoints(tmp_path)
            options, numbers = {"checkpoints": saves, "max_staleness": staleness}, []
            async for step in c.steps(lambda total: total.assign_add(1), total, **options):
                numbers.append(step.number)
                if step.number == 2:
                    await saves.save(label="best")
                if step.number == 4:
                    step.finish()
            at_end = (await total.read()).item()
            await saves.restore("best")
            return numbers, at_end, (await total.read()).item()

    assert await run() == ([1, 2, 3, 4], 4, 2)
    assert await run() == ([], 4, 2)


def test_the_next_loop_of_the_script_still_trains_and_resumes(start, tmp_path):
    def run(stop):
        with start(0) as c:
            parts, saves = setting(c), c.checkpoints(tmp_path)
            first = [step.finish() or step.number for step in loop(c, saves, *parts)]
            return first, [step.number for step in loop(c, saves, *parts, stop=stop)]

    assert run(stop=3) == ([1], [2, 3])
    assert run(stop=4) == ([], [4])


def test_finish_is_refused_once_its_loop_has_ended(start):
    c = start(0)
    (step,) = loop(c, None, *setting(c), stop=1)
    assert pickle.loads(pickle.dumps(step)) == step
    with pytest.raises(RuntimeError, match="body of the loop"):
        step.finish()


@pytest.mark.trio
@pytest.mark.parametrize("seed", range(5))
async def test_early_stopping_finds_its_best_step_while_simulated_hosts_are_lost(
    seed, tmp_path, autojump_clock
):
    def climb(position):
        time.sleep(1)
        position.assign_add(1)

    cluster = SimulatedCluster(seed, hosts=3, server_host=False)
    async with coordinator.open_coordinator(3, cluster=cluster) as c:
        position, saves = await c.variable(0.0, replicated=True), c.checkpoints(tmp_path, keep=1)
        progress = c.state(best=99, bad=0)
        with cluster.chaos(every=1, faults=["kill"]):
            async for step in c.steps(climb, position, checkpoints=saves, retries=99):
                loss = abs(await position.read() - 5)
                progress.bad = 0 if loss < progress.best else progress.bad + 1
                if loss < progress.best:
                    progress.best = loss
                    await saves.save(label="best")
                if progress.bad == 3:
                    step.finish()
        assert c.global_step == 8 and c.statistics().workers_lost
        await saves.restore("best")
        assert (await position.read(), progress.best, progress.bad) == (5, 0, 0)


# Closures


def draw():
    return current().rng.random(), random.random(), np.random.rand()


def test_closures_in_the_body_draw_the_same_numbers_after_a_resume(start, tmp_path):
    def run(folder, stop, workers):
        with start(workers) as c:
            parts, saves = setting(c), c.checkpoints(tmp_path / folder)
            return [
                c.fetch([c.schedule(draw), c.schedule(draw), *c.map(lambda _: draw(), range(3))])
                for _ in loop(c, saves, *parts, stop=stop)
            ]

    calm = run("calm", 4, workers=1)
    assert run("resumed", 2, workers=2) + run("resumed", 4, workers=3) == calm
    assert len({number for body in calm for each in body for number in each}) == 4 * 5 * 3
