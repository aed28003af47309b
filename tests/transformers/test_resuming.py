"""With dropout on, a Trainer that is stopped and resumed ends with the very same weights."""

import gc
import multiprocessing
import os
import signal
import subprocess

import psutil
import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from coordinator.transformers import Trainer  # noqa: E402
from tests.support import wait_until  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import assert_same_weights, language_job  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


class Crash(Exception):
    pass


class At(transformers.TrainerCallback):
    """Does something once, at an event of one step."""

    def __init__(self, event, step, action):
        def hook(args, state, control, **_):
            if state.global_step == step and not self.has_acted:
                self.has_acted = True
                action()

        self.has_acted = False
        setattr(self, event, hook)


def crash():
    raise Crash


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


class Noisy:
    """A collator that draws from the global generator, as masking and augmentation do."""

    def __init__(self, collate):
        self.collate = collate

    def __call__(self, rows):
        batch = self.collate(rows)
        batch["input_ids"][:, 0] = torch.randint(2, jobs.WORDS, (len(rows),))
        return batch


def noisy(job):
    return job | {"data_collator": Noisy(job["data_collator"])}


def job_of(kind, folder):
    options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 3, "num_train_epochs": 3}
    options |= {
        "by length": {"train_sampling_strategy": "group_by_length"},
        "loader's workers": {"dataloader_num_workers": 1},
        "stream": {"max_steps": 8},
        "early stop": {
            "eval_strategy": "epoch",
            "metric_for_best_model": "loss",
            "num_train_epochs": 9,
        },
        "plateau": {
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        },
    }.get(kind, {})
    job = language_job(folder, dropout=0.1, **options)
    job["callbacks"] = [transformers.EarlyStoppingCallback(2, 1.0)] * (kind == "early stop")
    job |= {"train_dataset": jobs.Stream(18)} if kind == "stream" else {}
    return noisy(job) if kind in ("noisy", "loader's workers", "stream") else job


@pytest.mark.parametrize(
    "kind", ["plain", "noisy", "by length", "loader's workers", "stream", "early stop", "plateau"]
)
@pytest.mark.parametrize(
    "steps", [(3, 4, 6, 12), pytest.param(range(99), marks=pytest.mark.soak)], ids=["some", "all"]
)
def test_a_run_resumed_from_any_checkpoint_ends_as_a_calm_one(c, tmp_path, kind, steps):
    (calm := Trainer(**job_of(kind, tmp_path / "calm"), coordinator=c)).train()
    assert (calm.state.global_step < calm.state.max_steps) == (kind == "early stop")
    for checkpoint in (tmp_path / "calm").iterdir():
        if int(checkpoint.name.removeprefix("checkpoint-")) not in steps:
            continue
        (resumed := Trainer(**job_of(kind, tmp_path / "resumed"), coordinator=c)).train(
            str(checkpoint)
        )
        assert resumed.state.global_step == calm.state.global_step, checkpoint
        assert_same_weights(resumed, calm)


@pytest.mark.parametrize(
    ("event", "step"), [("on_step_begin", 2), ("on_prediction_step", 4), ("on_epoch_end", 8)]
)
def test_sigterm_saves_and_what_it_cut_short_is_done_afterwards(c, tmp_path, event, step):
    def make(folder, *callbacks):
        plateau = {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        }
        job = noisy(
            language_job(
                tmp_path / folder,
                0.1,
                eval_strategy="epoch",
                num_train_epochs=3,
                save_strategy="no",
                **plateau,
            )
        )
        return Trainer(**job, callbacks=[*callbacks], coordinator=c)

    handler = signal.getsignal(signal.SIGTERM)
    (calm := make("calm")).train()
    with pytest.raises(SystemExit, match="143"):
        make("run", At(event, step, terminate)).train()
    assert signal.getsignal(signal.SIGTERM) == handler
    (resumed := make("run")).train(resume_from_checkpoint=True)
    assert_same_weights(resumed, calm)


def test_sigterm_saves_though_it_has_ended_the_loaders_processes_too(c, tmp_path):
    def terminate_all():
        terminate()
        for process in multiprocessing.active_children():
            # One that its parent terminates ends quietly, so another process does it.
            subprocess.run(["sh", "-c", f"kill {process.pid}"], check=True)
            process.join()

    def make(folder, *callbacks):
        job = language_job(tmp_path / folder, 0.1, dataloader_num_workers=1, num_train_epochs=1)
        return Trainer(**job, callbacks=[*callbacks], coordinator=c)

    (calm := make("calm")).train()
    with pytest.raises(SystemExit, match="143"):
        make("run", At("on_step_end", 1, terminate_all)).train()
    (resumed := make("run")).train(resume_from_checkpoint=True)
    assert_same_weights(resumed, calm)


@pytest.mark.parametrize("strategy", ["steps", "twice"])
def test_a_save_that_was_cut_short_is_passed_over(c, tmp_path, strategy):
    class Doomed(Trainer):
        def _save_rng_state(self, folder):
            if self.state.global_step == 3 and (
                strategy == "steps" or self.control.should_epoch_stop
            ):
                crash()
            super()._save_rng_state(folder)

    def save_again():
        doomed.control.should_save = doomed.control.should_epoch_stop = True
        doomed._save_checkpoint(doomed.model, None)

    def job(folder):
        return language_job(tmp_path / folder, 0.1, save_steps=1, save_total_limit=1) | {
            "coordinator": c
        }

    (calm := Trainer(**job("calm"))).train()
    with pytest.raises(Crash):
        (doomed := Doomed(**job("run"), callbacks=[At("on_save", 3, save_again)])).train()
    (resumed := Trainer(**job("run"))).train(resume_from_checkpoint=True)
    assert_same_weights(resumed, calm)


def test_a_lost_server_takes_the_run_back_to_its_checkpoint(c, tmp_path):
    def kill():
        jobs.kill_the_replica(c)

    def make(folder, *callbacks):
        job = language_job(tmp_path / folder, 0.1, save_steps=3, neftune_noise_alpha=1)
        return Trainer(**job, callbacks=[*callbacks], coordinator=c)

    (calm := make("calm")).train()
    with pytest.warns(RuntimeWarning, match="goes back to .*checkpoint-3"):
        (hurt := make("hurt", At("on_step_begin", 5, kill))).train()
    assert_same_weights(hurt, calm)


def test_each_trainer_resumes_the_others_checkpoint(c, tmp_path):
    (stock := transformers.Trainer(**language_job(tmp_path / "stock", save_steps=3))).train()
    ours = Trainer(**language_job(tmp_path / "ours", save_steps=3), coordinator=c)
    ours.train(str(tmp_path / "stock/checkpoint-3"))
    (again := transformers.Trainer(**language_job(tmp_path))).train(
        str(tmp_path / "ours/checkpoint-6")
    )
    for each in (ours, again):
        torch.testing.assert_close(
            each.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-3
        )


def test_on_its_own_it_starts_workers_once_and_leaves_none_behind(c, tmp_path):
    def started():
        return set(psutil.Process().children(recursive=True)) - before

    before = set(psutil.Process().children(recursive=True))
    (trainer := Trainer(**language_job(tmp_path, max_steps=2))).train()
    after_training = started()
    assert trainer.evaluate()["eval_loss"] < 4
    assert after_training and started() == after_training
    del trainer
    gc.collect()
    wait_until(lambda: not started())
