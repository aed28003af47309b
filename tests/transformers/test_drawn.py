"""Jobs with callbacks and subclasses that are drawn from a seed. Each matches, or is refused."""

import copy
import io
import math
import random
import re
import warnings
from collections import defaultdict

import pytest

transformers = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402

from coordinator.transformers import Trainer  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import On  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SEEDS = [*range(25), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(25, 300))]
BETWEEN_STEPS = "on_step_begin", "on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end"
WITHIN_A_STEP = "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step"


def head(it):
    return it.model.lm_head.weight


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def moments(it):
    return [each["exp_avg"] for each in it.optimizer.state.values()]


def in_place(change):
    def action(it):
        with torch.no_grad():
            change(it)

    return action


def given_as_data(it):
    (holder := torch.zeros(())).data = head(it)
    return holder.abs().sum()


# Each is given the trainer, and its result is compared.
READS = [
    lambda it: head(it).norm(),
    lambda it: head(it).data.abs().sum(),
    lambda it: head(it).tolist()[3][2],
    lambda it: head(it).detach().numpy().std(),
    lambda it: torch.tensor(head(it)).norm(),
    lambda it: torch.nn.Parameter(head(it)).norm(),
    lambda it: torch.cat([each.flatten() for each in it.model.parameters()]).norm(),
    lambda it: copy.deepcopy(it.model).lm_head.weight.norm(),
    lambda it: reloaded(head(it)).norm(),
    lambda it: safetensors.torch.load(safetensors.torch.save({"w": head(it)}))["w"].norm(),
    lambda it: it.model(torch.arange(2, 8)[None]).logits.norm(),
    lambda it: (
        it.kept["lm_head.weight"].norm() if it.kept else it.kept.update(it.model.state_dict())
    ),
    lambda it: sum(each.norm() for each in moments(it)),
    lambda it: len(reloaded(it.optimizer.state_dict())["state"]),
    lambda it: it.optimizer.param_groups[0]["lr"],
    lambda it: head(it).grad is None,
    lambda it: it.count + len(it.losses) + sum(map(len, it.by_parity.values())),
    lambda it: it.meter.total + it.average.item() + getattr(it, "last", 0),
    given_as_data,
]
CHANGES = [
    in_place(lambda it: head(it).mul_(0.9)),
    in_place(lambda it: head(it).__setitem__(2, 0.5)),
    in_place(lambda it: torch._foreach_mul_([*it.model.parameters()], 0.95)),
    in_place(lambda it: torch.mul(head(it), 1.1, out=head(it))),
    lambda it: setattr(head(it), "data", head(it).data.flip(0)),
    lambda it: torch.nn.init.constant_(it.model.model.norm.weight, 0.8),
    lambda it: head(it).requires_grad_(not head(it).requires_grad),
    lambda it: it.model.load_state_dict(jobs.llama(seed=2).state_dict()),
    lambda it: [each.mul_(0.5) for each in it.kept.values()],
    lambda it: it.teacher.load_state_dict(it.model.state_dict()),
    lambda it: setattr(it, "teacher", copy.deepcopy(it.model)),
    lambda it: it.model.model.rotary_emb.inv_freq.mul_(1.5),
    lambda it: setattr(it.model.model.layers[0].self_attn, "scaling", 1.0),
    lambda it: setattr(it.model.config, "_attn_implementation", "eager"),
    lambda it: it.hooks.append(it.model.model.norm.register_forward_hook(lambda *a: a[2] * 0.9)),
    lambda it: it.hooks and it.hooks.pop().remove(),
    lambda it: [each.neg_() for each in moments(it)],
    lambda it: it.optimizer.load_state_dict(it.optimizer.state_dict() | {"state": {}}),
    lambda it: it.optimizer.param_groups[0].update(weight_decay=2.0, betas=(0.5, 0.9)),
    lambda it: setattr(it.args, "max_grad_norm", it.args.max_grad_norm / 2),
    lambda it: setattr(it, "label_smoother", transformers.trainer_pt_utils.LabelSmoother(0.3)),
    lambda it: it.settings["nested"].append(it.settings["nested"][-1] * 1.2),
    lambda it: setattr(type(it), "factor", it.factor * 0.9),
    lambda it: vars(it).update(count=0, losses=[]),
    lambda it: setattr(it.control, "should_evaluate", True),
    lambda it: setattr(it.control, "should_epoch_stop", True),
]
# Each is given the trainer, a batch and its loss, and may return a factor for that loss.
IN_BATCHES = [
    lambda it, batch, loss: setattr(it, "count", it.count + batch["input_ids"].numel()),
    lambda it, batch, loss: it.losses.append(loss.item()),
    lambda it, batch, loss: it.by_parity[it.state.global_step % 2].append(loss.detach()),
    lambda it, batch, loss: setattr(it, "last", loss.item()),
    lambda it, batch, loss: setattr(it.meter, "total", it.meter.total + loss.item()),
    lambda it, batch, loss: it.average.lerp_(loss.detach(), 0.5) * 0 + 1,
    lambda it, batch, loss: it.log({"seen": it.count + 1}),
    lambda it, batch, loss: 1 + math.sin(it.count) / 2,
    lambda it, batch, loss: 1 + len(it.losses) % 2,
    lambda it, batch, loss: 1 + it.average.item() / 9,
    lambda it, batch, loss: 2 if isinstance(getattr(it, "last", None), float) else 1,
    lambda it, batch, loss: it.factor * it.settings["nested"][-1],
    lambda it, batch, loss: 1 + it.accelerator.sync_gradients * it.model.training,
    lambda it, batch, loss: 1 + it.teacher(batch["input_ids"]).logits.detach().std(),
]


