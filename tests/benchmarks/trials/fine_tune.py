"""Steps under our Trainer with one worker, and under transformers' own.

Each workload has a process of its own, so that none inherits another's memory:
`fine_tune CONTESTANT WORKLOAD STEPS`.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress

import psutil
import torch
import transformers

from tests.benchmarks import jobs
from tests.benchmarks.stage import check
from tests.benchmarks.trials import Trial

ROWS, LENGTH, ACCUMULATE, WARM_UP, THREADS = 8, 128, 4, 2, 2
SAMPLES = {"deep": 40}
MEMORY_SECONDS = 0.05  # between two looks at the memory


class Numbered(torch.nn.Module):
    """One of `jobs`' chains, whose batch is a number."""

    def __init__(self, chain):
        super().__init__()
        self.chain = chain

    def forward(self, number):
        return {"loss": self.chain(int(number))}


class Logger(transformers.TrainerCallback):
    """It only logs, and notes when."""

    def __init__(self):
        self.lines, self.ends = [], []

    def on_step_end(self, args, state, control, **_):
        self.ends.append(time.perf_counter())

    def on_log(self, args, state, control, logs, **_):
        self.lines.append(json.dumps(logs))


def job_of(workload, steps):
    if workload in ("wide", "deep"):
        rows = [{"number": number} for number in range(steps * ACCUMULATE)]
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ACCUMULATE}
        return Numbered(jobs.build(workload)), rows, sizes
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if workload == "lora":
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora)
    tokens = torch.randint(50_000, (ROWS * steps, LENGTH))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    return model, rows, {"per_device_train_batch_size": ROWS}


def memory_of_all_processes():
    total = 0
    for process in (me := psutil.Process(), *me.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


class Stock(Trial):
    def trainer(self, stack, **job):
        return transformers.Trainer(**job)

    def measure(self, workload, is_quick):
        steps = WARM_UP + (1 if is_quick else SAMPLES.get(workload, 7))
        command = [sys.executable, "-m", __name__, type(self).__name__, workload, str(steps)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return json.loads(output.splitlines()[-1])

    def run(self, workload, steps):
        """The time of each step after the warm-up, or the most memory during those steps."""
        torch.set_num_threads(THREADS)
        name, _, figure = workload.partition("-")
        (model, rows, sizes), logger, peaks = job_of(name, steps), Logger(), []

        def watch_memory():
            while len(logger.ends) < steps:
                if len(logger.ends) >= WARM_UP:
                    size = memory_of_all_processes()
                    peaks.extend([size] * (len(logger.ends) < steps or not peaks))
                time.sleep(MEMORY_SECONDS)

        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            options = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no"}
            args = transformers.TrainingArguments(
                folder, **sizes, **options, use_cpu=True, disable_tqdm=True
            )
            job = {"model": model, "args": args, "train_dataset": rows, "callbacks": [logger]}
            trainer = self.trainer(stack, **job)
            if figure == "memory":
                threading.Thread(target=watch_memory, daemon=True).start()
            check(trainer.train().global_step == steps, "a step was lost or repeated")
        ends = itertools.pairwise(logger.ends[WARM_UP - 1 :])
        return [max(peaks)] if figure == "memory" else [later - earlier for earlier, later in ends]


class Ours(Stock):
    def trainer(self, stack, **job):
        import coordinator.transformers

        options = {"threads_per_worker": THREADS, "preload": ["coordinator.transformers"]}
        c = stack.enter_context(coordinator.Coordinator(1, **options))
        return coordinator.transformers.Trainer(**job, coordinator=c)


if __name__ == "__main__":
    from tests.benchmarks.trials import fine_tune  # Workers then get its classes by name.

    print(json.dumps(getattr(fine_tune, sys.argv[1])().run(sys.argv[2], int(sys.argv[3]))))
