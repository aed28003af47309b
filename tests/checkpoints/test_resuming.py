"""What a restore means for the run that goes on from it."""

import itertools
import time

import pytest
import trio

import coordinator
from coordinator import CheckpointError, ServerLost
from coordinator.testing import SimulatedCluster, point


class Marked:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        point("loading")
        time.sleep(1)


def draw():
    return coordinator.current().rng.random()


@pytest.mark.slow
def test_a_resumed_run_does_not_repeat_the_random_numbers_of_its_start(start, tmp_path):
    def run():
        with start(1, seed=7) as c:
            saves = c.checkpoints(tmp_path)
            is_resumed = saves.restore() is not None
            draws = c.fetch([c.schedule(draw) for _ in range(5)])
            if not is_resumed:
                saves.save()
            return draws

    first, resumed, resumed_again = run(), run(), run()
    assert not set(first) & set(resumed)
    assert resumed == resumed_again


def test_an_older_checkpoint_is_restored_by_its_number(start, tmp_path):
    c = start(0)
    count, saves = c.variable(0), c.checkpoints(tmp_path, keep=2)
    for epoch in (1, 2, 3):
        count.assign(epoch)
        saves.save({"epoch": epoch})
    assert saves.restore(2) == {"epoch": 2} and count.read() == 2
    with pytest.raises(CheckpointError, match=r"no checkpoint 1, only \[2, 3\]"):
        saves.restore(1)
    (tmp_path / "ckpt-3" / "manifest.json").write_text("{")
    with pytest.raises(CheckpointError, match="ckpt-3 is damaged"):
        saves.restore(3)


def test_an_error_that_is_kept_does_not_keep_a_dropped_objects_name(start, tmp_path):
    c = start(0)
    saves = c.checkpoints(tmp_path)
    saves.save()
    extra = c.variable(0, name="extra")
    with pytest.raises(CheckpointError, match="it lacks 'extra'") as kept:
        saves.restore()
    del extra
    assert saves.save().size == 0 and kept.value.__traceback__


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_one_checkpoints_own_path_is_not_taken_for_an_empty_folder(start, tmp_path, scheme):
    c = start(0)
    single = c.checkpoints(c.checkpoints(f"{scheme}{tmp_path}").save().path)
    for call in (single.restore, single.save, single.list):
        with pytest.raises(CheckpointError, match=r"a single checkpoint.*`restore\(1\)`"):
            call()
    assert c.checkpoints(f"{scheme}{tmp_path}/ckpt-9").restore() is None


@pytest.mark.trio
async def test_a_restore_that_is_cut_short_restores_everything_or_nothing(tmp_path, autojump_clock):
    async with coordinator.open_coordinator(1, cluster=SimulatedCluster()) as c:
        epochs, data = await c.variable(0), c.dataset(lambda shard: [], shards=1)
        saves = c.checkpoints(tmp_path)
        await saves.save()
        for tenths_of_a_millisecond in itertools.count():
            data.next_epoch()
            await epochs.assign_add(1)
            with trio.move_on_after(tenths_of_a_millisecond / 10_000) as limit:
                await saves.restore()
            assert await epochs.read() == data.epoch
            if not limit.cancelled_caught:
                break
        assert tenths_of_a_millisecond > 1 and data.epoch == 0


@pytest.mark.trio
async def test_a_restore_tells_of_a_server_that_died_after_loading(tmp_path, autojump_clock):
    cluster = SimulatedCluster()
    async with coordinator.open_coordinator(1, servers=2, cluster=cluster) as c:
        count, marked = await c.variable(7), await c.host(Marked)
        saves = c.checkpoints(tmp_path)
        await saves.save()
        cluster.at("loading", lambda _: cluster.server(0).kill())
        with pytest.raises(ServerLost, match="during the restore"):
            await saves.restore()
        await saves.restore()
        assert await count.read() == 7 and await marked.state_dict() == {}
