"""The workers' device. PyTorch's `lazy` one, which any CPU has, stands in for a GPU."""

import functools
import os

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

import coordinator  # noqa: E402
from coordinator.transformers import Trainer, TrainingArguments  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import On, assert_alike, short_job  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@functools.cache
def start_lazy_device():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(scope="module")
def on_device():
    options = {"setup": lambda _: start_lazy_device(), "server_setup": start_lazy_device}
    options |= {"env": {"ACCELERATE_TORCH_DEVICE": "lazy"}, "preload": ["coordinator.transformers"]}
    with coordinator.Coordinator(1, threads_per_worker=1, **options) as c:
        yield c


class Net(torch.nn.Sequential):
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))

    def forward(self, x, labels=None):
        return {"logits": super().forward(x)}


class Weighted(transformers.Trainer):
    """Its class weights and its teacher are put where the model is, as a script on a GPU does."""

    def __init__(self, **options):
        super().__init__(**options)
        self.weights = torch.tensor([1.0, 2.0, 3.0]).to(self.args.device)
        self.teacher = Net(seed=1).to(self.accelerator.device)
        self.seen = set()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["x"])["logits"]
        loss = (logits.softmax(-1) * self.weights - self.teacher(inputs["x"])["logits"]).square()
        self.seen |= {logits.device.type, self.args.device.type, self.accelerator.device.type}
        self.tf32 = torch.backends.fp32_precision
        return (loss.mean(), {"logits": logits}) if return_outputs else loss.mean()


def job_of(folder, **options):
    rows = torch.randn(18, 4, generator=torch.Generator().manual_seed(0))
    data = [{"x": each, "labels": 0} for each in rows]
    options = {"optim": "adamw_torch", "use_cpu": False, "max_steps": 4} | options
    args = jobs.arguments(folder, TrainingArguments, eval_strategy="epoch", **options)
    return {"model": Net(), "args": args, "train_dataset": data, "eval_dataset": data[:5]}


def test_all_that_a_batch_uses_is_on_the_workers_device(on_device, tmp_path):
    def train(kind, resumed=None, **options):
        def change(optimizer):
            trainer.weights.mul_(2)
            trainer.teacher[0].bias.data.add_(1)
            next(iter(optimizer.state.values()))["exp_avg"].zero_()

        callbacks = [On("on_step_end", change, [3])]
        trainer = kind(
            **job_of(tmp_path / kind.__name__, save_steps=2), callbacks=callbacks, **options
        )
        trainer.train(resumed)
        return trainer

    stock, kind = train(Weighted), jobs.with_mixin(Weighted)
    assert_alike(ours := train(kind, coordinator=on_device), stock)
    assert ours.seen == {"lazy"}
    resumed = train(kind, str(tmp_path / "Weighted/checkpoint-2"), coordinator=on_device)
    jobs.assert_same_weights(resumed, ours)


def test_a_script_without_a_gpu_asks_for_bf16_and_tf32(on_device, tmp_path):
    args = job_of(tmp_path, bf16=True, tf32=True)["args"]
    assert (args.bf16, args.tf32, args.use_cpu, args.mixed_precision) == (True, True, False, "bf16")
    # The stand-in has no autocast. Compiling turns TF32 on by itself.
    for options, expected in (({"tf32": True}, "tf32"), ({"tf32": False}, "ieee"), ({}, "tf32")):
        job = job_of(tmp_path, max_steps=1, **options)
        trainer = jobs.with_mixin(Weighted)(**job, coordinator=on_device)
        trainer.args.torch_compile = not options
        trainer.train()
        assert trainer.tf32 == expected, options


def test_a_model_that_was_loaded_on_a_device_leaves_it_to_the_workers(on_device, tmp_path):
    start_lazy_device()
    job = job_of(tmp_path, max_steps=1, bf16_full_eval=True)
    job["model"].to("lazy").hf_device_map = {"": "lazy"}
    (trainer := jobs.with_mixin(Weighted)(**job, coordinator=on_device)).train()
    assert {each.device.type for each in trainer.model.parameters()} == {"cpu"}
    assert trainer.seen == {"lazy"}


def test_a_model_that_is_spread_over_several_gpus_is_refused(tmp_path):
    (job := short_job(tmp_path))["model"].hf_device_map = {"model": 0, "lm_head": 1}
    with pytest.raises(ValueError, match=r"`device_map` spreads it over \['0', '1'\]"):
        Trainer(**job)


def test_a_worker_compiles_once_under_bf16(c, tmp_path):
    class Counting(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = model(inputs["x"])["logits"].square().mean()
            self.compiled.append(
                (os.getpid(), torch._dynamo.utils.counters["stats"]["unique_graphs"])
            )
            return loss

    options = {"bf16": True, "use_cpu": True, "torch_compile_backend": "eager"}
    trainer = Counting(**job_of(tmp_path, **options), coordinator=c)
    trainer.compiled, trainer.args.eval_strategy = [], "no"
    trainer.train()
    counts = dict(trainer.compiled)
    assert len(trainer.compiled) == 12 and set(trainer.compiled) == set(counts.items())
    assert all(counts.values())


def test_dispatched_batches_are_the_same_batches(both):
    assert_alike(*both(lambda at: short_job(at, accelerator_config={"dispatch_batches": True})))
