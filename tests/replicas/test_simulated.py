"""What replicas promise, one case at a time, on a simulated cluster."""

import itertools
import math
import threading
import warnings

import numpy as np
import pytest
import pytest_trio
import trio

import coordinator
from coordinator import CoordinatorError, ServerLost, accumulated, current, read_only
from coordinator.testing import SimulatedCluster
from coordinator.testing.processes import current_process
from workers.common.machine import memory

pytestmark = pytest.mark.trio


def here():
    return current_process.get().host.faults.name


class Total:
    def __init__(self, drifts_on=None):
        self.value, self.drifts_on = 0.0, drifts_on

    @read_only
    def read(self):
        return self.value

    @read_only
    def host(self):
        return here()

    @accumulated(op="sum")
    def add(self, amount):
        self.value += amount + (here() == self.drifts_on)

    def double(self):
        self.value *= 2
        return self.value

    def draw(self):
        self.value = np.random.random()
        return self.value


def micro_batch(*totals):
    for total in totals:
        total.add(current().rank + 1)


@pytest.fixture
def cluster():
    return SimulatedCluster(hosts=3, server_host=False)


@pytest_trio.trio_fixture
async def c(cluster):
    async with coordinator.open_coordinator(3, cluster=cluster) as c:
        yield c


async def train(c, *totals, steps=1, **options):
    loop = c.steps(micro_batch, *totals, accumulate=3, stop=c.global_step + steps, **options)
    return [step.number async for step in loop]


async def until_replicas(c, count):
    with trio.fail_after(600):
        while c.statistics().replicas != count:
            await trio.sleep(0.1)


async def test_the_scripts_writes_reach_every_replica_and_give_one_result(
    c, cluster, autojump_clock
):
    total = await c.host(Total, replicated=True)
    drawn = await total.draw()
    assert await total.double() == 2 * drawn
    hosts = []
    for host in [each.host for each in cluster.replicas]:
        assert await total.read() == 2 * drawn
        hosts.append(await total.host())
        host.kill(math.inf)
    assert sorted(hosts) == ["host-0", "host-1", "host-2"]
    with pytest.raises(ServerLost, match="last current replica"):
        await total.read()


async def test_the_first_object_is_built_again_if_every_host_goes(c, cluster, autojump_clock):
    cluster.at("apply", lambda _: [host.kill() for host in cluster.hosts])
    assert await (await c.host(Total, replicated=True)).read() == 0


async def test_an_object_that_ends_every_server_that_builds_it_is_given_up(
    c, cluster, autojump_clock
):
    cluster.at("apply", lambda server: server.kill(), nth=None)
    with pytest.raises(ServerLost):
        await c.host(Total, replicated=True)


async def test_a_closure_reads_its_own_hosts_replica_and_cannot_write(c, autojump_clock):
    total = await c.host(Total, replicated=True)
    members = await c.gang(3, lambda total: (here(), total.host()), total)
    assert sorted(await c.fetch(members)) == [(f"host-{at}",) * 2 for at in range(3)]
    with pytest.raises(RuntimeError, match=r"cannot call Total-0.double.*`steps`"):
        await (await c.schedule(lambda total: total.double(), total)).fetch()


async def test_what_cannot_be_replicated_is_refused(c, autojump_clock):
    with pytest.raises(ValueError, match="cannot have `shards`"):
        await c.variable(np.zeros(4), shards=2, replicated=True)
    with pytest.raises(TypeError, match="True or False, not 3"):
        await c.host(Total, replicated=3)


async def test_a_variable_takes_sparse_updates_and_outlives_its_first_hosts(
    c, cluster, autojump_clock
):
    def scatter(table):
        table.scatter_add([current().rank], np.ones((1, 2)))

    table = await c.variable(np.zeros((4, 2)), replicated=True)
    async for step in c.steps(scatter, table, accumulate=3, stop=3):
        cluster.hosts[step.number - 1].kill()
        await trio.sleep(1)
        await until_replicas(c, 3)
    assert (await table.read()).tolist() == [[3, 3]] * 3 + [[0, 0]]


