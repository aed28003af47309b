"""Three ordinary Trainer scripts in one. Only the import of the two Trainers is ours.

    coordinator run examples/trainer.py {language,classifier,seq2seq} FOLDER [--no-dropout] [--cpu]

They fine-tune distilgpt2 with LoRA, distilbert and t5-small on Python's own help topics. Kill one,
and run it again: FOLDER/out gets the same weights. It needs the `transformers` extra, and `peft`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import transformers
from transformers.trainer_utils import get_last_checkpoint

from coordinator.transformers import Seq2SeqTrainer, Trainer

LINES = [line.strip() for text in topics.values() for line in text.splitlines() if len(line) > 50]
LINES = LINES[::20][:54]


def language(dropout):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **dropouts)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_dropout=dropout)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return peft.get_peft_model(model, lora), [*map(tokenizer, LINES)], collator, None


def classifier(dropout):
    """Does a line have a full stop?"""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name := "distilbert/distilbert-base-uncased"
    )
    dropouts = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], dropout)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **dropouts)
    rows = [{**tokenizer(line), "label": int("." in line)} for line in LINES]

    def accuracy(found):
        return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}

    return model, rows, transformers.DataCollatorWithPadding(tokenizer), accuracy


def seq2seq(dropout):
    """Repeat a line's first three words."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=dropout)
    rows = [tokenizer(line, text_target=" ".join(line.split()[:3])) for line in LINES]

    def first_token(found):
        return {"first_token": (found.predictions[:, 1] == found.label_ids[:, 0]).mean()}

    return model, rows, transformers.DataCollatorForSeq2Seq(tokenizer), first_token


def main(task, folder, no_dropout, cpu):
    transformers.set_seed(0)
    model, rows, collator, metrics = TASKS[task](0.0 if no_dropout else 0.1)
    args = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=1e-3 if task == "language" else 5e-5,
        warmup_steps=2,
        logging_steps=1,
        eval_strategy="epoch",
        save_steps=4,
        save_total_limit=1,
        predict_with_generate=True,
        generation_max_length=8,
        disable_tqdm=True,
        use_cpu=cpu,
    )
    trainer = (Seq2SeqTrainer if task == "seq2seq" else Trainer)(
        model=model,
        args=args,
        data_collator=collator,
        train_dataset=rows[10:],
        eval_dataset=rows[:10],
        compute_metrics=metrics,
    )
    # Under `coordinator run`, a plain `train()` would resume too.
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    trainer.save_model(Path(folder, "out"))


TASKS = {"language": language, "classifier": classifier, "seq2seq": seq2seq}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", help="for checkpoints and the trained model")
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--cpu", action="store_true", help="use no GPU, even if there is one")
    main(**vars(parser.parse_args()))
