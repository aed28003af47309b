"""A hosted module in `steps`, against plain PyTorch on the same batches."""

import copy
import math

import pytest

import coordinator
from tests.support import die_once, tcp_bytes

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import coordinator.torch  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def start(start):
    def seeded(workers=2, **options):
        defaults = {"seed": 0, "threads_per_worker": 1, "preload": ["torch._dynamo"]}
        return start(workers, **defaults | options)

    return seeded


class Net(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(2, 2)
        self.tied = nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.noise = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout()) if noisy else nn.Identity()

    def forward(self, x):
        return self.tied(self.second(self.noise(self.first(x).tanh())))


def adamw(net):
    return torch.optim.AdamW(net.parameters(), lr=0.01)


def batch(step, rank):
    return torch.randn(3 + rank, 6, generator=torch.Generator().manual_seed(10 * step + rank))


def loss_of(net, x):
    return (net(x) - x).square().mean()


def micro_batch(model, deadly=(), scale=1.0):
    me = coordinator.current()
    x = batch(me.step, me.rank)
    with model.step(weight=len(x)) as net:
        (loss_of(net, x) * scale).backward()
    if (me.step, me.rank) in deadly:
        die_once()


def train(c, model, stop, *args, **options):
    list(c.steps(micro_batch, model, *args, accumulate=3, stop=stop, **options))
    return model.state_dict()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_step_is_a_plain_clipped_step_on_the_whole_batch(start, shards):
    c, net = start(servers=shards), Net()
    model = coordinator.torch.host(c, copy.deepcopy(net), adamw, clip_norm=0.1, shards=shards)
    optimizer = adamw(net)
    for step in c.steps(micro_batch, model, accumulate=3, stop=5):
        optimizer.zero_grad()
        loss_of(net, torch.cat([batch(step.number, rank) for rank in range(3)])).backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        assert model.gradient_norm() == pytest.approx(float(norm), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), net.state_dict())


def test_workers_kills_and_shards_change_no_bit_nor_does_resuming_on_other_shards(start, tmp_path):
    def run(workers, shards, stop, deadly=(), folder=None):
        c = start(workers, servers=shards)
        model = coordinator.torch.host(c, lambda: Net(True), adamw, clip_norm=0.1, shards=shards)
        weights = train(c, model, stop, deadly, checkpoints=folder and c.checkpoints(folder))
        c.close()
        return weights

    calm = run(1, 1, 9)
    run(3, 3, 3, [(2, 1)], tmp_path)
    run(2, 2, 6, [(4, 0)], tmp_path)
    assert_equal(run(2, 1, 9, [], tmp_path), calm)
    assert calm["noise.0.num_batches_tracked"] == 27


def test_a_gradient_that_is_not_finite_is_raised_skipped_or_applied(start):
    c = start(servers=2)
    raising = coordinator.torch.host(c, Net, adamw, shards=2)
    before = raising.state_dict()
    with pytest.raises(FloatingPointError, match=r"'(first|second|tied)\.\w+'"):
        train(c, raising, 1, (), math.nan)
    assert c.global_step == 0
    assert_equal(raising.state_dict(), before)
    skipping = coordinator.torch.host(c, lambda: Net(True), adamw, nonfinite="skip", shards=2)
    before = skipping.state_dict()
    assert_equal(train(c, skipping, 1, (), math.inf), before)
    applying = coordinator.torch.host(c, Net, adamw, nonfinite="apply")
    assert train(c, applying, 2, (), math.nan)["first.weight"].isnan().all()


def test_local_steps_contribute_the_start_less_the_end(c):
    def inner(net, rank):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(net, batch(step, rank)).backward()
            optimizer.step()
        return net.state_dict()

    def local(model):
        with model.local_steps() as net:
            inner(net, coordinator.current().rank)

    net = Net()
    model = coordinator.torch.host(c, net, lambda net: torch.optim.SGD(net.parameters(), lr=1))
    next(c.steps(local, model, accumulate=2))
    ends = [inner(copy.deepcopy(net), rank) for rank in range(2)]
    mean = {key: (ends[0][key] + ends[1][key]) / 2 for key in ends[0]}
    torch.testing.assert_close(dict(model.state_dict()), mean)


