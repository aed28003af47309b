"""What can go wrong when workers map their server's memory, and what a device's room decides."""

import gc
import os
import signal
import threading

import pytest
import torch
from torch import nn

import coordinator
from tests.gpu.devices import DEVICE, HAS_GPU, are_mapped, servers_device, settings
from tests.gpu.jobs import WIDTH, assert_equal, host, learn, make_net, plain, train
from tests.hosts import TOKEN
from tests.support import wait_until
from workers.arenas.slots import Slots
from workers.torch.worker import hollow
from workers.wire.protocol.steps import Form

pytestmark = pytest.mark.slow

GRADIENT_BYTES = 4 * 2 * (WIDTH + 1) * WIDTH


def is_mapped(net):
    return all(are_mapped(net.parameters()))


@pytest.mark.parametrize(
    ("name", "write"),
    [("0.weight", lambda it: it.clamp_(0, 0)), ("frozen", lambda it: it.copy_(torch.zeros(3)))],
)
def test_a_block_that_writes_to_a_parameter_harms_nothing_and_costs_no_retry(start, name, write):
    def build():
        (net := make_net()).frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        return net

    def learn_and_write(net, step, rank):
        learn(net, step, rank)
        write(net.get_parameter(name).data)

    c = start(1, **settings())
    with pytest.warns(RuntimeWarning) as caught:
        seen = train(c, model := host(c, build), learn=learn_and_write, look=is_mapped, retries=0)
    assert seen == [False] * 3
    text = " ".join(str(each.message) for each in caught)
    assert "seems to write to a parameter" in text
    assert f"a block has changed {name!r}" in text
    assert_equal(model.state_dict(), plain() | {"frozen": torch.ones(3)})
    assert train(c, model, 1, look=is_mapped) == [True]


def test_a_strict_block_refuses_a_write_that_it_has_not_taken_back(c):
    def closure(model, amounts):
        with model.evaluate(strict=True) as net:
            for each in amounts:
                net[0].bias.data.mul_(each)

    model = host(c)
    for _ in range(2):
        c.schedule(closure, model, [2, 0.5]).fetch()
    with pytest.raises(ValueError, match=r"a block has changed '0\.bias'"):
        c.schedule(closure, model, [2]).fetch()


def test_readers_that_may_overlap_the_optimizer_get_a_copy(c):
    def in_block(model, kind):
        with getattr(model, kind)() as net:
            return is_mapped(net)

    model = host(c)
    assert train(c, model, look=is_mapped, max_staleness=1) == [False] * 3
    assert train(c, model, 1, look=is_mapped) == [True]
    assert c.schedule(in_block, model, "evaluate").fetch() is False
    (step,) = c.steps(in_block, model, "local_steps", stop=c.global_step + 1)
    assert step.values == [False]


def test_a_write_during_a_block_has_it_run_again_on_whole_weights(c, flag):
    began, written = flag(), flag()

    def look(net):
        before = net[0].bias.sum().item()
        began.set()
        written.wait()
        return before, net[0].bias.sum().item()

    def write():
        began.wait()
        model.call(lambda net, _: net[0].bias.data.fill_(1) is None)
        written.set()

    model = host(c)
    (writer := threading.Thread(target=write)).start()
    assert train(c, model, 1, look=look, retries=0) == [(WIDTH, WIDTH)]
    writer.join()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("point", ["draft", "copy", "write", "reported"])
def test_a_kill_at_each_point_of_a_slots_life_changes_no_bit(c, point):
    def learn_and_die(net, step, rank):
        from workers.torch.worker.gradients import FlatWriter
        from workers.worker.micro_batches import MicroBatches

        learn(net, step, rank)
        if (step, rank, coordinator.current().attempt) == (2, 1, 0):
            owner, name = (MicroBatches, "_deliver") if point == "reported" else (FlatWriter, point)
            real = getattr(owner, name)
            setattr(owner, name, lambda *its, **more: die(real(*its, **more)))

    lost = c.statistics().workers_lost
    train(c, model := host(c), learn=learn_and_die, accumulate=4)
    assert c.statistics().workers_lost == lost + 1
    assert_equal(model.state_dict(), plain(accumulate=4))


def test_the_slot_of_a_lost_writer_is_never_used_again(c):
    def lease_after_a_loss(*_):
        slots, form = Slots(device := servers_device()), Form(b"", (("float32", 64),))
        ticket, first = slots.lease(1, form, device)
        slots.written(1, form, ticket, is_whole=True)
        _, second = slots.lease(2, form, device)
        slots.abandon([2])
        return first is second, slots.lease(3, form, device)[1] is second

    assert host(c).call(lease_after_a_loss) == (True, False)


def test_a_replaced_worker_neither_draws_nor_fetches_weights(c):
    def build():
        net = nn.Sequential(nn.Linear(WIDTH, 4096), nn.Linear(4096, WIDTH))
        net.has_drawn = not torch.get_rng_state().equal(
            torch.manual_seed(torch.initial_seed()).get_state()
        )
        return net

    def look(net):
        return is_mapped(net), net.has_drawn

    def look_after_a_kill(net):
        return look(net) if coordinator.current().attempt else die()

    model = host(c, lambda: (torch.manual_seed(0), build())[1])
    assert model.call(lambda net, _: net.has_drawn)
    assert train(c, model, 1, look=look_after_a_kill) == [(True, False)]


