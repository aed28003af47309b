"""With dropout off, our Trainer logs and learns what transformers' own does."""

import dataclasses
import threading
from collections import defaultdict

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from coordinator.transformers import Seq2SeqTrainer, Trainer, arguments  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import assert_alike, language_job  # noqa: E402

pytestmark = pytest.mark.timeout(300)
slow = pytest.mark.slow


def test_a_language_model_trains_evaluates_and_saves(both, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "save_total_limit": 2}
    ours, stock = both(lambda folder: language_job(folder, **options))
    assert_alike(ours, stock)
    assert sorted(each.name for each in (tmp_path / "ours").iterdir()) == [
        "checkpoint-6",
        "checkpoint-8",
    ]
    ours.save_model(tmp_path / "out")
    for folder in ("out", "ours/checkpoint-8"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(loaded.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True},
        {"gradient_checkpointing": True},
        {"max_grad_norm": 0, "lr_scheduler_type": "cosine", "adam_beta1": 0.5},
        # Adafactor magnifies the rounding in a sum of gradients that should be 0.
        {"optim": "adafactor", "max_grad_norm": 0, "gradient_accumulation_steps": 1},
        {"optim": "sgd", "max_grad_norm": 0.1, "label_smoothing_factor": 0.1},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
        {"train_sampling_strategy": "group_by_length", "include_num_input_tokens_seen": "all"},
        {"dataloader_num_workers": 2, "dataloader_drop_last": True, "data_seed": 7},
        {"max_steps": 6, "eval_on_start": True, "eval_accumulation_steps": 1},
        {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 2},
    ],
    ids=lambda options: " ".join(options),
)
def test_an_argument_is_honoured(both, options):
    ours, stock = both(lambda folder: language_job(folder, eval_strategy="epoch", **options))
    assert_alike(ours, stock, 3e-3 if "bf16" in options else 1e-4)


@slow
def test_bf16_runs_under_autocast_and_neftune_adds_its_noise(c, tmp_path):
    def first_loss(**options):
        trainer = Trainer(**language_job(tmp_path, max_steps=1, **options), coordinator=c)
        return trainer.train().training_loss

    assert (
        len({first_loss(), first_loss(), first_loss(bf16=True), first_loss(neftune_noise_alpha=5)})
        == 3
    )


@slow
def test_a_stream_that_ends_starts_again(both):
    def make(folder):
        job = language_job(folder, max_steps=5, eval_strategy="steps", eval_steps=2)
        return job | {"train_dataset": jobs.Stream(12), "eval_dataset": jobs.Stream(7)}

    assert_alike(*both(make))


@slow
def test_lora_trains_and_its_best_adapter_is_loaded_at_the_end(both):
    peft = pytest.importorskip("peft")

    def make(folder):
        job = language_job(
            folder,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            greater_is_better=True,
            gradient_checkpointing=True,
        )
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        return job | {"model": peft.get_peft_model(job["model"], config)}

    assert_alike(*both(make))


def accuracy(found):
    return {
        "accuracy": np.mean(found.predictions == found.label_ids),
        "count": len(found.label_ids),
    }


def classifier_job(folder, **options):
    def labelled(rows):
        return [row | {"label": row["input_ids"][0] % 2} for row in rows]

    return {
        "model": jobs.gpt2(kind=transformers.GPT2ForSequenceClassification),
        "args": jobs.arguments(folder, **options),
        "train_dataset": labelled(jobs.rows(19)),
        "eval_dataset": {"a": labelled(jobs.rows(40, 1)), "b": labelled(jobs.rows(2, 2))},
        "processing_class": jobs.tokenizer(),
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
    }


def test_a_classifier_stops_early_and_predicts_each_sample_once_and_in_order(both):
    def make(folder):
        job = classifier_job(
            folder,
            eval_strategy="epoch",
            save_strategy="epoch",
            num_train_epochs=9,
            load_best_model_at_end=True,
            metric_for_best_model="a_loss",
        )
        return job | {"callbacks": [transformers.EarlyStoppingCallback(1)]}

    ours, stock = both(make)
    assert_alike(ours, stock)
    assert ours.state.best_global_step < ours.state.global_step < ours.state.max_steps
    mine, theirs = (each.predict(each.eval_dataset["a"]) for each in (ours, stock))
    assert mine.predictions.tolist() == theirs.predictions.tolist()
    assert mine.label_ids.tolist() == [row["label"] for row in ours.eval_dataset["a"]]


@slow
def test_metrics_by_the_batch_are_told_which_is_the_last(c, tmp_path):
    def count(found, compute_result):
        calls.append((len(found.label_ids), compute_result))
        return {}

    job, calls = classifier_job(tmp_path, batch_eval_metrics=True), []
    Trainer(**job | {"compute_metrics": count}, coordinator=c).evaluate(job["eval_dataset"]["a"])
    assert calls == [(3, False)] * 13 + [(1, True)]


