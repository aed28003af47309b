"""A step's batches leave the trainer as they would one after another, or are refused."""

import itertools
import random
import warnings
from collections import defaultdict

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from coordinator.transformers import Trainer  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import On, assert_alike, short_job  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def doing(action, **attributes):
    """A Trainer whose every loss goes through `action(trainer, loss)`."""

    class Own(transformers.Trainer):
        def __init__(self, **options):
            super().__init__(**options)
            vars(self).update({name: make() for name, make in attributes.items()})

        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            loss = loss if (changed := action(self, loss)) is None else changed
            return (loss, outputs) if return_outputs else loss

    return Own


def evaluating(folder):
    return short_job(folder, eval_strategy="steps", eval_steps=2)


def test_only_a_steps_last_batch_syncs_and_its_sum_is_the_whole(both):
    def add(self, loss):
        self.running += loss.item()
        self.by_step[self.state.global_step].append(self.running)
        if self.accelerator.sync_gradients:
            self.log({"sum": self.running})
            self.running = 0.0

    kind = doing(add, running=float, by_step=lambda: defaultdict(list))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "each batch changes")
        ours, stock = both(short_job, stock=kind)
    assert_alike(ours, stock)
    assert ours.by_step[4] == pytest.approx(stock.by_step[4], rel=1e-4)


class Meter:
    total = 0.0

    def add(self, value):
        self.total += value
        return self.total


def count(self, loss):
    self.calls += 1
    return loss / (1 + self.calls % 3)


def remember(self, loss):
    before, self.last = getattr(self, "last", None), loss.item()
    return loss if before is None else loss * before


def keep_in_the_model(self, loss):
    self.model.calls = getattr(self.model, "calls", 0) + 1
    self.model.model.rotary_emb.inv_freq.data.mul_(1.1)
    return loss * self.model.calls


DEPENDENT = {
    "a count": doing(count, calls=int),
    "the last loss": doing(remember),
    "an object": doing(lambda self, loss: loss * self.meter.add(0.1), meter=Meter),
    "a list": doing(lambda self, loss: self.seen.append(1) or loss / len(self.seen), seen=list),
    "a generator": doing(lambda self, loss: loss * self.rng.random(), rng=lambda: random.Random(0)),
    "the model": doing(keep_in_the_model),
}


@pytest.mark.parametrize("what", DEPENDENT)
def test_a_batch_finds_what_the_one_before_has_left(both, what):
    with pytest.warns(RuntimeWarning, match="batches run twice"):
        assert_alike(*both(evaluating, stock=DEPENDENT[what]))


def test_what_is_made_once_or_left_for_the_loss_lets_batches_run_at_once(both):
    def use(self, loss):
        if self.weights is None:
            self.weights = torch.full((16,), loss.item())
        return loss + (self.features["norm"] * self.weights).square().mean()

    class Hooked(doing(use, weights=lambda: None, features=dict)):
        def train(self):
            features = self.features
            self.model.model.norm.register_forward_hook(lambda *seen: features.update(norm=seen[2]))
            return super().train()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "each batch changes")
        assert_alike(*both(short_job, stock=Hooked))


def test_a_batch_may_freeze_a_parameter_for_good(both):
    def freeze(self, loss):
        if self.state.global_step == 2 and self.accelerator.sync_gradients:
            self.model.model.norm.weight.requires_grad_(False)

    ours, stock = both(short_job, stock=doing(freeze))
    assert_alike(ours, stock)
    assert not ours.model.model.norm.weight.requires_grad


def test_a_batch_may_stop_the_training_or_have_no_gradient(both):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if self.accelerator.sync_gradients:
                self.control.should_training_stop = self.state.global_step == 2
                return torch.tensor(0.0)
            return super().training_step(model, inputs, num_items_in_batch)

    assert_alike(*both(short_job, stock=Own))


class Clipping(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        return loss


def test_a_step_of_one_batch_may_change_its_gradients(both):
    with pytest.warns(RuntimeWarning, match="idle"):
        assert_alike(*both(lambda at: short_job(at, gradient_accumulation_steps=1), stock=Clipping))


def make_a_parameter(self, loss):
    self.model.extra = torch.nn.Parameter(torch.ones(1))


def clamp(self, loss):
    self.model.lm_head.weight.data.clamp_(-0.1, 0.1)


REFUSED = {
    "an iterator": (doing(lambda self, loss: loss * next(self.n), n=itertools.count), "type count"),
    "a new parameter": (doing(make_a_parameter), "has made a parameter"),
    "a parameter's elements": (doing(clamp), "has changed a parameter"),
    "the gradients": (Clipping, "uses a parameter's `grad`"),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_a_batch_cannot_leave_is_refused_before_the_first_step(c, tmp_path, what):
    kind, complaint = REFUSED[what]
    trainer = jobs.with_mixin(kind)(**short_job(tmp_path, warmup_steps=0), coordinator=c)
    with pytest.raises(ValueError, match=complaint):
        trainer.train()
    torch.testing.assert_close(trainer.model.lm_head.weight, jobs.llama().lm_head.weight)


def test_a_second_model_that_a_callback_would_step_is_refused(c, tmp_path):
    step = On("on_step_end", lambda: torch.optim.SGD(trainer.critic.parameters()).step())
    trainer = Trainer(**short_job(tmp_path), callbacks=[step], coordinator=c)
    trainer.critic = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="the gradients are on the servers"):
        trainer.train()


def test_a_trained_parameter_whose_gradients_would_pile_up_is_refused(c, tmp_path):
    kind = doing(lambda self, loss: loss * self.scale, scale=lambda: scale)
    job, scale = short_job(tmp_path), torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*job["model"].parameters(), scale], 0.1)
    trainer = jobs.with_mixin(kind)(**job, optimizers=(optimizer, None), coordinator=c)
    with pytest.raises(ValueError, match="Make it part of the model"):
        trainer.train()
    assert trainer.state.global_step == 1