async def test_nobody_waits_for_a_host_that_is_catching_up(c, cluster, autojump_clock):
    total = await c.host(Total, replicated=True)
    cluster.at("copy", lambda server: server.freeze(5))
    cluster.add_host()
    await trio.sleep(0.5)
    began = trio.current_time()
    await train(c, total, steps=10)
    assert trio.current_time() - began < 4
    assert [each.state for each in c.statistics().servers] == ["replica"] * 3 + ["catching up"]
    await until_replicas(c, 4)
    for host in cluster.hosts[:3]:
        host.kill(math.inf)
    assert (await total.read(), await total.host()) == (60, "host-3")


async def test_a_replica_that_falls_too_far_behind_starts_again(
    c, cluster, monkeypatch, autojump_clock
):
    monkeypatch.setattr("workers.server.replica.MAX_KEPT_BYTES", 0)
    total = await c.host(Total, replicated=True)
    cluster.at("copy", lambda server: server.freeze(5))
    cluster.add_host()
    await trio.sleep(0.5)
    await train(c, total, steps=10)
    await until_replicas(c, 4)
    assert sum("fell too far behind" in line for line in cluster.history) == 1


async def test_a_replica_that_keeps_differing_is_an_error_and_the_others_stand(c, autojump_clock):
    total = await c.host(Total, "host-0", replicated=True)
    with (
        pytest.warns(RuntimeWarning, match="'Total-0' on host host-0 differed"),
        pytest.raises(CoordinatorError, match="differed from the others 3 times in a row"),
    ):
        await train(c, total, steps=100)
    await train(c, total, steps=5)
    assert await total.read() == 6 * c.global_step and c.statistics().replicas == 2


async def test_a_host_without_the_memory_says_so_and_still_works(
    c, cluster, monkeypatch, autojump_clock
):
    monkeypatch.setattr(memory, "available_bytes", lambda: 0)
    total = await c.host(Total, replicated=True)
    with pytest.warns(RuntimeWarning, match="host-3 keeps no replica.*MemoryError.*GiB are free"):
        cluster.add_host()
        await trio.sleep(5)
        await train(c, total)
    c.resize(4)
    members = await c.gang(4, lambda total: (here(), total.read()), total)
    assert ("host-3", 6) in await c.fetch(members) and c.statistics().replicas == 3


async def test_a_save_outlives_the_replica_that_writes_it(c, cluster, tmp_path, autojump_clock):
    total, saves = await c.host(Total, replicated=True), c.checkpoints(tmp_path)
    await train(c, total)
    writer = cluster.replicas[0]
    cluster.at("capture", lambda server: server is writer and server.host.kill(), nth=None)
    save = await saves.save(background=True)
    await train(c, total)
    assert (await save.fetch()).step == 1 and not writer.is_alive
    await saves.restore()
    await until_replicas(c, 3)
    for host in [each.host for each in cluster.replicas]:
        assert await total.read() == 6
        host.kill(math.inf)


async def test_a_save_that_loses_all_its_replicas_undoes_no_step(
    c, cluster, tmp_path, autojump_clock
):
    async def replace_the_first_hosts():
        await until_replicas(c, 4)
        for host in first:
            host.kill(math.inf)

    first = cluster.hosts
    total, saves, numbers = await c.host(Total, replicated=True), c.checkpoints(tmp_path), []
    async with trio.open_nursery() as tasks:
        async for step in c.steps(micro_batch, total, accumulate=3, stop=2, checkpoints=saves):
            numbers.append(step.number)
            if numbers == [1, 2]:  # The last save begins while the newcomer is still copying.
                cluster.at("copy", lambda server: server.freeze(2))
                cluster.add_host()
                await trio.sleep(1)
                cluster.replicas[0].freeze()  # It is the one that would write the files.
                tasks.start_soon(replace_the_first_hosts)
    assert numbers == [1, 2] and (await saves.list())[-1].step == 2


async def test_checkpoints_pass_between_the_two_placements(c, tmp_path, autojump_clock):
    async def carry(from_replicas):
        name = f"total {from_replicas}"
        total = await c.host(Total, name=name, replicated=from_replicas)
        await train(c, total)
        await (saves := c.checkpoints(tmp_path / name)).save()
        del total
        total = await c.host(Total, name=name, replicated=not from_replicas)
        await saves.restore()
        return await total.read()

    assert [await carry(True), await carry(False)] == [6, 6]


