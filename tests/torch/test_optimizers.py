"""Several optimizers or none, and rates that change, each beside a plain PyTorch loop."""

import warnings
from unittest import mock

import pytest

import coordinator

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.optim import SGD, AdamW, Muon  # noqa: E402
from torch.optim import lr_scheduler as schedules  # noqa: E402

import coordinator.torch  # noqa: E402
from workers.torch.server.optimizers import ScheduledOptimizer  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def start(start):
    return lambda workers=0: start(workers, seed=0, threads_per_worker=1, preload=["torch._dynamo"])


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def backward(net, step):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
    (net(x) - x).square().mean().backward()


def micro_batch(model):
    with model.step() as net:
        backward(net, coordinator.current().step)


def rates(c, model, stop, folder=None):
    loop = c.steps(micro_batch, model, stop=stop, checkpoints=folder and c.checkpoints(folder))
    return [model.learning_rates()[0] for _ in loop]


def plain_rates(make_scheduler, rate, steps):
    scheduler = make_scheduler(optimizer := SGD(make_net().parameters(), lr=rate))
    return [
        optimizer.step() or scheduler.step() or optimizer.param_groups[0]["lr"]
        for _ in range(steps)
    ]


def muon_and_adamw(net):
    matrices, rest = ([p for p in net.parameters() if p.ndim == n] for n in (2, 1))
    return [Muon(matrices, lr=0.02), AdamW(rest, lr=0.01)]


def halving(optimizer):
    return schedules.StepLR(optimizer, 2, 0.5)


