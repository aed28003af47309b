"""Tiny models, built from a config, and what it takes to train them with either Trainer."""

import inspect
import os
import signal

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from coordinator.transformers import Trainer, TrainerMixin

WORDS = 24
TIMINGS = "runtime", "per_second", "preparation_time"


def with_mixin(kind):
    """A subclass's own methods come before the mixin's, and a library's after them."""
    if kind.__module__.startswith("tests."):
        return type(kind.__name__, (kind, Trainer), {})
    return type(kind.__name__, (TrainerMixin, kind), {})


class On(transformers.TrainerCallback):
    """Calls `action` at an event, with what it names of `step`, `model`, `optimizer` and so on."""

    def __init__(self, event, action, steps=None):
        def hook(args, state, control, **others):
            known = others | {"args": args, "control": control, "step": state.global_step}
            if steps is None or state.global_step in steps:
                action(**{name: known[name] for name in inspect.signature(action).parameters})

        setattr(self, event, hook)


def tokenizer():
    words = ["<pad>", "<eos>", *map(str, range(2, WORDS))]
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=names, **special
    )


def rows(count, seed=0):
    """They differ in length, so a loss that is not weighted by tokens comes out differently."""
    rng = np.random.default_rng(seed)
    return [
        {"input_ids": rng.integers(2, WORDS, rng.integers(3, 12)).tolist()} for _ in range(count)
    ]


def gpt2(dropout=0.0, kind=transformers.GPT2LMHeadModel):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    return kind(
        transformers.GPT2Config(**sizes, **dropouts, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    )


def llama(seed=0, kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(seed)
    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    return kind(kind.config_class(**sizes | options, pad_token_id=0, eos_token_id=1))


def arguments(folder, kind=transformers.TrainingArguments, **options):
    """An epoch of 19 rows has three whole steps, and then one with a short batch and no other."""
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "per_device_eval_batch_size": 3,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **defaults | options)


def language_job(folder, dropout=0.0, **options):
    return {
        "model": gpt2(dropout),
        "args": arguments(folder, **options),
        "train_dataset": rows(19),
        "eval_dataset": rows(8, seed=1),
        "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
    }


def short_job(folder, model=None, **options):
    """Adam's wider epsilon keeps it from magnifying the rounding in a gradient that should be 0."""
    options = {"max_steps": 5, "adam_epsilon": 1e-4, "save_strategy": "no"} | options
    return language_job(folder, **options) | {"model": model or llama()}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(rows(self.count))


def kill_the_replica(c):
    (pid,) = (each.pid for each in c.statistics().servers if each.state == "replica")
    os.kill(pid, signal.SIGKILL)


def logs(trainer):
    history = trainer.state.log_history
    return [{key: each[key] for key in each if not key.endswith(TIMINGS)} for each in history]


def assert_alike(ours, stock, tolerance=1e-4):
    assert len(logs(stock)) > 1
    for mine, theirs in zip(logs(ours), logs(stock), strict=True):
        assert mine == pytest.approx(theirs, rel=tolerance, abs=1e-7), (mine, theirs)
    weights = ours.model.state_dict(), stock.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=10 * tolerance)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
