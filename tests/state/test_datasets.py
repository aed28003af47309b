import asyncio
import itertools
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from coordinator import ClosureCancelled, EndOfData
from tests.samples import Journal, die_once, numbered
from tests.support import block, fail, ready_workers, wait_until


def records(*sizes):
    return [(shard, at) for shard, size in enumerate(sizes) for at in range(size)]


def dataset(c, *sizes):
    return c.dataset(partial(numbered, sizes=sizes), shards=len(sizes))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_reads_every_record_once_and_the_next_starts_again(start, workers):
    c = start(workers)
    data = dataset(c, 3, 0, 5)
    for epoch in (1, 2):
        assert sorted(c.epoch(lambda nested: next(nested["data"]), {"data": data})) == records(
            3, 0, 5
        )
        assert (data.epoch, c.generation) == (epoch, 0)


def test_each_record_is_applied_once_though_workers_are_killed(c):
    def step(journal, data):
        record = next(data)
        if record == (1, 4):
            die_once()
        journal.add(record)
        if record in [(0, 0), (2, 50), (2, 99)]:
            die_once()

    journal = c.host(Journal)
    assert len(c.epoch(step, journal, dataset(c, 1, 10, 100))) == 111
    assert sorted(journal.read()) == records(1, 10, 100)
    assert c.statistics().retried == 4


def test_shards_and_epochs_have_their_own_seeds_which_the_runs_seed_fixes(start):
    def shuffled(shard):
        return [(shard.index, shard.count, *random.Random(shard.seed).sample(range(99), 9))]

    def two_epochs(c):
        data = c.dataset(shuffled, shards=2)
        return [record for _ in range(2) for record in sorted(c.epoch(next, data))]

    first = two_epochs(start(0, seed=1))
    assert [record[:2] for record in first] == [(0, 2), (1, 2)] * 2
    assert len({record[2:] for record in first}) == 4
    assert first == two_epochs(start(0, seed=1)) != two_epochs(start(0, seed=2))


def test_a_shard_stays_with_its_worker_and_a_lease_is_exclusive(c, flag, tmp_path):
    def make(shard):
        with open(tmp_path / "made", "a") as file:
            file.write("x")
        return range(99)

    ready_workers(c, 2)
    data = c.dataset(make, shards=1)
    c.schedule(lambda data, *flags: block(*flags, next(data)), data, flag(), release := flag())
    values = [c.schedule(next, data) for _ in range(30)]
    assert c.schedule(int, 7).fetch() == 7  # those that wait for the shard hold up nothing else
    assert not values[0].done()
    release.set()
    assert c.fetch(values) == list(range(1, 31))
    assert (tmp_path / "made").read_text() == "x"


def test_datasets_are_independent_and_a_closure_may_take_several(start):
    c = start(0)
    a, b = dataset(c, 3), dataset(c, 9)
    assert c.schedule(next, b).fetch() == (0, 0)
    assert c.epoch(lambda a, b: (next(a)[1], next(b)[1]), a, b) == [(0, 1), (1, 2), (2, 3)]


def test_an_empty_shard_sends_the_closure_to_another_until_none_is_left(start):
    c = start(0)
    data = dataset(c, 0, 1, 0, 1)
    assert [c.schedule(list, data).fetch() for _ in range(2)] == [[(1, 0)], [(3, 0)]]
    c.schedule(list, data)
    with pytest.raises(EndOfData, match="next_epoch"):
        c.join()
    data.next_epoch()
    assert c.schedule(next, data).fetch() == (1, 0)


@pytest.mark.parametrize(
    "take_two",
    [lambda data: (next(data), next(data)), lambda data: sorted(next(data) for _ in "ab")],
    ids=["plain", "in a generator"],
)
def test_running_out_partway_is_the_end_of_the_data(start, take_two):
    c = start(0)
    assert len(c.epoch(take_two, dataset(c, 3, 4))) == 3
    with pytest.raises(EndOfData):
        c.schedule(take_two, dataset(c, 1, 1)).fetch()


@pytest.mark.shared
def test_the_end_of_the_data_lets_running_closures_finish_and_write(c, flag):
    journal = c.host(Journal)
    running = c.schedule(
        lambda *flags: journal.add(block(*flags)), started := flag(), release := flag()
    )
    started.wait()
    ended = c.schedule(next, dataset(c, 0))
    wait_until(ended.done)
    assert not c.done()
    release.set()
    with pytest.raises(EndOfData):
        c.join()
    assert running.fetch() == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cancel_inside_next_loses_neither_the_generator_nor_its_item(start, flag, workers):
    def make(shard):
        yield block(started, release, "slow")
        yield "after"

    c, started, release = start(workers, grace=999), flag(), flag()
    data, other = c.dataset(make, shards=1), dataset(c, 1)
    value = c.schedule(next, data)
    started.wait()
    value.cancel()
    with pytest.raises(ClosureCancelled):
        value.fetch()
    started.clear()
    assert c.schedule(next, other).fetch() == (0, 0)
    release.set()
    assert c.epoch(next, data) == ["slow", "after"]
    assert not started.is_set()


def test_an_error_in_the_users_iterator_is_the_closures_own_and_the_shard_is_made_again(
    start, flag
):
    def make(shard):
        yield 0
        yield 1 if mended.is_set() else fail()

    c, mended = start(0), flag()
    data = c.dataset(make, shards=1)
    with pytest.raises(ValueError, match="on purpose"):
        c.epoch(next, data)
    mended.set()
    assert c.epoch(next, data) == [0, 1]