@pytest.mark.parametrize("scheduler", [halving, [None, halving]], ids=["for all", "for one"])
def test_two_optimizers_train_and_resume_as_a_plain_loop_does(start, tmp_path, scheduler):
    for stop, options in ((3, {"shards": 2}), (6, {"replicated": True})):
        with start(1) as c:
            model = coordinator.torch.host(c, make_net, muon_and_adamw, scheduler, **options)
            rates(c, model, stop, tmp_path)
            found, ours = model.learning_rates(), model.module()

    optimizers = muon_and_adamw(net := make_net())
    schedulers = [*map(halving, optimizers[scheduler is not halving :])]
    for step in range(1, 7):
        net.zero_grad()
        backward(net, step)
        for each in (*optimizers, *schedulers):
            each.step()
    torch.testing.assert_close(ours.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert found == [each.param_groups[0]["lr"] for each in optimizers]


def test_a_model_with_no_optimizer_is_frozen_and_is_saved(start, tmp_path):
    c, net = start(), make_net()
    reference, saves = coordinator.torch.host(c, net, None), c.checkpoints(tmp_path)
    saves.save()
    saves.restore()
    assert not any(each.requires_grad for each in reference.module().parameters())
    assert all(each.requires_grad for each in net.parameters())
    with pytest.raises(RuntimeError, match="optimizer=None"):
        c.schedule(micro_batch, reference).fetch()
    with pytest.raises(ValueError, match="`scheduler` needs an `optimizer`"):
        coordinator.torch.host(c, net, None, halving)


@pytest.mark.anyio
async def test_module_is_a_copy_with_the_current_weights_and_attributes():
    def edit(net, _):
        net[0].bias.data.fill_(2)
        net[0].bias.requires_grad_(False)
        net.note = "edited"

    async with coordinator.open_coordinator(0) as c:
        model = await coordinator.torch.host(c, net := make_net(), muon_and_adamw)
        await model.call(edit)
        (await model.module())[0].bias.data.zero_()
        copy = await model.module()
    assert copy[0].bias.eq(2).all() and not net[0].bias.eq(2).any()
    assert copy.note == "edited" and not copy.training


def test_gradients_flow_through_a_differentiable_evaluation_and_leave_it_alone(start):
    def slope(model):
        with model.evaluate(differentiable=True) as net:
            net(x := torch.ones(4, requires_grad=True)).sum().backward()
            return x.grad, [each.grad for each in net.parameters()]

    c = start()
    model = coordinator.torch.host(c, make_net, muon_and_adamw)
    make_net()(x := torch.ones(4, requires_grad=True)).sum().backward()
    found, own = c.schedule(slope, model).fetch()
    assert torch.equal(found, x.grad) and own == [None] * 4 and model.steps() == 0
    assert len(rates(c, model, 1)) == 1


def warm_then_cosine(optimizer, length):
    parts = (
        schedules.LinearLR(optimizer, total_iters=2),
        schedules.CosineAnnealingLR(optimizer, length),
    )
    return schedules.SequentialLR(optimizer, [*parts], [2])


SCHEDULES = {
    "cosine": schedules.CosineAnnealingLR,
    "lambda": lambda optimizer, length: schedules.LambdaLR(optimizer, lambda at: 1 - at / length),
    "one cycle": lambda optimizer, length: schedules.OneCycleLR(
        optimizer, optimizer.defaults["lr"], length
    ),
    "sequence": warm_then_cosine,
}


def host(c, kind, rate, length, **options):
    def make_scheduler(optimizer):
        return SCHEDULES[kind](optimizer, length)

    return coordinator.torch.host(
        c, make_net, lambda net: SGD(net.parameters(), lr=rate), make_scheduler, **options
    )


@pytest.mark.parametrize("kind", SCHEDULES)
def test_changed_settings_are_named_and_one_line_takes_them(start, tmp_path, kind):
    def resume(stop, *settings, **options):
        with start() as c:
            return rates(c, host(c, kind, *settings, **options), stop, tmp_path)

    def plain(rate, length):
        return plain_rates(lambda optimizer: SCHEDULES[kind](optimizer, length), rate, 9)

    resume(3, 0.1, 10)
    both = "is 0.05 in the script and was 0.1;.* is 20 in the script and was 10"
    with pytest.warns(RuntimeWarning, match=both):
        kept = resume(4, 0.05, 20)
    assert kept == plain(0.1, 20 if kind == "lambda" else 10)[3:4]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert resume(7, 0.05, 20, settings="script") + resume(9, 0.05, 20) == plain(0.05, 20)[4:]


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_rate_set_in_the_body_scales_the_rest_of_the_schedule(start, tmp_path, kind):
    def halve(net, optimizer):
        optimizer.param_groups[0]["lr"] /= 2

    with start() as c:
        rates(c, model := host(c, kind, 0.1, 10), 1)
        model.call(halve)
        found = rates(c, model, 4, tmp_path)
    with start() as c:
        found += rates(c, host(c, kind, 0.1, 10, settings="script"), 8, tmp_path)
    plain = plain_rates(lambda optimizer: SCHEDULES[kind](optimizer, 10), 0.05, 8)
    assert found == pytest.approx(plain[1:])


def test_changed_settings_are_found_in_a_checkpoint_that_does_not_list_them(start, tmp_path):
    def as_in_format_2(self):
        return {key: each for key, each in state(self).items() if key in ("optimizer", "scheduler")}

    state = ScheduledOptimizer.state
    with mock.patch.object(ScheduledOptimizer, "state", as_in_format_2), start() as c:
        rates(c, host(c, "cosine", 0.1, 10), 3, tmp_path)
    with pytest.warns(RuntimeWarning, match="was 0.1;.* was 10"), start() as c:
        rates(c, host(c, "cosine", 0.05, 20), 4, tmp_path)
    found = rates(c := start(), host(c, "cosine", 0.05, 20, settings="script"), 6, tmp_path)
    assert found == plain_rates(lambda each: SCHEDULES["cosine"](each, 20), 0.05, 6)[4:]


def test_a_sum_counts_each_micro_batch_in_full(start):
    def trained(rate, **options):
        c = start()
        model = coordinator.torch.host(
            c, make_net, lambda net: SGD(net.parameters(), rate), **options
        )
        list(c.steps(micro_batch, model, accumulate=2, stop=2))
        return model.state_dict()

    torch.testing.assert_close(trained(0.1, reduction="sum"), trained(0.2), rtol=0, atol=0)


def test_a_plateau_keeps_its_cuts_when_it_takes_new_settings(start, tmp_path):
    def host(c, rate, factor):
        return coordinator.torch.host(
            *(c, make_net, lambda net: SGD(net.parameters(), lr=rate)),
            lambda optimizer: schedules.ReduceLROnPlateau(optimizer, factor=factor, patience=0),
            scheduler_per_step=False,
            settings="script",
        )

    with start() as c:
        model = host(c, 1, 0.5)
        model.step_scheduler(1), model.step_scheduler(2)
        c.checkpoints(tmp_path).save()
    model = host(c := start(), 4, 0.25)
    c.checkpoints(tmp_path).restore()
    assert model.learning_rates() == [2]
    model.step_scheduler(2)
    assert model.learning_rates() == [0.5]
