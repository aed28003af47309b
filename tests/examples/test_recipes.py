"""Each recipe ends with a calm run's weights, though its workers and its script are killed."""

import os
import re
import sys

import pytest

from tests.hosts import TOKEN
from tests.storms import run_in_a_storm
from tests.support import ROOT, run

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def command(name, *arguments):
    return [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def calm_and_stormy(tmp_path):
    """Runs a recipe twice, and returns the calm run's output once both have the same weights."""

    def compare(name, output, lines):
        calm, stormy = tmp_path / "calm", tmp_path / "stormy"
        calm.mkdir(), stormy.mkdir()
        shown = run(*command(name), cwd=calm)
        resumed = run_in_a_storm(command(name), stormy, r"step \d", lines)
        assert resumed.splitlines()[0] != shown.splitlines()[0]
        assert (calm / output).read_bytes() == (stormy / output).read_bytes()
        return shown

    return compare


@pytest.mark.release
def test_early_stopping_exports_the_best_weights_and_then_trains_no_further(
    calm_and_stormy, tmp_path
):
    pytest.importorskip("transformers")
    *steps, verdict = calm_and_stormy("early_stopping", "out/model.safetensors", 1).splitlines()
    losses = [float(line.split()[-1]) for line in steps]
    assert min(losses) == losses[-3] < losses[0] and f"{min(losses):.3f}" in verdict
    assert run(*command("early_stopping"), cwd=tmp_path / "stormy").splitlines() == [verdict]


def test_an_ema_teacher_matches_a_plain_loop(calm_and_stormy, tmp_path):
    from examples import ema_teacher as recipe

    calm_and_stormy("ema_teacher", "out.pt", 60)
    torch.manual_seed(0)
    optimizer = recipe.make_optimizer(net := recipe.make_net())
    for step in range(1, recipe.STEPS + 1):
        optimizer.zero_grad()
        for rank in range(2):
            (recipe.loss_of(net, step, rank) / 2).backward()
        optimizer.step()
    assert_same(torch.load(tmp_path / "calm/out.pt"), net.state_dict())


def test_a_gan_matches_a_plain_loop(calm_and_stormy, tmp_path):
    from examples import gan as recipe

    calm_and_stormy("gan", "out.pt", 60)
    forge, judge = nets = recipe.make_nets()
    optimizers, softplus = [*map(recipe.make_optimizer, nets)], recipe.softplus
    for step in range(1, recipe.STEPS + 1):
        optimizers[step % 2].zero_grad()
        for noise, real in (recipe.draw(step, rank) for rank in range(2)):
            if step % 2:
                loss = softplus(judge(forge(noise).detach())) + softplus(-judge(real))
            else:
                loss = softplus(-judge(forge(noise)))
            (loss.mean() / 2).backward()
        optimizers[step % 2].step()
    assert_same(torch.load(tmp_path / "calm/out.pt"), [net.state_dict() for net in nets])
    assert torch.dist(forge(torch.randn(999, 2)).mean(0), recipe.CENTRE) < 0.7


@pytest.mark.release
def test_grpo_gets_past_a_reward_that_hangs(calm_and_stormy):
    pytest.importorskip("transformers")
    assert re.search(r"skipped \[\d", calm_and_stormy("grpo", "out/model.safetensors", 2))


@pytest.mark.release
def test_the_same_hosts_serve_each_trial_of_a_sweep(launch, port, tmp_path):
    calm, stormy, address = tmp_path / "calm", tmp_path / "stormy", f"127.0.0.1:{port}"
    calm.mkdir(), stormy.mkdir()
    shown = run(*command("sweep"), cwd=calm)
    hosts = [launch("worker", f"--connect={address}", "--workers=1", "--stay") for _ in range(2)]
    resumed = run_in_a_storm(
        *(command("sweep", address), stormy, r"step \d", 80),
        env=os.environ | {"COORDINATOR_TOKEN": TOKEN},
    )
    assert resumed.splitlines()[-1] == shown.splitlines()[-1]
    assert (calm / "out.pt").read_bytes() == (stormy / "out.pt").read_bytes()
    assert [host.process.poll() for host in hosts] == [None, None]