def test_a_module_goes_to_the_workers_without_its_weights(c):
    _kept = host(c, net := nn.Linear(1024, 1024))
    sent = max(c._session.core._resources._installs.values(), key=lambda each: each.handle)
    assert len(sent.description) < net.weight.nbytes / 100


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_common_models_are_built_hollow(name):
    pytest.importorskip("transformers")
    from tests.benchmarks import jobs

    assert hollow.build_hollow(getattr(jobs, name)) is not None


def count_slots(*_):
    (slots,) = (each for each in gc.get_objects() if type(each) is Slots)
    is_on_device = [each.arena.device is servers_device() for each in slots._slots]
    return is_on_device.count(True), is_on_device.count(False)


@pytest.mark.parametrize(("is_short", "expected"), [(False, 3), (True, 1)])
def test_sums_move_to_the_host_beyond_three_slots_or_for_lack_of_room(start, is_short, expected):
    model = host(c := start(1, **settings()))
    if is_short:
        model.call(lambda *_: setattr(servers_device(), "free_bytes", lambda: 2 * GRADIENT_BYTES))
    train(c, model, 1, accumulate=16)
    on_device, on_host = model.call(count_slots)
    assert on_device == expected and on_host > 0
    assert_equal(model.state_dict(), plain(steps=1, accumulate=16))


def test_a_state_that_does_not_fit_gives_the_sizes_and_the_remedy(start):
    class Greedy(torch.optim.SGD):
        def step(self):
            if HAS_GPU:
                torch.empty(2**40, dtype=torch.uint8, device=DEVICE)
            raise torch.OutOfMemoryError("out of memory")

    def build():
        return nn.Linear(WIDTH, 2**16)

    model = host(c := start(1, **settings()), build, lambda net: Greedy(net.parameters()))
    with pytest.raises(torch.OutOfMemoryError, match=r"weights take 0\.02 GiB.*optimizer_device="):
        train(c, model, 1)


def test_saves_and_restores_need_no_second_state_on_the_device(start, tmp_path):
    def peak(*_):
        return torch.cuda.max_memory_allocated() if HAS_GPU else servers_device().peak

    model = host(c := start(1, **settings()))
    train(c, model)
    saves, before = c.checkpoints(tmp_path), model.call(peak)
    saves.save()
    train(c, model, 2, done=3)
    saves.restore()
    assert model.call(peak) == before
    train(c, model, 2, done=3)
    assert_equal(model.state_dict(), plain(steps=5))


def test_a_restore_that_fails_leaves_the_model_on_the_device_as_it_was(start, tmp_path):
    saver = start(1, **settings())
    _kept = host(saver, lambda: nn.Linear(3, 3), name="model")
    saver.checkpoints(tmp_path).save()
    saver.close()
    train(c := start(1, **settings()), model := host(c, name="model"), 2)
    with pytest.raises(coordinator.CheckpointError):
        c.checkpoints(tmp_path).restore()
    train(c, model, 1, done=2)
    assert_equal(model.state_dict(), plain())


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="there is only one GPU")
def test_each_further_device_has_a_mirror_and_slots_of_its_own(start):
    def look(net):
        return coordinator.current().worker.index, is_mapped(net), net.frozen.item()

    def build():
        (net := make_net()).frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        return net

    count = min(torch.cuda.device_count(), 3) if HAS_GPU else 3
    c = start(count, **settings(count))
    model = host(c, build)
    c.fetch(c.gang(count, int))
    seen = train(c, model, 2, look=look, accumulate=8)
    model.call(lambda net, _: net.frozen.add_(1) is None)
    seen += train(c, model, 2, look=look, accumulate=8, done=2)
    assert set(seen) == {(at, True, value) for at in range(count) for value in (0, 1)}
    assert_equal(model.state_dict(), plain(steps=4, accumulate=8) | {"frozen": torch.ones(1)})


def test_an_optimizer_on_the_cpu_leaves_the_device_to_the_worker(c):
    model = host(c, optimizer_device="cpu")
    assert train(c, model, look=is_mapped, accumulate=2) == [False] * 6
    assert not model.call(lambda net, _: net[0].weight.is_cuda)
    torch.testing.assert_close(model.state_dict(), plain(accumulate=2), check_device=False)


def lack_the_device_if_told():
    from tests.gpu.devices import install
    from workers.arenas import devices

    install()
    devices.is_missing = lambda where: where.index is not None and "NO_DEVICE" in os.environ


@pytest.mark.alone
def test_a_host_without_the_device_keeps_no_replica_and_says_so(start, cluster, request):
    start_host = request.getfixturevalue("host")
    c = start(1, cluster=cluster, **settings() | {"server_setup": lack_the_device_if_told})
    start_host(workers=0, env={"NO_DEVICE": "1", "COORDINATOR_TOKEN": TOKEN})

    def join_later():
        wait_until(
            lambda: any(it.is_barred for it in c._session.core._replicas.members.seats.values())
        )
        start_host()

    late = threading.Thread(target=join_later)
    late.start()
    with pytest.warns(RuntimeWarning, match="keeps no replica.*sees no such GPU"):
        train(c, model := host(c, replicated=True))
    late.join()
    assert c.statistics().replicas == 1
    assert_equal(model.state_dict(), plain())