class Meter:
    total = 0.0


def drawn_trainer(seed, folder, base, **options):
    draw = random.Random(seed)
    in_batches = draw.sample(IN_BATCHES, draw.randint(0, 5))

    class Drawn(base):
        factor = 1.0

        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, dict(inputs), True, **options)
            for action in in_batches:
                loss = loss if (factor := action(self, inputs, loss)) is None else loss * factor
            return (loss, outputs) if return_outputs else loss

    settings = {"gradient_accumulation_steps": draw.choice([1, 2, 3]), "adam_epsilon": 1e-3}
    settings |= {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "steps",
        "save_steps": 4,
    }
    it, read, is_risky = Drawn(**jobs.short_job(folder, **settings), **options), [], False
    vars(it).update(count=0, losses=[], by_parity=defaultdict(list), meter=Meter(), kept={})
    vars(it).update(average=torch.zeros(()), settings={"nested": [1.0]}, hooks=[])
    it.teacher = jobs.llama(seed=1).requires_grad_(False)
    for _ in range(draw.randint(2, 6)):
        event = draw.choice(WITHIN_A_STEP if draw.random() < 0.08 else BETWEEN_STEPS)
        is_read, steps = draw.random() < 0.5, draw.sample(range(6), draw.randint(2, 6))
        action = draw.choice(READS if is_read else CHANGES)
        act = (
            (lambda f: lambda: read.append(float(f(it) or 0)))
            if is_read
            else (lambda f: lambda: f(it))
        )
        it.add_callback(On(event, act(action), steps))
        is_risky |= event in WITHIN_A_STEP or action is CHANGES[-1]
    # A batch's `log` brings `on_log` into the step.
    return it, read, is_risky or IN_BATCHES[6] in in_batches


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_job_matches_or_is_refused(c, tmp_path, seed):
    stock, expected, may_refuse = drawn_trainer(seed, tmp_path / "stock", transformers.Trainer)
    with warnings.catch_warnings(action="ignore"):
        try:
            stock.train()
        except RuntimeError as error:  # A batch's `log` has led to a write before `backward`.
            assert may_refuse and "inplace operation" in str(error)
            expected = None
        ours, found, _ = drawn_trainer(seed, tmp_path / "ours", Trainer, coordinator=c)
        try:
            ours.train()
        except (ValueError, RuntimeError) as refusal:  # `load_state_dict` wraps what it meets.
            assert may_refuse and re.search(
                "step hook of the optimizer|`on_step_end`", str(refusal)
            )
            assert not expected or found == pytest.approx(
                expected[: len(found)], rel=1e-3, abs=1e-4
            )
            print("refused:", refusal)
            return
    jobs.assert_alike(ours, stock, 1e-3)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert ours.count == stock.count and ours.losses == pytest.approx(stock.losses, rel=1e-3)
