"""The trainers of TRL and sentence-transformers, and quantized models, beside the stock ones."""

import warnings

import pytest

transformers = pytest.importorskip("transformers")
trl, datasets, peft = (pytest.importorskip(each) for each in ("trl", "datasets", "peft"))

import torch  # noqa: E402

from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import assert_alike, assert_same_weights, with_mixin  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.filterwarnings("error:each batch changes"),
]

TEXTS = [" ".join(map(str, row["input_ids"])) for row in jobs.rows(20)]
PAIRS = [
    {"prompt": f"{at + 2} ", "chosen": TEXTS[at], "rejected": TEXTS[at - 1]} for at in range(20)
]
VERDICTS = [
    {"prompt": each["prompt"], "completion": each["chosen"], "label": at % 3 > 0}
    for at, each in enumerate(PAIRS)
]


def job_of(config, rows, folder, model=None, **options):
    options = {"max_steps": 5, "adam_epsilon": 1e-4, "save_strategy": "no"} | options
    options = {"eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2} | options
    return {
        "model": model or jobs.llama(),
        "args": jobs.arguments(folder, config, **options),
        "train_dataset": datasets.Dataset.from_list(rows),
        "eval_dataset": datasets.Dataset.from_list(rows[:6]),
        "processing_class": jobs.tokenizer(),
    }


def sft_job(folder, model=None, **options):
    return job_of(trl.SFTConfig, [{"text": each} for each in TEXTS], folder, model, **options)


@pytest.mark.parametrize("bf16", [False, True])
def test_sft_logs_its_own_metrics(both, bf16):
    ours, stock = both(lambda folder: sft_job(folder, bf16=bf16), stock=trl.SFTTrainer)
    assert_alike(ours, stock, 2e-2 if bf16 else 1e-4)
    assert {"entropy", "mean_token_accuracy", "num_tokens"} <= ours.state.log_history[0].keys()


@pytest.mark.parametrize(
    "options",
    [{"sync_ref_model": True, "ref_model_sync_steps": 2}, {"bf16": True, "learning_rate": 1e-3}],
    ids=["synced", "bf16"],
)
def test_dpo_has_its_reference_model(both, options):
    def make(folder):
        return job_of(trl.DPOConfig, PAIRS, folder, **options) | {"ref_model": jobs.llama(seed=1)}

    assert_alike(*both(make, stock=trl.DPOTrainer), 5e-2 if "bf16" in options else 1e-3)


def test_kto(both):
    def make(folder):
        return job_of(trl.KTOConfig, VERDICTS, folder) | {"ref_model": jobs.llama(seed=1)}

    assert_alike(*both(make, stock=trl.KTOTrainer), 1e-3)


def test_a_reward_model(both):
    def make(folder):
        model = jobs.llama(kind=transformers.LlamaForSequenceClassification, num_labels=1)
        return job_of(trl.RewardConfig, PAIRS, folder, model)

    assert_alike(*both(make, stock=trl.RewardTrainer), 1e-3)


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer", "DistillationTrainer"])
def test_a_trainer_that_keeps_its_samples_is_refused_by_name(name):
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=name):
        with_mixin(getattr(trl, name))(model=jobs.llama())


@pytest.mark.parametrize("bits", [8, 4])
def test_lora_on_a_quantized_model_trains_and_resumes(c, both, tmp_path, bits):
    pytest.importorskip("bitsandbytes")

    def make(folder):
        quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=quantization, device_map="cpu"
        )
        torch.manual_seed(0)
        options = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "no", "bf16": True}
        return sft_job(folder, model, **options) | {"peft_config": peft.LoraConfig(r=2)}

    jobs.llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    ours, stock = both(make, stock=trl.SFTTrainer)
    losses = [[each["loss"] for each in jobs.logs(it) if "loss" in each] for it in (ours, stock)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-2)
    resumed = type(ours)(**make(tmp_path / "resumed"), coordinator=c)
    resumed.train(str(tmp_path / "ours/checkpoint-3"))
    assert_same_weights(resumed, ours)


@pytest.fixture
def sentences(tmp_path):
    st = pytest.importorskip("sentence_transformers")

    def make(folder, loss, **options):
        model = st.SentenceTransformer(str(tmp_path / "base"), device="cpu")
        rows = [
            {"a": a, "b": b, "label": len(a) % 2} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)
        ]
        job = job_of(st.SentenceTransformerTrainingArguments, rows, folder, model, **options)
        return job | {"loss": loss(model), "processing_class": None}

    jobs.llama().model.save_pretrained(tmp_path / "base")
    jobs.tokenizer().save_pretrained(tmp_path / "base")
    return st.SentenceTransformerTrainer, st.sentence_transformer.losses, make


def test_sentence_transformers(both, sentences):
    kind, losses, make = sentences
    ours, stock = both(lambda at: make(at, losses.MultipleNegativesRankingLoss), stock=kind)
    assert_alike(ours, stock, 1e-3)


def test_a_loss_with_weights_of_its_own_trains_and_resumes(c, both, sentences, tmp_path):
    def softmax(model):
        torch.manual_seed(0)
        return losses.SoftmaxLoss(model, 16, 2)

    def job(folder):
        return make(folder, softmax, save_strategy="steps", save_steps=3, max_grad_norm=0.1)

    kind, losses, make = sentences
    ours, stock = both(job, stock=kind)
    assert_alike(ours, stock, 1e-3)
    torch.testing.assert_close(ours.loss.state_dict(), stock.loss.state_dict(), rtol=0, atol=1e-3)
    resumed = type(ours)(**job(tmp_path / "resumed"), coordinator=c)
    resumed.train(str(tmp_path / "ours/checkpoint-3"))
    torch.testing.assert_close(resumed.loss.state_dict(), ours.loss.state_dict(), rtol=0, atol=0)