def test_workers_may_come_and_go_in_the_middle_of_an_epoch(start, flag, tmp_path):
    def step(journal, data, index):
        journal.add(record := next(data))
        if record[1] == 10:
            Path(tmp_path, f"at-{record[0]}").touch()
            release.wait()
        return index, os.environ["SET_UP"]

    c, release = start(1, setup=lambda worker: os.environ.update(SET_UP="yes")), flag()
    journal, data = c.host(Journal), dataset(c, 30, 30, 30)
    index = c.per_worker(lambda worker: worker.index)
    values = [c.schedule(step, journal, data, index, retries=0) for _ in range(90)]
    wait_until((tmp_path / "at-0").exists)
    c.resize(3)
    wait_until(lambda: len(list(tmp_path.glob("at-*"))) == 3)
    os.kill(c.statistics().workers[0].pid, signal.SIGTERM)
    c.resize(2)
    release.set()
    assert set(c.fetch(values)) >= {(0, "yes"), (1, "yes"), (2, "yes")}
    assert sorted(journal.read()) == records(30, 30, 30)


def test_misuse_of_a_dataset_is_named(start):
    c = start(0)
    data = dataset(c, 1)
    for call, kind, text in [
        (lambda: next(data), TypeError, "read on the workers"),
        (lambda: c.dataset([1, 2], shards=1), TypeError, "`make` must be callable"),
        (lambda: c.dataset(list, shards=0), ValueError, "`shards`"),
        (lambda: c.per_worker(lambda _: data), ValueError, "cannot hold a dataset"),
        (lambda: c.epoch(int), ValueError, "needs a dataset"),
        (lambda: c.epoch(id, data), ValueError, "would never end"),
        (lambda: c.epoch(next, c.dataset(lambda _: 5, shards=1)), TypeError, "not iterable"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert c.epoch(next, data) == [(0, 0)]


@pytest.mark.slow
def test_a_data_loader_with_workers_of_its_own_survives_a_kill(start):
    pytest.importorskip("torch")

    def loader(shard):
        import torch

        rows = range(shard.index, 40, shard.count)
        return torch.utils.data.DataLoader(rows, batch_size=4, num_workers=2)

    def step(data):
        rows = next(data).tolist()
        if 16 in rows:
            die_once()
        return rows

    c = start(2, preload=["torch"])
    batches = c.epoch(step, c.dataset(loader, shards=2))
    assert sorted(row for batch in batches for row in batch) == list(range(40))
    assert c.statistics().retried == 1


@pytest.mark.shared
@pytest.mark.parametrize("sizes", [(4, 4, 4), (2, 5, 3)])
def test_several_datasets_are_read_shard_by_shard_as_zip_would(c, sizes):
    x, y = dataset(c, 4, 4, 4), dataset(c, *sizes)
    expected = records(*(min(4, size) for size in sizes))
    for _ in range(2):
        pairs = c.epoch(lambda x, y: (next(x), next(y)), x, y)
        assert sorted(pairs) == list(zip(expected, expected, strict=True))
    with pytest.raises(ValueError, match=r"same number of `shards`; these have \[1, 3\]"):
        c.schedule(zip, x, dataset(c, 4))


@pytest.mark.shared
def test_a_stop_iteration_from_elsewhere_does_not_pass_for_the_end_of_an_epoch(c):
    def look_up(data):
        record = next(data)
        return next(known for known in [(0, 0), (0, 2)] if known == record)

    with pytest.raises(RuntimeError, match="the dataset has not ended"):
        c.epoch(look_up, dataset(c, 3))


@pytest.mark.shared
def test_a_step_that_survives_the_end_of_its_shard_never_runs_on_an_empty_one(c):
    def accumulate(journal, data):
        batch = list(itertools.islice(data, 2))
        journal.add(batch)
        return batch

    journal = c.host(Journal)
    batches = c.epoch(accumulate, journal, dataset(c, 4, 0, 2, 3))
    assert sorted(journal.read()) == sorted(batches)
    assert sorted(itertools.chain(*batches)) == records(4, 0, 2, 3) and all(batches)


def test_the_data_does_not_end_while_every_dataset_has_some_of_one_shard(start):
    c = start(1)
    longer, shorter = dataset(c, 3, 3), dataset(c, 2, 2)
    values = [c.schedule(lambda x, y: (next(x), next(y))[0], longer, shorter) for _ in range(4)]
    assert sorted(c.fetch(values)) == records(2, 2)


def test_a_datasets_function_may_read_a_hosted_object_but_not_write_to_it(c):
    journal = c.host(Journal)
    assert c.epoch(next, c.dataset(lambda shard: [journal.read()], shards=1)) == [[]]
    with pytest.raises(RuntimeError, match="cannot write to 'Journal-0'"):
        c.epoch(next, c.dataset(lambda shard: [journal.add(1)], shards=1))
    assert journal.read() == []


@pytest.mark.shared
def test_a_closures_threads_and_tasks_can_share_its_dataset(c):
    def with_threads(data):
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(next, [data] * 8))

    async def with_tasks(data):
        return await asyncio.gather(*(anext(data) for _ in range(8)))

    data = dataset(c, 32)
    for step in (with_threads, with_tasks):
        assert sorted(itertools.chain(*c.epoch(step, data))) == records(32)
