"""With one step at a time, a hosted module must match a plain loop bit for bit."""

import copy
import os
import signal
from functools import partial

import pytest

import coordinator
from tests.support import wait_until

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
host = pytest.importorskip("coordinator.torch").host
nn, schedulers = torch.nn, torch.optim.lr_scheduler
PRELOAD = ["torch", "torch._dynamo"]  # an optimizer imports the second, which takes seconds


@pytest.fixture(scope="module", autouse=True)
def one_thread_everywhere():
    """The number of threads decides the order of a sum, and so its last bit."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def c():
    with coordinator.Coordinator(2, preload=PRELOAD) as c:
        yield c


class Net(nn.Module):
    def __init__(self, dtype=torch.float32, momentum=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.BatchNorm1d(4, momentum=momentum)
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("last", torch.zeros(1))
        self.to(dtype)

    def forward(self, x):
        return self.frozen(self.tied(self.first(self.norm(x)).tanh()))


def adamw(net):
    return torch.optim.AdamW(net.parameters(), lr=0.05, weight_decay=0.1)


def decay(optimizer):
    return schedulers.LambdaLR(optimizer, lambda step: 0.9**step)


def batch(seed):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)) * (1 + seed)


def backward(net, seed):
    net(batch(seed).to(net.first.weight.dtype)).square().mean().backward()


def step(model, seed):
    with model.step() as net:
        backward(net, seed)


def train(c, model, seeds, step=step):
    for seed in seeds:
        c.schedule(step, model, seed).fetch()


def serial(net, seeds):
    scheduler = decay(optimizer := adamw(net))
    for seed in seeds:
        optimizer.zero_grad()
        backward(net, seed)
        optimizer.step()
        scheduler.step()
    return net.state_dict()


assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_match_a_plain_loop_and_load_as_a_plain_state_dict(c, dtype, tmp_path):
    model = host(c, partial(Net, dtype), adamw, decay)
    train(c, model, range(5))
    assert_equal(state := model.state_dict(), serial(Net(dtype), range(5)))
    assert_equal(state["unused.weight"], Net(dtype).unused.weight.data)
    assert state["tied.weight"].data_ptr() == state["first.weight"].data_ptr()
    assert (model.steps(), model.learning_rates()) == (5, [0.05 * 0.9**5])
    torch.save(state, tmp_path / "weights.pt")
    Net(dtype).load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))


def test_a_step_whose_worker_dies_before_or_after_its_write_is_applied_once(c):
    def dying_step(model, seed):
        attempt = coordinator.current().attempt
        with model.step() as net:
            backward(net, seed)
            if attempt == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        if attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    model, lost = host(c, Net(), adamw, decay), c.statistics().workers_lost
    train(c, model, range(2), dying_step)
    assert c.statistics().workers_lost == lost + 4
    assert_equal(model.state_dict(), serial(Net(), range(2)))


def test_a_block_that_fails_or_is_cancelled_leaves_no_trace(c, flag):
    def spoil(model, started):
        with model.step() as net:
            backward(net, 9)
            net.first.weight.data.zero_()
            started.set()
            wait_until(lambda: False)

    def fail(model):
        with model.step() as net:
            backward(net, 9)
            raise KeyError

    model, flags = host(c, Net, adamw, decay), [flag(), flag()]
    for started in flags:
        c.schedule(spoil, model, started)
    assert len({started.wait() for started in flags}) == 2
    c.cancel_all()
    with pytest.raises(KeyError):
        c.schedule(fail, model).fetch()
    train(c, model, range(2))
    assert_equal(model.state_dict(), serial(Net(), range(2)))


@pytest.mark.parametrize("momentum", [0.9, None])
def test_overlapping_steps_all_count_in_batchnorm(c, flag, momentum):
    def slow_step(model, started, release):
        with model.step() as net:
            backward(net, 1)
            backward(net, 2)
            started.set()
            release.wait()

    model = host(c, Net(momentum=momentum), adamw)
    train(c, model, [7])
    slow = c.schedule(slow_step, model, started := flag(), release := flag())
    started.wait()
    train(c, model, [3, 4])
    release.set()
    slow.fetch()
    expected, state = nn.BatchNorm1d(4, momentum=momentum), model.state_dict()
    for seed in (7, 3, 4, 1, 2):
        expected(batch(seed))
    for name, buffer in expected.named_buffers():
        torch.testing.assert_close(state[f"norm.{name}"], buffer)


def test_other_buffers_take_the_last_change_and_a_step_that_left_them_undoes_none(c, flag):
    def bystander(model, started, release):
        with model.step() as net:
            backward(net, 0)
            started.set()
            release.wait()

    def change(model, seed):
        with model.step() as net:
            backward(net, seed)
            net.last.fill_(seed)

    model = host(c, Net, adamw)
    slow = c.schedule(bystander, model, started := flag(), release := flag())
    started.wait()
    train(c, model, [3, 4], change)
    release.set()
    slow.fetch()
    assert model.state_dict()["last"].tolist() == [4]


def test_sparse_gradients_reach_a_sparse_optimizer(c):
    def look_up(model):
        with model.step() as table:
            table(torch.tensor([1])).sum().backward()

    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    model = host(c, table, lambda net: torch.optim.SparseAdam(net.parameters(), lr=1))
    c.schedule(look_up, model).fetch()
    assert model.state_dict()["weight"].flatten().tolist() == pytest.approx([0, -1, 0])


def test_the_module_is_built_once_in_each_process(c, tmp_path):
    def make():
        with open(tmp_path / "builds", "a") as builds:
            print(os.getpid(), file=builds)
        return Net()

    model = host(c, make, adamw)
    c.fetch([c.schedule(step, model, seed) for seed in range(20)])
    statistics = c.statistics()
    pids = sorted(str(each.pid) for each in (*statistics.workers, *statistics.servers))
    wait_until(lambda: len((tmp_path / "builds").read_text().split()) >= len(pids))
    assert sorted((tmp_path / "builds").read_text().split()) == pids
    assert model.steps() == model.state_dict()["norm.num_batches_tracked"] == 20


def test_evaluation_uses_the_current_weights_and_changes_nothing(c):
    def predict(model):
        with model.evaluate() as net:
            return net(batch(5))

    model, net = host(c, Net, adamw), Net()
    train(c, model, range(2))
    net.load_state_dict(state := model.state_dict())
    assert_equal(outputs := c.schedule(predict, model).fetch(), net.eval()(batch(5)).detach())
    assert not outputs.requires_grad
    assert_equal(model.state_dict(), state)


def test_random_numbers_differ_between_blocks_and_repeat_in_a_retry(c, tmp_path):
    def draw(model, path):
        drawn = []
        for _ in range(2):
            with model.evaluate():
                drawn.append(torch.rand(()).item())
        if path and not coordinator.current().attempt:
            path.write_text(str(drawn))
            os.kill(os.getpid(), signal.SIGKILL)
        return drawn

    model = host(c, Net, adamw)
    retried, other = c.fetch([c.schedule(draw, model, path) for path in (tmp_path / "1", None)])
    assert str(retried) == (tmp_path / "1").read_text()
    assert len({*retried, *other}) == 4


def test_a_scheduler_can_be_stepped_by_hand(c):
    plateau = partial(schedulers.ReduceLROnPlateau, factor=0.5, patience=0)
    model = host(c, Net, adamw, plateau, scheduler_per_step=False)
    train(c, model, range(2))
    for loss in (1.0, 2.0):
        model.step_scheduler(loss)
    assert model.learning_rates() == [0.025]


def test_weights_load_whole_or_not_at_all(c):
    model, trained = host(c, Net, adamw), serial(Net(), range(2))
    model.load_state_dict(trained)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict({**Net().state_dict(), "stray": torch.ones(1)})
    assert_equal(model.state_dict(), trained)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_covers_the_optimizer_and_the_scheduler(start, tmp_path, dtype):
    c = start(1, preload=PRELOAD)
    model, saves = host(c, Net(dtype), adamw, decay, name="net"), c.checkpoints(tmp_path)
    train(c, model, range(3))
    saves.save()
    train(c, model, [9])
    os.kill(c.statistics().servers[0].pid, signal.SIGKILL)
    with pytest.raises(coordinator.ServerLost):
        train(c, model, [9])
    saves.restore()
    train(c, model, range(3, 6))
    assert_equal(model.state_dict(), serial(Net(dtype), range(6)))
    assert model.steps() == 6


def test_a_checkpoint_of_another_optimizer_is_refused(start, tmp_path):
    with start(0) as c:
        model = host(c, Net, adamw)
        c.checkpoints(tmp_path).save()
    c = start(0)
    model = host(c, Net, lambda net: torch.optim.SGD(net.parameters()))
    with pytest.raises(coordinator.CheckpointError, match="with AdamW, but is hosted with SGD"):
        c.checkpoints(tmp_path).restore()
    train(c, model, [0])


@pytest.mark.trio
async def test_the_async_api_and_async_closures_train_alike():
    async def async_step(model, seed):
        async with model.step() as net:
            backward(net, seed)

    async def forgetful(model):
        step(model, 0)

    async with coordinator.open_coordinator(1, preload=PRELOAD) as c:
        model = await host(c, Net, adamw, decay)
        for seed, closure in enumerate([step, async_step]):
            await (await c.schedule(closure, model, seed)).fetch()
        with pytest.raises(TypeError, match="async with"):
            await (await c.schedule(forgetful, model)).fetch()
        assert_equal(await model.state_dict(), serial(Net(), range(2)))


def test_a_misused_block_says_what_to_do(c):
    def late_backward(model):
        with model.step() as net:
            loss = net(batch(0)).sum()
        loss.backward()

    def nested(model):
        with model.step(), model.evaluate():
            pass

    model = host(c, Net, adamw, decay)
    for closure, words in [(late_backward, "inside the `with`"), (nested, "already in")]:
        with pytest.raises(RuntimeError, match=words):
            c.schedule(closure, model).fetch()
    with pytest.raises(RuntimeError, match="pass the model to a closure"):
        model.step()
    with pytest.raises(RuntimeError, match="scheduler_per_step=False"):
        model.step_scheduler()
    assert model.steps() == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((dict, adamw), "must return an nn.Module"),
        ((nn.LazyLinear(2), adamw), "lazy layers"),
        ((Net, torch.optim.SGD), "function of the module"),
        ((Net, partial(torch.optim.SGD, lr=1)), "function of the module"),
        ((Net, lambda net: None), "must return an Optimizer"),
        ((Net, lambda net: adamw(copy.deepcopy(net))), "not the hosted module's"),
        ((Net, lambda net: torch.optim.LBFGS(net.parameters())), "LBFGS"),
        ((Net, adamw, lambda optimizer: None), "must return a scheduler"),
        ((Net, adamw, schedulers.ReduceLROnPlateau), "needs a metric"),
    ],
)
def test_what_cannot_be_hosted_is_refused_at_once(c, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        host(c, *arguments)


def test_freezing_a_layer_lasts_for_that_step_only(c):
    def trained(model, freeze):
        with model.step() as net:
            if freeze:
                net.norm.requires_grad_(False)
            net(torch.ones(2, 4)).sum().backward()
            return net.norm.weight.grad is not None, net.frozen.weight.grad is not None

    model = host(c, Net, adamw)
    assert c.fetch(c.gang(2, trained, model, True)) == [(False, False)] * 2
    assert c.fetch(c.gang(2, trained, model, False)) == [(True, False)] * 2
