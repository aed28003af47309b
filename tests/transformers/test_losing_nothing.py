"""Whatever stops a run, all that could be saved is, and the resumed run ends as an unbroken one."""

import copy
import os
import shutil
import signal
import tarfile
import threading
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

from coordinator import ServerLost  # noqa: E402
from coordinator.transformers import Trainer  # noqa: E402
from tests.support import wait_until  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import On, assert_same_weights, language_job  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def make(c, tmp_path):
    def make(folder, *callbacks, kind=Trainer, model=None, **options):
        job = language_job(tmp_path / folder, 0.1, **options)
        return kind(**job | {"model": model or job["model"]}, callbacks=[*callbacks], coordinator=c)

    return make


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_job_that_stops_before_its_time_limit_goes_on_when_requeued(make, tmp_path, strategy):
    def stop(control):
        control.should_training_stop, control.should_save = True, strategy == "steps"

    (calm := make("calm")).train()
    reached = []
    for _ in range(4):
        job = make("run", On("on_step_end", stop, [3, 6]), save_strategy=strategy)
        reached.append(job.train(get_last_checkpoint(tmp_path / "run")).global_step)
    assert reached == [3, 6, 8, 8]
    assert_same_weights(job, calm)


def empty_all(folder):
    for each in folder.iterdir():
        each.write_bytes(b"")


DAMAGE = {
    "no optimizer": lambda folder: (folder / "optimizer.pt").unlink(),
    "no position": lambda folder: (folder / "coordinator_state.pt").unlink(),
    "no state": lambda folder: (folder / "trainer_state.json").unlink(),
    "half the weights": lambda folder: os.truncate(folder / "model.safetensors", 1000),
    "an empty file": lambda folder: os.truncate(folder / "scheduler.pt", 0),
    "empty files": empty_all,
}


def test_a_damaged_checkpoint_gives_way_to_the_one_before(make, tmp_path):
    (calm := make("calm", save_steps=3)).train()
    for name, damage in DAMAGE.items():
        for each in ("checkpoint-3", "checkpoint-6"):
            shutil.copytree(tmp_path / "calm" / each, tmp_path / name / each)
        damage(tmp_path / name / "checkpoint-6")
        with pytest.warns(RuntimeWarning, match="resumes from .*checkpoint-3"):
            (resumed := make(name, save_strategy="no")).train(True)
        assert_same_weights(resumed, calm)
    shutil.rmtree(tmp_path / "no optimizer/checkpoint-3")
    with pytest.raises(ValueError, match=r"lacks optimizer\.pt.*no whole checkpoint before"):
        make("no optimizer").train(True)


def test_a_checkpoint_is_on_the_disk_before_the_older_one_is_deleted(make, tmp_path, monkeypatch):
    def fsync(descriptor):
        if (tmp_path / "run/checkpoint-1").exists():
            synced.add(Path(os.readlink(f"/proc/self/fd/{descriptor}")))

    synced = set()
    monkeypatch.setattr(os, "fsync", fsync)
    make("run", save_steps=1, save_total_limit=1, max_steps=2).train()
    assert {*(tmp_path / "run").rglob("*"), tmp_path / "run"} <= synced


def test_a_batch_that_raises_leaves_a_checkpoint(make):
    class Doomed(Trainer):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options) if self.state.global_step < 5 else 1 / 0

    (calm := make("calm")).train()
    with pytest.raises(ZeroDivisionError, match=r"saved in .*checkpoint-5"):
        make("run", kind=Doomed).train()
    (resumed := make("run")).train(True)
    assert_same_weights(resumed, calm)


def test_sigterm_is_the_scripts_again_after_training_with_jit_checkpoints(make):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        make("run", enable_jit_checkpoint=True, max_steps=1).train()
        assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_the_losses_are_true_after_going_back_to_the_last_checkpoint(c, make):
    options = {"save_steps": 4, "logging_steps": 3}
    expected = (calm := make("calm", **options)).train().training_loss
    kills = [
        On("on_step_begin", lambda: kill_once(5), [5]),
        On("on_save", lambda: kill_once(8), [8]),
    ]

    def kill_once(step, done=set()):  # noqa: B006
        if step not in done:
            done.add(step)
            jobs.kill_the_replica(c)

    with pytest.warns(RuntimeWarning, match="goes back to"):
        hurt = make("hurt", *kills, **options)
        assert hurt.train().training_loss == pytest.approx(expected)
    assert jobs.logs(hurt)[:2] == jobs.logs(calm)[:2]
    assert make("hurt", **options).train(True).training_loss == pytest.approx(expected)


def test_weights_that_are_lost_with_no_checkpoint_cannot_pass_for_trained(c, make):
    kill = On("on_step_end", lambda: jobs.kill_the_replica(c), [3])
    trainer = make("run", kill, model=jobs.llama(intermediate_size=2048))
    with pytest.raises(ServerLost, match="has lost its trained weights"):
        trainer.train()
    assert trainer.model.model.layers[0].mlp.up_proj.weight.isnan().all()