async def test_chaos_does_not_rely_on_a_host_whose_messages_are_still_late(
    c, cluster, autojump_clock
):
    await c.host(Total, replicated=True)
    await until_replicas(c, 3)
    (late := cluster.hosts[0]).delay(5, 100)
    await trio.sleep(1)
    late.heal()
    for _ in range(50):
        assert len({each.host for each in cluster._victims(servers=False)} - {late}) == 1


async def test_losing_every_host_in_the_first_save_says_that_there_is_no_checkpoint(
    c, cluster, tmp_path, autojump_clock
):
    total, saves = await c.host(Total, replicated=True), c.checkpoints(tmp_path)
    cluster.at("capture", lambda _: [host.kill() for host in cluster.hosts])
    with pytest.raises(ServerLost, match=r"first save .* was not complete. Run the script again"):
        await train(c, total, checkpoints=saves)
    assert not await saves.list()


async def test_notice_to_the_last_replicas_brings_a_save(c, cluster, tmp_path, autojump_clock):
    def losses():
        return sum(" replicas_lost " in line for line in cluster.history)

    total, saves, numbers = await c.host(Total, replicated=True), c.checkpoints(tmp_path), []
    async for step in c.steps(micro_batch, total, accumulate=3, stop=4, checkpoints=saves):
        numbers.append(step.number)
        if numbers == [1, 2]:
            for host in cluster.hosts:
                host.evict()
            # No host that comes back is in time to copy the state.
            cluster.at("copy", lambda server: losses() or server.host.kill(5), nth=None)
            await trio.sleep(1)
    assert numbers == [1, 2, 3, 4] and await total.read() == 24 and losses() == 1


async def test_a_notice_moves_an_object_that_is_not_replicated(c, cluster, autojump_clock):
    total, numbers, hosts = await c.host(Total), [], set()
    async for step in c.steps(micro_batch, total, accumulate=3, stop=4):
        numbers.append(step.number)
        hosts.add(await total.host())
        if step.number == 2:
            (leaving := cluster.server(0)).host.evict()
            await trio.sleep(1)
    await trio.sleep(600)
    assert numbers == [1, 2, 3, 4] and await total.read() == 24
    assert len(hosts) == 2 and not leaving.is_alive


@pytest.mark.filterwarnings("ignore:server 0 could not leave")
async def test_an_object_is_not_handed_to_a_host_that_has_fallen_silent(autojump_clock):
    cluster = SimulatedCluster(hosts=2, server_host=False)
    async with coordinator.open_coordinator(2, cluster=cluster) as c:
        total, numbers = await c.host(Total), []
        async for step in c.steps(micro_batch, total, accumulate=3, stop=3):
            numbers.append(step.number)
            if step.number == 1:
                leaving = cluster.server(0).host
                (other,) = set(cluster.hosts) - {leaving}
                other.delay(30, seconds=4)  # One heartbeat holds up all its later messages.
                await trio.sleep(4)
                leaving.evict()
            await trio.sleep(15 if step.number == 2 else 0.1)
        assert numbers == [1, 2, 3] and await total.read() == 18


async def test_servers_spread_over_hosts_that_join_later(autojump_clock):
    cluster = SimulatedCluster(hosts=1, server_host=False)
    async with coordinator.open_coordinator(2, cluster=cluster, servers=3) as c:
        totals = [await c.host(Total) for _ in range(3)]
        cluster.add_host(), cluster.add_host()
        await trio.sleep(1)
        await train(c, *totals)
        assert sorted([await each.host() for each in totals]) == ["host-0", "host-1", "host-2"]
        assert [await each.read() for each in totals] == [6] * 3


class Tuned(Total):
    """Its checkpoints leave out the rate, which the script sets."""

    rate = 1

    def tune(self, rate, is_picklable):
        self.rate, self.lock = rate, None if is_picklable else threading.Lock()

    @accumulated(op="sum")
    def add(self, amount):
        self.value += self.rate * amount

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(("is_picklable", "hosts"), [(True, 2), (False, 1)])
async def test_spreading_never_loses_what_a_state_dict_leaves_out(
    is_picklable, hosts, autojump_clock
):
    cluster = SimulatedCluster(hosts=1, server_host=False)
    async with coordinator.open_coordinator(2, cluster=cluster, servers=2) as c:
        totals = [await c.host(Tuned) for _ in range(2)]
        for each in totals:
            await each.tune(10, is_picklable)
        cluster.add_host()
        await trio.sleep(1)
        await train(c, *totals, steps=3)
        assert [await each.read() for each in totals] == [180] * 2
        assert len({await each.host() for each in totals}) == hosts