@slow
def test_a_subclasss_own_loss_and_step_run_on_the_workers_and_its_notes_come_back(both):
    class Own(transformers.Trainer):
        def __init__(self, **options):
            super().__init__(**options)
            self.tokens, self.seen, self.lock = 0, defaultdict(list), threading.Lock()

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.tokens += inputs["input_ids"].numel()
            self.seen["first"].append(inputs["input_ids"][0, 0].item())
            self.last_step = self.state.global_step
            return model(**inputs).logits.square().mean() + self.model.lm_head.weight.abs().mean()

        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    ours, stock = both(language_job, type("Own", (Own, Trainer), {}), Own)
    assert_alike(ours, stock)
    assert (ours.tokens, ours.seen, ours.last_step) == (stock.tokens, stock.seen, stock.last_step)


@slow
def test_a_callback_sees_the_current_weights_and_its_changes_count(both):
    class Meddler(transformers.TrainerCallback):
        def __init__(self):
            self.sums = []

        def on_step_end(self, args, state, control, model, optimizer, **_):
            self.sums.append(model.lm_head.weight.sum().item())
            if state.global_step == 2:
                model.transformer.wpe.weight.requires_grad_(False).data.mul_(2)
                model.transformer.ln_f.eps = 0.1
                optimizer.param_groups[0]["weight_decay"] = 1

    ours, stock = both(lambda folder: language_job(folder) | {"callbacks": [Meddler()]})
    assert_alike(ours, stock)
    mine, theirs = (each.pop_callback(Meddler).sums for each in (ours, stock))
    assert mine == pytest.approx(theirs, abs=1e-3)


@slow
def test_a_given_optimizer_keeps_its_hooks_and_a_second_train_goes_on(both):
    def make(folder):
        job = language_job(folder)
        frozen = job["model"].transformer.wpe.weight.requires_grad_(False)
        optimizer = torch.optim.SGD(job["model"].parameters(), 0.1, momentum=0.9)
        optimizer.register_step_post_hook(lambda *_: frozen.data.mul_(0.9))
        return job | {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))}

    ours, stock = both(make)
    ours.train(), stock.train()
    assert_alike(ours, stock)


@slow
def test_tensorboard_and_the_progress_bar_get_every_step(c, tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    job = language_job(tmp_path, report_to="tensorboard", disable_tqdm=False)
    Trainer(**job, coordinator=c).train()
    (file,) = tmp_path.rglob("events.out.*")
    losses = events.EventAccumulator(str(file)).Reload().Scalars("train/loss")
    assert [each.step for each in losses] == [*range(1, 9)] and "8/8" in capsys.readouterr().err


@slow
def test_seq2seq_generates_on_the_workers(both):
    def make(folder):
        torch.manual_seed(0)
        sizes = {"vocab_size": jobs.WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
        config = transformers.T5Config(
            **sizes, num_heads=2, dropout_rate=0, decoder_start_token_id=0
        )
        pairs = [row | {"labels": row["input_ids"][::-1]} for row in jobs.rows(19)]
        options = {
            "predict_with_generate": True,
            "generation_max_length": 12,
            "eval_strategy": "epoch",
        }
        return {
            "model": transformers.T5ForConditionalGeneration(config),
            "args": jobs.arguments(folder, transformers.Seq2SeqTrainingArguments, **options),
            "train_dataset": pairs,
            "eval_dataset": pairs[:7],
            "data_collator": transformers.DataCollatorForSeq2Seq(jobs.tokenizer()),
            "compute_metrics": lambda found: {"sum": found.predictions.sum()},
        }

    ours, stock = both(make, Seq2SeqTrainer, transformers.Seq2SeqTrainer)
    assert_alike(ours, stock)
    mine, theirs = (
        each.predict(each.eval_dataset, num_beams=2, max_length=14) for each in (ours, stock)
    )
    assert mine.predictions.tolist() == theirs.predictions.tolist()


@slow
def test_it_runs_in_one_process_for_a_debugger(start, tmp_path):
    (stock := transformers.Trainer(**language_job(tmp_path, eval_strategy="epoch"))).train()
    (ours := Trainer(**language_job(tmp_path, eval_strategy="epoch"), coordinator=start(0))).train()
    assert_alike(ours, stock)


@slow
def test_idle_workers_are_pointed_out(c, tmp_path):
    job = language_job(tmp_path, gradient_accumulation_steps=1, max_steps=1)
    with pytest.warns(RuntimeWarning, match="1 of the 2 workers are idle"):
        Trainer(**job, coordinator=c).train()


def test_every_field_of_the_arguments_has_been_decided_on():
    decided = [*arguments.HONOURED.split(), *arguments.NO_BEARING.split(), *arguments.REFUSED]
    fields = dataclasses.fields(transformers.Seq2SeqTrainingArguments)
    assert len(decided) == len(set(decided))
    assert not {each.name for each in fields if each.init} - set(decided)


@pytest.mark.parametrize("name", [*arguments.REFUSED, "optim"])
def test_a_field_is_refused_by_name(name, tmp_path):
    job = language_job(tmp_path)
    setattr(job["args"], name, {"optim": "lomo", "skip_memory_metrics": False}.get(name, True))
    with pytest.raises(ValueError, match=f"does not take `{name}="):
        Trainer(**job)


def test_an_accelerator_that_divides_the_loss_does_so_on_the_workers(both):
    """The Trainer of transformers 5.3 leaves it so."""

    class Dividing(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.gradient_accumulation_steps = 3

    assert_alike(*both(jobs.short_job, stock=Dividing))
