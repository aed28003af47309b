"""Hugging Face's `Trainer`, with its steps and evaluations on unreliable workers.

The Trainer's own loop stays in the script, with its data, callbacks, logs and files. Only the model
and the optimizer are hosted. Apart from `internals` and `launched`, this uses only public names.
"""

from coordinator.extras import require

require("transformers", __name__, "torch", "transformers", "accelerate")

from coordinator.transformers.arguments import (  # noqa: E402
    ArgumentsMixin,
    Seq2SeqTrainingArguments,
    TrainingArguments,
)
from coordinator.transformers.trainer import Seq2SeqTrainer, Trainer, TrainerMixin  # noqa: E402

__all__ = [
    "ArgumentsMixin",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainerMixin",
    "TrainingArguments",
]
