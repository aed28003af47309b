"""A hosted module computes what the same module computes in a plain loop, on any device."""

import copy

import pytest
import torch
from torch import nn

import coordinator
from tests.gpu.devices import DEVICE, HAS_GPU, are_mapped, settings
from tests.gpu.jobs import WIDTH, assert_equal, host, learn, make_net, momentum, plain, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.mark.essential
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_block_computes_on_the_servers_own_weights(c, accumulate):
    seen = train(
        c, model := host(c), look=lambda net: are_mapped(net.parameters()), accumulate=accumulate
    )
    assert seen == [[True] * 4] * 3 * accumulate
    assert_equal(model.state_dict(), plain(accumulate=accumulate))


def tied():
    """As in GPT-2, the head is shallower than the layer whose weight it shares."""
    net = make_net()
    net[0] = nn.Sequential(net[0], nn.Dropout(0))
    net[2].weight = net[0][0].weight
    return net


def aliased():
    """Another parameter and an attribute view the memory of the first weight."""
    net = make_net().to(DEVICE)
    net[2].weight = nn.Parameter(net[0].weight.detach().t())
    net.row = net[0].weight.detach()[0]
    net.register_forward_hook(lambda net, _, output: output + net.row)
    return net


class Assigning(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data = each.data - 0.1 * each.grad


class Hoarding(torch.optim.SGD):
    """It keeps last step's gradient and weights without copying either."""

    def step(self):
        for each in self.param_groups[0]["params"]:
            gradient, before = self.state[each].get("old", (0, each.data))
            self.state[each]["old"] = each.grad, each.data
            each.data = each.data - 0.1 * (each.grad + gradient) + 0.5 * (each.data - before)


@pytest.mark.parametrize("kind", [Assigning, Hoarding])
@pytest.mark.parametrize("build", [make_net, tied])
def test_an_optimizer_may_assign_data_and_keep_tensors(c, build, kind):
    def optimizer(net):
        return kind(net.parameters())

    seen = train(
        c, model := host(c, build, optimizer), 4, look=lambda net: all(are_mapped(net.parameters()))
    )
    assert_equal(model.state_dict(), plain(build, optimizer, 4))
    assert seen[-1] == (kind is Assigning)


def test_a_call_may_change_a_tied_module(c):
    def change(net, _):
        net[0][0].weight.data.mul_(0.5)
        net[2].weight.data = net[2].weight.data + 1
        net[0][1].p = 0.25

    (model := host(c, tied)).call(change)
    change(expected := tied(), None)
    assert_equal(model.module().state_dict(), expected.state_dict())
    assert train(c, model, 1, look=lambda net: net[0][1].p) == [0.25]


def test_weights_that_a_call_swaps_out_and_back_are_kept(c):
    def swap(net, optimizer):
        for each in net.parameters():
            other = optimizer.state[each].get("spare", torch.zeros_like(each))
            optimizer.state[each]["spare"], each.data = each.data, other

    def look(model):
        with model.evaluate() as net:
            return net[0].weight.abs().sum().item()

    (model := host(c)).call(swap)
    assert c.schedule(look, model).fetch() == 0
    model.call(swap)
    assert all(train(c, model, look=lambda net: all(are_mapped(net.parameters()))))
    assert_equal(model.state_dict(), plain())


def test_tensors_that_share_memory_stay_together(c):
    def one_by_one(net):
        return torch.optim.SGD(net.parameters(), 0.1, foreach=False)

    train(c, model := host(c, aliased, one_by_one))
    assert_equal(model.state_dict(), plain(aliased, one_by_one))


@pytest.mark.parametrize("is_in_steps", [True, False])
def test_a_fused_optimizer_takes_gradients_in_another_memory_format(c, is_in_steps):
    def build():
        torch.manual_seed(0)
        return nn.Conv2d(3, 4, 3)

    def fused(net):
        return torch.optim.AdamW(net.parameters(), 0.01, fused=True)

    def learn(net, *_):
        images = torch.arange(294.0, device=DEVICE).sin().view(2, 3, 7, 7)
        net.to(memory_format=torch.channels_last)(images).square().mean().backward()

    def closure(model):
        with model.step() as net:
            learn(net)

    model = host(c, build, fused)
    train(c, model, 1, learn) if is_in_steps else c.schedule(closure, model).fetch()
    expected = plain(build, fused, 1, learn)
    torch.testing.assert_close(model.state_dict(), expected, check_device=False)


def test_a_recurrent_layer_may_flatten_its_parameters(c):
    def build():
        torch.manual_seed(0)
        return nn.GRU(WIDTH, 8)

    def learn(net, *_):
        net.flatten_parameters()
        net(torch.ones(3, 2, WIDTH, device=DEVICE))[0].sum().backward()

    train(c, model := host(c, build), learn=learn)
    torch.testing.assert_close(model.state_dict(), plain(build, learn=learn), check_device=False)


def test_a_batch_with_no_weight_counts_for_nothing(c):
    def micro_batch(model):
        is_bad = coordinator.current().rank == 1
        with model.step(weight=0 if is_bad else 1) as net:
            net(
                torch.eye(2, device=DEVICE) * (torch.nan if is_bad else 1)
            ).square().sum().backward()

    both, one = (host(c, lambda: nn.BatchNorm1d(2)) for _ in range(2))
    for model, accumulate in (both, 2), (one, 1):
        list(c.steps(micro_batch, model, accumulate=accumulate, stop=c.global_step + 1))
    assert_equal(both.state_dict(), one.state_dict())


def test_a_missing_gradient_is_no_zero(c):
    def decaying(net):
        return torch.optim.AdamW(net.parameters(), weight_decay=0.5)

    def learn(net, step, rank):
        layer = net[2 * (step == 1 and rank == 1)]
        layer(torch.ones(WIDTH, device=DEVICE)).sum().backward()

    train(c, model := host(c, optimizer=decaying), 1, learn, accumulate=2)
    before = model.state_dict()
    train(c, model, 2, learn, done=1, accumulate=2)
    assert not before["2.weight"].equal(make_net()[2].weight)
    assert_equal(model.state_dict()["2.weight"], before["2.weight"])


def test_a_builder_may_end_on_the_device_whatever_was_hosted_first(start):
    c = start(1, **settings())
    first = coordinator.torch.host(c, make_net, momentum)
    first.call(lambda *_: torch.cuda.is_available())
    train(c, model := host(c, lambda: make_net().to(DEVICE)))
    assert model.call(lambda net, _: net[0].weight.is_cuda) == HAS_GPU
    assert_equal(model.state_dict(), plain())


def test_the_devices_random_numbers_do_not_depend_on_the_workers(start):
    def noisy(net):
        def shake(*_):
            net[0].bias.data += torch.randn(WIDTH, device=DEVICE)

        (optimizer := momentum(net)).register_step_post_hook(shake)
        return optimizer

    def micro_batch(model):
        x = torch.randn(4, WIDTH, device=DEVICE)
        with model.step() as net:
            nn.functional.dropout(net(x)).square().mean().backward()

    def weights(workers):
        model = host(c := start(workers, **settings()), optimizer=noisy)
        list(c.steps(micro_batch, model, accumulate=4, stop=3))
        return model.state_dict()

    assert_equal(weights(2), weights(1))


def test_no_tensor_changes_its_address(c, tmp_path):
    def build():
        net = make_net().append(nn.BatchNorm1d(WIDTH))
        for name in ("mask", "edited"):
            net.register_buffer(name, torch.ones(WIDTH), persistent=False)
        return net

    def look(net):
        return [each.data_ptr() for each in (*net.parameters(), *net.buffers())]

    (model := host(c, build)).call(lambda net, _: net.edited.add_(1) is None)
    seen, saves = train(c, model, look=look, accumulate=2), c.checkpoints(tmp_path)
    saves.save()
    saves.restore(only=[model])
    assert {*map(tuple, seen + train(c, model, look=look))} == {tuple(seen[0])}


def test_an_operation_with_no_deterministic_kernel_trains_with_a_warning(c):
    def learn_and_put(net, step, rank):
        torch.zeros(2, device=DEVICE).put_(
            torch.tensor([0], device=DEVICE), torch.ones(1, device=DEVICE)
        )
        learn(net, step, rank)

    with pytest.warns(RuntimeWarning, match="put_ has no deterministic kernel"):
        train(c, model := host(c), learn=learn_and_put, retries=0)
    assert_equal(model.state_dict(), plain())


@pytest.mark.parametrize("options", [{}, {"deterministic": False}])
def test_kernels_are_deterministic_in_a_block_unless_that_is_declined(c, options):
    def look(_):
        is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled() and is_strict

    assert train(c, host(c, **options), 1, look=look) == [not options]
    assert not c.schedule(look, None).fetch()


def derived():
    """Its buffer has been drawn after the weights, and its scale is read from them."""
    net = make_net()
    net.register_buffer("features", torch.randn(WIDTH), persistent=False)
    scale = net[0].weight.std().item()
    net.register_forward_hook(lambda net, _, output: output * scale + net.features)
    return net


def anchored():
    net = make_net()
    start = copy.deepcopy(net[2].bias).detach().to(DEVICE)
    net.register_forward_hook(lambda net, _, output: output + net[2].bias - start)
    return net


@pytest.mark.parametrize("build", [derived, anchored])
def test_what_a_builder_derives_from_its_initial_weights_is_the_same_in_workers(c, build):
    train(c, model := host(c, build))
    assert_equal(model.state_dict(), plain(build))
