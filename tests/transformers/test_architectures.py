"""Tiny models of widely used architectures, under both Trainers, and resumed."""

import copy

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from coordinator.transformers import Trainer  # noqa: E402
from tests.transformers import jobs  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.filterwarnings("error:each batch changes"),
]

WORDS, IMAGE_TOKEN = 32, 31
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ENCODER = LAYERS | {"vocab_size": WORDS, "pad_token_id": 0, "max_position_embeddings": 32}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 1}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
IMAGES = LAYERS | {"image_size": 8, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
WAVES = LAYERS | {
    "conv_dim": (8, 8),
    "conv_stride": (4, 4),
    "conv_kernel": (4, 4),
    "vocab_size": WORDS,
}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0}
BOTH_SIDES = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
BOTH_SIDES |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


def tokens(count=6):
    return torch.randint(3, IMAGE_TOKEN, (count,))


def text():
    return {"input_ids": (ids := tokens()), "labels": ids}


def labelled_text():
    return {"input_ids": tokens(), "labels": int(torch.randint(2, ()))}


def text_pair():
    return {"input_ids": tokens(), "labels": tokens(4)}


def question():
    return {"input_ids": tokens(), "start_positions": 1, "end_positions": 3}


def image():
    return {"pixel_values": torch.randn(3, 8, 8), "labels": int(torch.randint(2, ()))}


def large_image():
    return image() | {"pixel_values": torch.randn(3, 32, 32)}


def wave():
    return {"input_values": torch.randn(160), "labels": tokens(3)}


def labelled_wave():
    return wave() | {"labels": int(torch.randint(2, ()))}


def spectrogram():
    return {"input_features": torch.randn(4, 16), "labels": tokens(4)}


def caption():
    return {"input_ids": tokens(), "pixel_values": torch.randn(3, 8, 8), "return_loss": True}


def image_in_text():
    ids = torch.cat([torch.full((4,), IMAGE_TOKEN), tokens()])
    return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(3, 8, 8)}


def patches_in_text():
    ids = torch.cat([torch.tensor([2, IMAGE_TOKEN]), tokens()])
    patches = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([1, 2, 2])}
    return {
        "input_ids": ids,
        "labels": ids,
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        **patches,
    }


def collate(rows):
    batch = transformers.default_data_collator(rows)
    if "image_grid_thw" in batch:
        batch["pixel_values"] = batch["pixel_values"].flatten(0, 1)
    return batch | ({"return_loss": True} if "return_loss" in batch else {})


# fmt: off
ARCHITECTURES = {
    # Text
    "GPT2LMHeadModel": (ENCODER, text),
    "LlamaForCausalLM": (DECODER, text),
    "MistralForCausalLM": (DECODER, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Gemma3ForCausalLM": (DECODER, text),
    "Phi3ForCausalLM": (DECODER, text),
    "GPTNeoXForCausalLM": (ENCODER, text),
    "OPTForCausalLM": (ENCODER | {"ffn_dim": 16, "word_embed_proj_dim": 16}, text),
    "MambaForCausalLM": ({"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1}, text),
    "BertForMaskedLM": (ENCODER, text),
    "RobertaForQuestionAnswering": (ENCODER, question),
    "DistilBertForSequenceClassification": (ENCODER | {"hidden_dim": 16}, labelled_text),
    "DebertaV2ForSequenceClassification": (ENCODER | {"pooler_hidden_size": 16}, labelled_text),
    "ModernBertForSequenceClassification": (ENCODER, labelled_text),
    "T5ForConditionalGeneration": ({"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}, text_pair),  # noqa: E501
    "BartForConditionalGeneration": (BOTH_SIDES | {"max_position_embeddings": 32}, text_pair),
    # Mixtures of experts
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4}, text),
    "Qwen3MoeForCausalLM": (EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}, text),
    "OlmoeForCausalLM": (EXPERTS | {"num_experts": 4}, text),
    "GptOssForCausalLM": (EXPERTS | {"num_local_experts": 4}, text),
    # Vision
    "ViTForImageClassification": (IMAGES, image),
    "Dinov2ForImageClassification": (IMAGES, image),
    "SwinForImageClassification": ({"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}, image),  # noqa: E501
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8}, large_image),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, large_image),
    # Speech
    "Wav2Vec2ForCTC": (WAVES, wave),
    "HubertForSequenceClassification": (WAVES | {"classifier_proj_size": 8}, labelled_wave),
    "WhisperForConditionalGeneration": (BOTH_SIDES | {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 8, "bos_token_id": 1, "eos_token_id": 1, "begin_suppress_tokens": None}, spectrogram),  # noqa: E501
    # Several modes
    "CLIPModel": ({"text_config": ENCODER, "vision_config": IMAGES, "projection_dim": 8}, caption),
    "LlavaForConditionalGeneration": ({"text_config": DECODER | {"use_cache": False}, "vision_config": IMAGES, "image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1}, image_in_text),  # noqa: E501
    "Qwen2VLForConditionalGeneration": ({"text_config": DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}, "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}, "image_token_id": IMAGE_TOKEN, "vision_start_token_id": 2}, patches_in_text),  # noqa: E501
}
# fmt: on


def without_dropout(config):
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            without_dropout(value)
        elif "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def first_logits(logits, labels):
    return logits[0] if isinstance(logits, tuple) else logits


def job_of(name, folder):
    kind, (sizes, row) = getattr(transformers, name), ARCHITECTURES[name]
    torch.manual_seed(0)
    rows = [row() for _ in range(12)]
    options = {"max_steps": 3, "save_steps": 2, "gradient_accumulation_steps": 2}
    options |= {"adam_epsilon": 1e-3, "warmup_steps": 0, "remove_unused_columns": False}
    return {
        "model": kind(without_dropout(kind.config_class(**copy.deepcopy(sizes)))),
        "args": jobs.arguments(folder, **options),
        "train_dataset": rows,
        "data_collator": collate,
        "preprocess_logits_for_metrics": first_logits,
    }


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_trains_predicts_and_resumes(c, both, tmp_path, name):
    ours, stock = both(lambda folder: job_of(name, folder))
    jobs.assert_alike(ours, stock)
    ignored = ["image_outputs"] if "Llava" in name else None  # Trainer cannot gather those.
    mine, theirs = (each.predict(each.train_dataset[:6], ignored) for each in (ours, stock))
    np.testing.assert_allclose(mine.predictions, theirs.predictions, atol=1e-3)
    assert mine.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-3)
    resumed = Trainer(**job_of(name, tmp_path / "resumed"), coordinator=c)
    resumed.train(str(tmp_path / "ours/checkpoint-2"))
    jobs.assert_same_weights(resumed, ours)