def frozen_net():
    net = Net()
    net.second.requires_grad_(False)
    return net


def test_unfreezing_reaches_workers_and_checkpoints(c, tmp_path):
    model, saves = coordinator.torch.host(c, frozen_net, adamw), c.checkpoints(tmp_path)
    first = model.state_dict()["second.weight"]
    assert_equal(train(c, model, 2)["second.weight"], first)
    assert model.call(lambda net, _: net.second.requires_grad_().in_features) == 6
    saves.save()
    unfrozen = train(c, model, 4)
    assert not unfrozen["second.weight"].equal(first)
    saves.restore()
    assert_equal(train(c, model, 4), unfrozen)
    with pytest.raises(ValueError, match="groups are fixed"):
        model.call(lambda _, optimizer: optimizer.add_param_group({"params": torch.ones(1)}))


def test_frozen_parameters_can_be_left_out_and_are_checked_on_restore(start, tmp_path):
    def build():
        net = frozen_net()
        net.large = nn.Parameter(torch.randn(2**18), requires_grad=False)
        return net

    def host(seed):
        c = start(1, seed=seed)
        model = coordinator.torch.host(c, build, adamw, save_frozen=False)
        return c, model, c.checkpoints(tmp_path)

    c, model, saves = host(0)
    trained = train(c, model, 2)
    assert saves.save().size < 2**17
    _, model, saves = host(0)
    saves.restore()
    assert_equal(model.state_dict(), trained)
    _, model, saves = host(1)
    with pytest.raises(coordinator.CheckpointError, match=r"frozen parameter .* same `seed`"):
        saves.restore()


def test_an_optimizer_that_cannot_be_split_is_refused(c):
    class Normalising(torch.optim.SGD):
        def step(self):
            pass

    with pytest.raises(ValueError, match="cannot be split"):
        coordinator.torch.host(c, Net, lambda net: Normalising(net.parameters()), shards=2)


@pytest.fixture
def traffic(start, cluster, host):
    """A coordinator whose workers reach its server by TCP, and the bytes that have gone there."""
    c = start(1, cluster=cluster)
    host("--no-servers")  # Or it would get the server if it joined first.
    host(workers=0)

    def count():
        return tcp_bytes(c.statistics().servers[0].pid)

    return c, count


def test_weights_move_once_a_version_and_frozen_ones_not_at_all(traffic):
    def build():
        net = frozen_net()
        net.frozen = nn.Parameter(torch.randn(2**20), requires_grad=False)
        net.trained = nn.Parameter(torch.randn(2**18))  # One MiB, which gets no gradient.
        return net

    c, count = traffic
    model = coordinator.torch.host(c, build, adamw)
    before = count()
    train(c, model, 4)
    # That is 4 versions, 12 flats, and 5 for the `state_dict`.
    assert 21 < (count() - before) / 2**20 < 22


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_table_moves_only_its_rows_and_ends_as_in_a_plain_loop(traffic, layer):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(layer(200_000, 16, sparse=True), nn.Linear(16, 1))

    def loss(net, step):
        rows = torch.randint(300, (20, 5), generator=torch.Generator().manual_seed(step))
        return net(rows * 600).square().mean()

    def sparse(model):
        with model.step() as net:
            loss(net, coordinator.current().step).backward()

    def adagrad(net):
        return torch.optim.Adagrad(net.parameters(), lr=0.1)

    c, count = traffic
    model, net = coordinator.torch.host(c, build, adagrad), build()
    before, optimizer = count(), adagrad(net)
    for step in c.steps(sparse, model, stop=10):
        optimizer.zero_grad()
        loss(net, step.number).backward()
        optimizer.step()
    assert 10 * 50 * 64 < count() - before < net[0].weight.nbytes / 20
    torch.testing.assert_close(model.state_dict(), net.state_dict())
