"""Nothing that the user could want is deleted, rolled back or left unsaved without a word."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
import trio

import coordinator
from coordinator import CheckpointError, ClosureCancelled, ServerLost
from coordinator.checkpoints.folder import Folder
from coordinator.testing import SimulatedCluster, point
from tests.support import script, wait_until


class Walker:
    def __init__(self):
        self.place, self.rate = 0, 1

    @coordinator.read_only
    def read(self):
        return self.place

    @coordinator.accumulated
    def advance(self, distance):
        self.place += self.rate * distance

    def set_rate(self, rate):
        self.rate = rate


def stride(walker, distance=1):
    walker.advance(distance)


def walk(c, walker, stop, saves=None, **options):
    return [
        step.number for step in c.steps(stride, walker, stop=stop, checkpoints=saves, **options)
    ]


def saved_steps(path):
    return [each.step for each in Folder(path).list()]


def lose_server(c):
    os.kill(c.statistics().servers[0].pid, signal.SIGKILL)
    wait_until(lambda: not c.statistics().servers)


@pytest.fixture
def earlier_run(start, tmp_path):
    """It has left checkpoints of steps 7, 8 and 9."""
    with start(0) as c:
        walk(c, c.host(Walker), 9, c.checkpoints(tmp_path), save_seconds=0)
    assert saved_steps(tmp_path) == [7, 8, 9]


def test_a_loop_after_a_warm_up_resumes(start, tmp_path, earlier_run):
    walker = (c := start(0)).host(Walker)
    walk(c, walker, 2)
    assert walk(c, walker, 11, c.checkpoints(tmp_path), save_seconds=0) == [10, 11]


def test_the_second_of_two_loops_resumes_from_its_own_folder(start, tmp_path):
    def run(stop):
        with start(0) as c:
            first, second = c.host(Walker), c.host(Walker)
            for step in c.steps(stride, first, checkpoints=c.checkpoints(tmp_path / "first")):
                if step.number >= 2:
                    break
            return walk(c, second, stop, c.checkpoints(tmp_path / "second")), second.read()

    assert run(6) == ([3, 4, 5, 6], 4)
    assert run(8) == ([7, 8], 6)


def test_a_loop_that_is_ahead_of_another_runs_checkpoints_says_so(start, tmp_path, earlier_run):
    walker = (c := start(0)).host(Walker)
    walk(c, walker, 12)
    with pytest.warns(RuntimeWarning, match="does not resume .* step 9"):
        assert walk(c, walker, 13, c.checkpoints(tmp_path)) == [13]


def test_a_job_that_overlaps_the_old_one_goes_on_from_where_that_ended(start, tmp_path):
    old, new = start(0), start(0)
    theirs, ours = old.host(Walker), new.host(Walker)
    walk(old, theirs, 2, old.checkpoints(tmp_path))
    loop = new.steps(stride, ours, stop=14, checkpoints=new.checkpoints(tmp_path), save_seconds=0)
    assert next(loop).number == 3
    walk(old, theirs, 12, old.checkpoints(tmp_path), save_seconds=0)
    old.close()
    with pytest.warns(RuntimeWarning, match="step 12, which is ahead"):
        numbers = [step.number for step in loop]
    assert numbers[-2:] == [13, 14] and 9 not in numbers and ours.read() == 14


def test_later_steps_are_pruned_only_after_going_back_by_number(start, tmp_path, earlier_run):
    walker, saves = (c := start(0)).host(Walker), c.checkpoints(tmp_path, keep=1)
    with pytest.warns(RuntimeWarning, match="step 9, which is ahead"):
        saves.save()
    saves.save()
    assert saved_steps(tmp_path) == [7, 8, 9, 0]
    saves.restore(saves.list()[0].number)
    saves.save()
    assert saved_steps(tmp_path) == [7] and walker.read() == 7


def test_each_handle_of_a_folder_has_its_own_keep(start, tmp_path):
    saves = (c := start(0)).checkpoints(tmp_path, keep=None)
    for count in range(6):
        assert len(c.checkpoints(tmp_path).list()) == count
        saves.save()


def test_a_folder_of_many_checkpoints_is_pruned_and_notices_other_hands(start, tmp_path):
    saves = start(0).checkpoints(tmp_path, keep=70)
    for _ in range(73):
        saves.save()
    (tmp_path / "ckpt-73").rename(tmp_path / "ckpt-80")
    assert saves.save().number == 81
    assert [each.number for each in saves.list()] == [*range(5, 73), 80, 81]


def test_a_failed_save_at_a_signal_does_not_look_like_a_good_one(tmp_path):
    source = """
        import os, signal, threading, coordinator

        class Spoiling:
            @coordinator.accumulated
            def apply(self, _):
                self.lock = threading.Lock()

        with coordinator.Coordinator(1) as c:
            saving = dict(checkpoints=c.checkpoints("run"), save_on=signal.SIGTERM)
            try:
                for step in c.steps(lambda each: each.apply(1), c.host(Spoiling), **saving):
                    os.kill(os.getpid(), signal.SIGTERM)
            finally:
                print("cleaned up")
    """
    with script(tmp_path, source) as process:
        out, err = process.communicate()
    assert (process.returncode, out) == (1, "cleaned up\n") and "CheckpointError" in err


def test_a_signal_that_a_break_has_overtaken_is_passed_on_with_a_warning(start, tmp_path):
    c, heard = start(0), []
    former = signal.signal(signal.SIGUSR2, lambda *_: heard.append(1))
    saving = {"checkpoints": c.checkpoints(tmp_path), "save_on": signal.SIGUSR2}
    with pytest.warns(RuntimeWarning, match="SIGUSR2 came .* not saved"):
        for _ in c.steps(stride, c.host(Walker), **saving):
            signal.raise_signal(signal.SIGUSR2)
            break
    signal.signal(signal.SIGUSR2, former)
    assert heard == [1]


def test_save_on_refuses_true(start, tmp_path):
    with pytest.raises(ValueError, match="takes signals"):
        (c := start(0)).steps(int, checkpoints=c.checkpoints(tmp_path), save_on=True)


def test_a_failed_background_save_warns_at_once_and_the_last_save_is_made(start, tmp_path):
    (other := Folder(tmp_path))._store.claim()
    walker = (c := start(1)).host(Walker)
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in c.steps(stride, walker, stop=3, checkpoints=c.checkpoints(tmp_path)):
            wait_until(lambda: any("another run is saving" in str(each.message) for each in warned))
            other.close()
    assert saved_steps(tmp_path) == [3]


def test_a_save_is_made_before_an_earlier_ones_failure_is_raised(start, tmp_path):
    (other := Folder(tmp_path))._store.claim()
    saves = start(0).checkpoints(tmp_path)
    with pytest.warns(RuntimeWarning, match="another run"):
        wait_until(saves.save(background=True).done)
    other.close()
    with pytest.raises(CheckpointError, match="another run"):
        saves.save({"n": 2})
    assert saves.restore() == {"n": 2}


@pytest.mark.parametrize("writer", ["script", "closure"])
def test_a_lost_server_never_undoes_a_write_between_two_loops_in_silence(start, tmp_path, writer):
    walker, saves = (c := start(1)).host(Walker), c.checkpoints(tmp_path)
    walk(c, walker, 2, saves)
    if writer == "script":
        walker.set_rate(10)
    else:
        c.schedule(lambda walker: walker.set_rate(10), walker).fetch()
    lose_server(c)
    with pytest.raises(ServerLost) as raised:
        walk(c, walker, 4, saves)
    assert "before the loop" in " ".join(raised.value.__notes__)
    assert walk(c, walker, 4, saves) == [3, 4]  # Having been told, the user may go on without it.


def test_the_next_loop_goes_back_if_only_steps_and_bodies_are_undone(start, tmp_path):
    walker, saves = (c := start(1)).host(Walker), c.checkpoints(tmp_path)
    with pytest.raises(ServerLost):
        for step in c.steps(stride, walker, checkpoints=saves):
            if step.number == 3:
                wait_until(saves.list)
                lose_server(c)
            walker.set_rate(1)
    assert walk(c, walker, 4, saves) == [1, 2, 3, 4]


def test_a_rollback_puts_shared_values_back(start, tmp_path):
    walker, saves = (c := start(1)).host(Walker), c.checkpoints(tmp_path)
    distance, bodies = c.share(1), 0
    for step in c.steps(stride, walker, distance, stop=4, checkpoints=saves):
        distance.set(10**step.number)
        if (bodies := bodies + 1) == 3:
            wait_until(saves.list)
            lose_server(c)
    assert (bodies, walker.read()) == (7, 1111)


def test_a_loop_that_is_left_by_break_is_saved_as_it_was_then(start, tmp_path):
    def train(c):
        walker = c.host(Walker)
        for step in c.steps(stride, walker, checkpoints=c.checkpoints(tmp_path)):
            if step.number == 7:
                break
        walker.advance(100)

    with start(1) as c:
        train(c)
    walker = (c := start(0)).host(Walker)
    c.checkpoints(tmp_path).restore()
    assert (c.global_step, walker.read()) == (7, 7)


@pytest.mark.anyio
async def test_an_async_loop_that_is_left_by_break_is_saved(tmp_path):
    async with coordinator.open_coordinator(1) as c:
        loop = c.steps(stride, await c.host(Walker), checkpoints=c.checkpoints(tmp_path))
        async with aclosing(loop):
            async for step in loop:
                if step.number == 3:
                    break
    assert saved_steps(tmp_path) == [0, 3]


def test_a_body_that_raised_is_not_saved(start, tmp_path):
    with pytest.raises(OverflowError), start(0) as c:
        for _ in c.steps(stride, c.host(Walker), checkpoints=c.checkpoints(tmp_path)):
            raise OverflowError
    assert saved_steps(tmp_path) == [0]


@pytest.mark.parametrize("writes_afterwards", [False, True])
def test_an_automatic_save_does_not_hide_the_meta_of_its_step(start, tmp_path, writes_afterwards):
    walker, saves = (c := start(0)).host(Walker), c.checkpoints(tmp_path)
    for step in c.steps(stride, walker, stop=2, checkpoints=saves):
        saves.save({"best": step.number})
        if writes_afterwards:
            walker.advance(10)
    assert saves.restore() == {"best": 2} and walker.read() == 2 + 20 * writes_afterwards
    with pytest.warns(RuntimeWarning, match="made no step"):
        walk(c, walker, 2, saves)
    assert saves.restore() == {"best": 2}


class Fragile(Walker):
    def __setstate__(self, state):
        point("loading")
        vars(self).update(state)


@pytest.mark.trio
async def test_a_newer_checkpoint_starts_the_count_of_lost_servers_again(tmp_path, autojump_clock):
    cluster, lost_at = SimulatedCluster(), [2, 2, 6]
    async with coordinator.open_coordinator(1, cluster=cluster) as c:
        walker, saves = await c.host(Fragile), c.checkpoints(tmp_path)
        cluster.at("loading", lambda server: server.kill(), nth=3)  # This is the fourth loss.
        async for step in c.steps(stride, walker, stop=8, checkpoints=saves):
            await (saves.save() if step.number > 2 else trio.sleep(1))
            if lost_at[:1] == [step.number]:
                del lost_at[0]
                cluster.server(0).kill()
        assert await walker.read() == 8


def test_what_a_body_has_made_does_not_keep_a_run_from_resuming(start, tmp_path):
    def run(stop):
        with start(0) as c:
            walker, numbers = c.host(Walker), []
            for step in c.steps(stride, walker, stop=stop, checkpoints=c.checkpoints(tmp_path)):
                held_out, score = c.dataset(lambda _: range(3), shards=1), c.variable(0)
                assert c.epoch(next, held_out) == [0, 1, 2] and score.read() == 0
                numbers.append(step.number)
            return numbers

    assert run(2) == [1, 2]
    with pytest.warns(RuntimeWarning, match="'variable-1' .* is not restored"):
        assert run(3) == [3]


def test_a_dataset_from_the_body_does_not_keep_a_loop_from_going_back(start, tmp_path):
    walker, saves, made = (c := start(1)).host(Walker), c.checkpoints(tmp_path), []
    for _ in c.steps(stride, walker, stop=2, checkpoints=saves):
        made.append(c.dataset(lambda _: range(3), shards=1))
        if len(made) == 1:
            wait_until(saves.list)
            lose_server(c)
    assert (len(made), walker.read()) == (3, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_signalled", [False, True])
def test_with_no_host_for_servers_a_loop_warns_and_waits_once(
    start, cluster, host, tmp_path, caplog, is_signalled
):
    def on_warning(message, *_):
        warned.append(str(message))
        if is_signalled:
            os.kill(os.getpid(), signal.SIGUSR2)

    caplog.set_level("INFO", "coordinator")
    c, warned = start(1, cluster=cluster, start_timeout=6), []
    _, for_servers = host("--no-servers"), host(workers=0)
    wait_until(lambda: len(c.diagnostics()) == 2)
    saves = c.checkpoints(tmp_path)
    next(loop := c.steps(stride, c.host(Walker), checkpoints=saves, save_on=signal.SIGUSR2))
    wait_until(saves.list)
    for_servers.process.send_signal(signal.SIGTERM)
    wait_until(lambda: "host_leaving" in caplog.text)
    lose_server(c)
    with warnings.catch_warnings(action="always"), pytest.raises(ServerLost) as raised:
        warnings.showwarning = on_warning
        next(loop)
    assert len(warned) == 1 and "waiting for a host that takes servers" in warned[0]
    assert ("found no host" in str(raised.value)) != is_signalled
    assert caplog.text.count("found no host") == 1 - is_signalled


def test_a_cancel_during_the_loops_own_save_ends_the_loop(start, tmp_path, flag):
    class Slow(Walker):
        def __getstate__(self):
            if self.place == 2:
                saving.set()
                cancelled.wait()
            return vars(self)

    def cancel():
        saving.wait()
        threading.Thread(target=c.cancel_all).start()
        wait_until(lambda: c.generation > generation)
        cancelled.set()

    c, saving, cancelled = start(1), flag(), flag()
    loop = c.steps(
        stride, c.host(Slow), stop=5, checkpoints=c.checkpoints(tmp_path), save_seconds=0
    )
    generation = next(loop) and c.generation
    with ThreadPoolExecutor() as threads, pytest.raises(ClosureCancelled):
        threads.submit(cancel)
        list(loop)
    assert c.global_step == 2


def test_several_runs_on_one_coordinator_are_told_to_use_one_each(start):
    c = start(0)
    assert walk(c, c.host(Walker), 2) == [1, 2]
    with pytest.warns(RuntimeWarning, match="no step.* one coordinator for each run"):
        assert walk(c, c.host(Walker), 2) == []
    first, _ = (c.steps(stride, c.host(Walker), stop=9) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="closed this one.* one coordinator for each run"):
        assert list(first) == []
