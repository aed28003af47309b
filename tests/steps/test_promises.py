"""The four promises of `steps`, on real processes."""

import os
import signal
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

import pytest

import coordinator
from tests.steps.regression import EPOCH, Regression, kill_server, micro_batch, records, setting
from tests.support import ROOT, block, die_once, fail, script, wait_until


def finish(c, model, data, *args, **options):
    steps = list(c.steps(micro_batch, model, data, *args, accumulate=3, stop=20, **options))
    return model.read().tobytes(), steps


def test_more_workers_than_micro_batches_give_the_same_bits(start, calm):
    c = start(5)
    assert finish(c, *setting(c))[0] == calm[20]


def test_kills_and_a_resize_change_no_bit_and_cost_one_micro_batch_each(start, calm):
    c = start(3)
    model, data = setting(c)
    kills = {(2, 0): die_once, (9, 2): die_once}, {(2, 1): die_once, (8, 0): die_once}
    for step in c.steps(micro_batch, model, data, *kills, accumulate=3, stop=20):
        assert model.read().tobytes() == calm[step.number] and c.global_step == step.number
        if step.number in (5, 12):
            c.resize(step.number % 4 + 1)
    assert (c.global_step, c.statistics().retried, c.statistics().workers_lost) == (20, 4, 4)