async def test_a_new_replica_gets_what_a_state_dict_leaves_out(c, cluster, autojump_clock):
    total = await c.host(Tuned, replicated=True)
    await total.tune(10, is_picklable=True)
    cluster.add_host()
    await until_replicas(c, 4)
    await train(c, total)
    for host in cluster.hosts[:3]:
        host.kill(math.inf)
    assert await total.read() == 60


class Tally:
    def __init__(self):
        self.counts, self.warm_up = None, True

    @accumulated(op="sum")
    def add(self, counts):
        self.counts = counts

    def end_warm_up(self):
        del self.warm_up

    @read_only
    def read(self):
        return vars(self)


async def test_equal_keys_are_added_up_however_they_are_spelt(c, autojump_clock):
    def count(tally):
        tally.add({np.int64(key) if current().rank else key: 1 for key in range(6)})

    tally = await c.host(Tally, replicated=True)
    await anext(c.steps(count, tally, accumulate=2))
    assert (await tally.read())["counts"] == dict.fromkeys(range(6), 2)


async def test_a_copy_does_not_bring_back_a_deleted_attribute(c, cluster, autojump_clock):
    await (tally := await c.host(Tally, replicated=True)).end_warm_up()
    cluster.add_host()
    await until_replicas(c, 4)
    for host in cluster.hosts[:3]:
        host.kill(math.inf)
    assert await tally.read() == {"counts": None}


class Lossy(Total):
    def __setstate__(self, state):
        pass


async def test_a_copy_that_differs_from_its_original_never_counts(c, cluster, autojump_clock):
    await train(c, total := await c.host(Lossy, replicated=True))
    with pytest.warns(RuntimeWarning, match="a copy of the Lossy differs from the original"):
        cluster.add_host()
        await trio.sleep(10)
        await train(c, total)
    assert not any(" replica_caught_up " in line for line in cluster.history)


class Hidden(Total):
    """It counts its steps where neither a copy nor a checksum sees them."""

    def __init__(self):
        super().__init__()
        steps = itertools.count(1)
        self.rate = lambda: next(steps)

    def __getstate__(self):
        return {"value": self.value}

    @accumulated(op="sum")
    def add(self, amount):
        self.value += self.rate() * amount


async def test_young_copies_do_not_outvote_their_original(autojump_clock):
    cluster = SimulatedCluster(hosts=1, server_host=False)
    async with coordinator.open_coordinator(1, cluster=cluster) as c:
        await train(c, total := await c.host(Hidden, replicated=True))
        cluster.add_host(), cluster.add_host()
        await until_replicas(c, 3)
        with pytest.warns(RuntimeWarning, match="on host host-[12] differed.*closures or globals"):
            await train(c, total)
        assert await total.read() == 6 + 12


async def test_lost_hosts_use_no_retries_unless_one_micro_batch_keeps_taking_them(autojump_clock):
    def deadly(total, attempts):
        if current().attempt < attempts:
            coordinator.testing.point("deadly")
        total.add(1)

    cluster = SimulatedCluster(hosts=2)
    async with coordinator.open_coordinator(cluster=cluster) as c:
        cluster.at("deadly", lambda worker: worker.host.kill(), nth=None)
        total = await c.host(Total, replicated=True)
        assert [each.number async for each in c.steps(deadly, total, 5, stop=1, retries=0)] == [1]
        with pytest.raises(coordinator.WorkerCrashed):
            await anext(c.steps(deadly, total, 6, retries=0))


async def test_chaos_takes_whole_hosts_and_spares_one_replica(c, cluster, autojump_clock):
    total = await c.host(Total, replicated=True)
    with (
        cluster.chaos(every=0.05, faults=["kill"], longest=1),
        warnings.catch_warnings(action="ignore"),
    ):
        loop, numbers = c.steps(micro_batch, total, accumulate=3, retries=100), []
        while sum(" replica_caught_up " in line for line in cluster.history) < 6:
            numbers.append((await anext(loop)).number)
    assert numbers == [*range(1, len(numbers) + 1)] and await total.read() == 6 * len(numbers)