def test_large_weights_come_back_whole_after_their_memory_was_given_back(both):
    def job(folder):
        model = jobs.llama(intermediate_size=2048, initializer_range=0.02)
        return jobs.short_job(folder, model, max_steps=7, save_strategy="steps", save_steps=3)

    jobs.assert_alike(*both(job))


def test_a_teacher_and_a_base_that_callbacks_have_changed_are_resumed(make, tmp_path):
    peft = pytest.importorskip("peft")

    class Taught(Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return (model(**inputs).logits - self.teacher(**inputs).logits.detach()).square().mean()

    def taught(folder):
        def change(model):
            model.lm_head.weight.data.mul_(1.1)
            trainer.teacher.lm_head.weight.data.mul_(0.9)

        model = peft.get_peft_model(jobs.llama(), peft.LoraConfig(r=2))
        trainer = make(folder, On("on_step_end", change), kind=Taught, model=model, save_steps=3)
        trainer.teacher = jobs.llama(seed=1)
        return trainer

    (calm := taught("calm")).train()
    (resumed := taught("resumed")).train(str(tmp_path / "calm/checkpoint-6"))
    assert_same_weights(resumed, calm)


def test_a_count_that_batches_keep_goes_back_with_the_run(c, make):
    class Annealed(Trainer):
        calls = 0

        def compute_loss(self, *args, **options):
            self.calls += 1
            return super().compute_loss(*args, **options) / self.calls

    def kill():
        if hurt.calls == 13 and not killed:
            killed.append(jobs.kill_the_replica(c))

    killed = []
    with pytest.warns(RuntimeWarning) as told:
        (calm := make("calm", kind=Annealed)).train()
        (hurt := make("hurt", On("on_step_end", kill), kind=Annealed, save_steps=3)).train()
    assert any("goes back to" in str(each.message) for each in told)
    assert_same_weights(hurt, calm)


def test_a_count_is_saved_as_it_was_before_the_step_that_raised(make):
    class Annealed(Trainer):
        calls, fatal = 0, None

        def compute_loss(self, *args, **options):
            self.calls += 1
            assert self.calls != self.fatal
            return super().compute_loss(*args, **options) / self.calls

    with pytest.warns(RuntimeWarning, match="batches run twice"):
        (calm := make("calm", kind=Annealed)).train()
        (doomed := make("run", kind=Annealed)).fatal = 9
        with pytest.raises(AssertionError):
            doomed.train()
        (resumed := make("run", kind=Annealed)).train(True)
    assert_same_weights(resumed, calm)


def test_moments_that_are_wider_than_their_weights_are_resumed(make, tmp_path):
    def narrow(folder):
        return make(folder, model=jobs.llama().bfloat16(), optim="adafactor", save_steps=3)

    (calm := narrow("calm")).train()
    (resumed := narrow("resumed")).train(str(tmp_path / "calm/checkpoint-3"))
    assert_same_weights(resumed, calm)


def test_the_best_model_comes_back_whole_though_saves_rename_its_weights(make):
    def keep(model, step):
        kept[step] = copy.deepcopy(model.state_dict())

    kept, model = {}, jobs.llama(kind=transformers.MixtralForCausalLM, num_local_experts=4)
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "greater_is_better": True}
    trainer = make("run", On("on_save", keep), model=model, load_best_model_at_end=True, **options)
    trainer.train()
    assert trainer.state.best_global_step == 4
    torch.testing.assert_close(model.state_dict(), kept[4], rtol=0, atol=0)


def test_a_checkpoint_of_the_first_format_is_resumed(make, tmp_path):
    """The first release wrote these two, for the job that `make` gives with `save_steps=5`."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert torch.load(tmp_path / "checkpoint-5/coordinator_state.pt")["format"] == 1
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8")
    for step in (5, 8):
        resumed = make("resumed")
        assert resumed.train(str(tmp_path / f"checkpoint-{step}")).global_step == 8
        # Older Trainers divide the loss twice, and so make other steps than the one that saved.
        if step == 8 or resumed.accelerator.gradient_accumulation_steps == 1:
            torch.testing.assert_close(
                resumed.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-3
            )


def test_when_every_host_has_notice_no_step_is_lost(start, cluster, host, make, tmp_path):
    def reclaim():
        wait_until(lambda: [*tmp_path.glob("run/checkpoint-*/coordinator_files.json")])
        first.stop()
        host()

    def give_notice(step):
        ended.append(step)
        if ended == [1, 2, 3]:
            first.process.terminate()
            wait_until(lambda: not c.statistics().workers)
            thread.start()

    (calm := make("calm")).train()
    c = start(1, cluster=cluster, threads_per_worker=1, preload=["coordinator.transformers"])
    first, ended, thread = host(), [], threading.Thread(target=reclaim)
    job = language_job(tmp_path / "run", 0.1)
    with pytest.warns(RuntimeWarning, match="goes back to .*checkpoint-3"):
        (hurt := Trainer(**job, callbacks=[On("on_step_end", give_notice)], coordinator=c)).train()
    thread.join()
    assert ended == [*range(1, 9)]
    assert_same_weights(hurt, calm)