@pytest.mark.parametrize("staleness", [0, 2])
def test_each_record_is_used_once_an_epoch_in_the_order_of_a_serial_loop(c, staleness):
    kills = {(3, 1): die_once}
    options = {"accumulate": 3, "epochs": 2, "max_staleness": staleness}
    steps = list(c.steps(micro_batch, *setting(c), kills, **options))
    assert [step.values for step in steps] == [EPOCH[at : at + 3] for at in range(0, 20, 3)] * 2
    assert [(step.number, step.epoch) for step in steps] == [(n + 1, n // 7) for n in range(14)]


@pytest.mark.parametrize("staleness", [0, 2])
def test_an_error_leaves_the_step_before_it_and_the_next_loop_goes_on(c, calm, staleness):
    model, data = setting(c)
    with pytest.raises(ValueError, match="on purpose"):
        finish(c, model, data, None, {(4, 2): fail}, max_staleness=staleness)
    assert c.global_step == model.count() == 3
    weights, steps = finish(c, model, data)
    assert steps[0].values == EPOCH[9:12] and (staleness or weights == calm[20])


def test_a_cancel_stops_the_running_step_and_none_of_it_is_applied(c, calm, flag):
    model, data = setting(c)
    started = flag()
    loop = c.steps(micro_batch, model, data, None, {(3, 2): partial(block, started)}, accumulate=3)
    with ThreadPoolExecutor() as threads, pytest.raises(coordinator.ClosureCancelled):
        threads.submit(lambda: (started.wait(), c.cancellation_manager.start_cancel()))
        list(loop)
    assert (c.global_step, model.read().tobytes()) == (2, calm[2])
    assert finish(c, model, data)[0] == calm[20]


def test_a_break_discards_the_work_ahead(c):
    model, data = setting(c)
    for step in c.steps(micro_batch, model, data, accumulate=3, max_staleness=3):
        if step.number == 2:
            break
    c.join()
    assert c.global_step == model.count() == 2
    assert next(c.steps(micro_batch, model, data, accumulate=3)).values == EPOCH[6:9]


def test_work_ahead_runs_during_the_body_and_is_never_staler_than_allowed(c, flag):
    def versions(model, ahead):
        seen, step = model.count(), coordinator.current().step
        model.descend(0)
        ahead[step].set()
        return seen

    model, ahead = c.host(Regression), [flag() for _ in range(10)]
    for step in c.steps(versions, model, ahead, stop=8, max_staleness=2):
        ahead[min(step.number + 2, 8)].wait()
        assert model.count() == step.number and step.values[0] >= step.number - 3
    assert not ahead[9].is_set()


def test_the_others_take_over_from_a_worker_that_is_not_replaced_yet(start, calm, flag):
    def setup(worker):
        if worker.restarts:
            time.sleep(999)

    c = start(2, setup=setup)
    assert finish(c, *setting(c), {(2, 0): die_once})[0] == calm[20]


def test_a_lost_server_repeats_steps_and_changes_no_bit(c, calm, tmp_path):
    model, data = setting(c)
    saves, numbers = c.checkpoints(tmp_path), []
    for step in c.steps(micro_batch, model, data, accumulate=3, stop=20, checkpoints=saves):
        numbers.append(step.number)
        if len(numbers) == 5:
            saves.save()
        if len(numbers) == 9:
            kill_server(c)
    assert numbers == [*range(1, 10), *range(6, 21)]
    assert model.read().tobytes() == calm[20] and saves.list()[-1].step == 20


def test_three_lost_servers_with_no_newer_checkpoint_are_raised(c, tmp_path):
    loop, kills = c.steps(micro_batch, *setting(c), checkpoints=c.checkpoints(tmp_path)), 0
    with pytest.raises(coordinator.ServerLost) as raised:
        for _ in loop:
            wait_until((tmp_path / "ckpt-1/manifest.json").exists)
            kill_server(c)
            kills += 1
    assert kills == 3 and "3 times" in " ".join(raised.value.__notes__)


def test_a_method_that_raises_says_that_the_step_is_partial_and_is_not_saved(c, tmp_path):
    class Faulty(Regression):
        @coordinator.accumulated
        def descend(self, gradient):
            super().descend(gradient)
            if self.steps == 3:
                raise OverflowError

    model, data, saves = c.host(Faulty), c.dataset(records, shards=5), c.checkpoints(tmp_path)
    with pytest.raises(OverflowError) as raised:
        finish(c, model, data, checkpoints=saves, save_seconds=0)
    assert "Step 3 may have been applied in part" in "".join(
        traceback.format_exception(raised.value)
    )
    for _ in c.steps(micro_batch, model, data, stop=2, checkpoints=saves):
        pytest.fail("the loop was at its end")
    assert model.count() == c.global_step == saves.list()[-1].step == 2


SCRIPT = """
    import os, signal, sys
    import coordinator
    from tests.steps.regression import micro_batch, setting

    with coordinator.Coordinator({workers}, seed={seed}, threads_per_worker=1) as c:
        model, data = setting(c)
        options = dict(accumulate=3, stop=20, checkpoints=c.checkpoints("run"), {options})
        try:
            for step in c.steps(micro_batch, model, data, **options):
                print(step.number, flush=True)
                if step.number == {fatal_step}:
                    os.kill(os.getpid(), {signal})
        finally:
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        print(model.read().tobytes().hex())
"""


def run_until(folder, fatal_step, number, options, workers=2, seed=0):
    source = SCRIPT.format(
        workers=workers, seed=seed, options=options, fatal_step=fatal_step, signal=int(number)
    )
    with script(folder, source, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        out, err = process.communicate()
    return process.returncode, out.split(), err


def test_a_script_that_is_killed_and_run_again_ends_with_the_same_bits(tmp_path, calm):
    assert run_until(tmp_path, 9, signal.SIGKILL, "save_seconds=0")[0] == -signal.SIGKILL
    # The seed is in the checkpoint, so a script that gives none still goes on in the same way.
    status, (first, *_, weights), err = run_until(tmp_path, 0, 0, "", workers=3, seed=None)
    assert (status, weights) == (0, calm[20].hex()) and first in ("8", "9"), err


def test_a_named_signal_saves_the_last_step_and_exits_as_that_signal_would(tmp_path, calm):
    options = "save_on=signal.SIGTERM"
    status, out, err = run_until(tmp_path, 9, signal.SIGTERM, options)
    assert (status, out[-1]) == (128 + signal.SIGTERM, "9"), err
    assert run_until(tmp_path, 0, 0, options)[1] == [*map(str, range(10, 21)), calm[20].hex()]


def test_a_named_signal_abandons_a_step_that_is_running(c, calm, flag, tmp_path):
    started, saves = flag(), c.checkpoints(tmp_path / "run")
    stuck = {(3, 0): partial(block, started)}
    with ThreadPoolExecutor() as threads, pytest.raises(SystemExit) as raised:
        threads.submit(lambda: (started.wait(), os.kill(os.getpid(), signal.SIGUSR1)))
        finish(c, *setting(c), stuck, checkpoints=saves, save_on=[signal.SIGUSR1])
    assert (raised.value.code, saves.list()[-1].step) == (128 + signal.SIGUSR1, 2)


@pytest.mark.anyio
async def test_the_async_api_and_async_closures_give_the_same_bits(calm, tmp_path):
    async def awaiting(model, data):
        _, x = await anext(data)
        noise = coordinator.current().rng.normal(size=4).astype("float32")
        await model.descend(x.T @ (x @ await model.read() - x.sum(1) + noise))

    async with coordinator.open_coordinator(2, seed=0, threads_per_worker=1) as c:
        model, data = await c.host(Regression), c.dataset(records, shards=5)
        options = {"accumulate": 3, "stop": 20, "checkpoints": c.checkpoints(tmp_path)}
        async with aclosing(c.steps(awaiting, model, data, **options)) as loop:
            seen = [(await model.read()).tobytes() async for _ in loop]
    assert seen == calm[1:]
