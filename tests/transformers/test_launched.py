"""The Trainer under `coordinator run`, whose settings these tests put in place themselves."""

import os
import shutil
import signal
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from coordinator import CheckpointError  # noqa: E402
from coordinator.checkpoints.mirror import Mirror  # noqa: E402
from coordinator.launch import Launch, launches  # noqa: E402
from coordinator.launch.places import Places  # noqa: E402
from coordinator.transformers import Trainer, progress  # noqa: E402
from tests.support import fail  # noqa: E402
from tests.transformers.jobs import On, assert_same_weights, language_job  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def make(c, tmp_path):
    def make(folder, *callbacks, wire_dtype=None, **options):
        job = language_job(tmp_path / folder, 0.1, **{"save_steps": 3} | options)
        return Trainer(**job, callbacks=[*callbacks], coordinator=c, wire_dtype=wire_dtype)

    return make


@pytest.fixture
def run(tmp_path):
    """One `coordinator run`. It gives what that has said."""

    @contextmanager
    def run(checkpoints=tmp_path / "far", *, uploads=True):
        def say(line):
            if not line.startswith("waiting"):  # That depends on how fast an upload is.
                said.append(line)

        said = []
        places = checkpoints and Places(str(checkpoints), say)
        launches.append(Launch(said.append, False, None, places))
        try:
            yield said
        finally:
            launches.clear()
            assert not places or places.wait() == uploads

    return run


def at_step(step, number):
    return On("on_step_end", lambda: os.kill(os.getpid(), number), [step])


@pytest.mark.parametrize("given", [None, True])
@pytest.mark.parametrize("place", [None, "far", "run"])
def test_ctrl_c_saves_and_the_same_call_resumes(make, run, tmp_path, place, given):
    (calm := make("calm")).train()
    with run(place and tmp_path / place) as said, pytest.raises(SystemExit, match="130"):
        make("run", at_step(4, signal.SIGINT)).train(given)
    assert said[0].startswith("starting afresh")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if place == "far":
        shutil.rmtree(tmp_path / "run")
    with run(place and tmp_path / place) as said:
        (resumed := make("run")).train(given)
    assert said[0] == f"resuming from {tmp_path / (place or 'run')}/checkpoint-4"
    assert_same_weights(resumed, calm)


def test_the_best_model_and_a_callbacks_file_outlast_the_disk(make, run, tmp_path):
    def add_file(args, step):
        (tmp_path / args.output_dir / f"checkpoint-{step}/notes.txt").write_text("mine")

    options = {"load_best_model_at_end": True, "save_total_limit": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 0.02}
    (calm := make("calm", **options)).train()
    assert calm.state.best_global_step < 6
    with run(), pytest.raises(SystemExit):
        make("monday", On("on_save", add_file), at_step(7, signal.SIGTERM), **options).train()
    shutil.rmtree(tmp_path / "monday")
    with run():
        (resumed := make("tuesday", **options)).train()
    assert_same_weights(resumed, calm)
    best = tmp_path / f"far/checkpoint-{calm.state.best_global_step}"
    assert {*(tmp_path / "far").glob("checkpoint-*")} == {best, tmp_path / "far/checkpoint-8"}
    assert (best / "notes.txt").read_text() == "mine"


def test_a_damaged_upload_gives_way_to_the_one_before_but_never_to_a_fresh_start(
    make, run, tmp_path
):
    with run():
        (first := make("first", save_total_limit=2)).train()
    (tmp_path / "far/checkpoint-8/optimizer.pt").unlink()
    with run() as said:
        shutil.rmtree(tmp_path / "first")
        (second := make("first", save_total_limit=2)).train()
    assert "checkpoint-8 is damaged" in said[0] and said[1].endswith("far/checkpoint-6")
    assert_same_weights(second, first)
    for each in tmp_path.glob("far/*/optimizer.pt"):
        each.write_text("rubbish")
    shutil.rmtree(tmp_path / "first")
    with run(), pytest.raises(CheckpointError, match=r"every checkpoint in .* is damaged"):
        make("first").train()


def test_the_scripts_own_checkpoint_counts_until_the_run_has_passed_it(make, run, tmp_path):
    (calm := make("calm")).train()
    start = tmp_path / "calm/checkpoint-3"
    with run() as said, pytest.raises(SystemExit):
        make("run", at_step(5, signal.SIGTERM)).train(start)
    assert said[0] == f"resuming from {start}"
    with run() as said:
        (resumed := make("run")).train(start)
    assert said[0].endswith("far/checkpoint-5")
    assert_same_weights(resumed, calm)


def test_a_failed_upload_costs_no_step_and_gives_no_other_training_its_place(
    make, run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, run(uploads=False) as said:
        patch.setattr(Mirror, "_upload_all", lambda *_: fail(OSError("no route")))
        make("first", max_steps=4).train()
    assert "no route" in said[-1]
    with run() as said:
        make("second", max_steps=2).train()
    assert said[0] == f"starting afresh, with checkpoints in {tmp_path}/far/2"
    with run() as said:
        make("first", max_steps=4).train()
    assert said[0] == f"resuming from {tmp_path}/first/checkpoint-4"
    assert said[1] == f"uploaded {tmp_path}/far/checkpoint-4"
    shutil.rmtree(tmp_path / "far")
    with run() as said:  # What has been uploaded is the place's, and goes with it.
        make("first", max_steps=1).train()
    assert said[0].startswith("starting afresh")


@pytest.mark.parametrize("place", [None, "far"])
def test_a_second_training_in_one_folder_must_go_on_from_the_first(make, run, tmp_path, place):
    with run(place and tmp_path / place):
        make("run", max_steps=2).train()
        with pytest.raises(ValueError, match="already trained in"):
            make("run", max_steps=4).train()
        assert make("run", max_steps=4).train(True).global_step == 4
    assert (tmp_path / (place or "run") / "checkpoint-4").is_dir()


def test_what_cannot_be_resumed_is_refused(make, run):
    with run(), pytest.raises(ValueError, match="`save_only_model`"):
        make("run", save_only_model=True).train()
    with run(), pytest.raises(ValueError, match="`hyperparameter_search`"):
        make("run").train(trial={})


def test_gradients_in_bfloat16_give_close_but_other_weights(make):
    (whole := make("whole")).train()
    (halved := make("halved", wire_dtype=torch.bfloat16)).train()
    losses = [[each["loss"] for each in job.state.log_history[:8]] for job in (whole, halved)]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], abs=0.01)
    with pytest.raises(ValueError, match=r"`wire_dtype` must be torch\.bfloat16"):
        make("half", wire_dtype=torch.float16)


def test_a_resumed_run_has_the_threads_that_it_began_with(make, start, tmp_path):
    class Counting(Trainer):
        def compute_loss(self, *args, **kwargs):
            self.threads = torch.get_num_threads()
            return super().compute_loss(*args, **kwargs)

    make("run").train()
    checkpoint = str(tmp_path / "run/checkpoint-6")
    assert progress.threads_in(checkpoint) == {"worker": 1, "server": 1}
    state = torch.load(file := f"{checkpoint}/{progress.FILE}")
    torch.save(state | {"threads": {"worker": 3, "server": 1}}, file)
    c = start(1, preload=["coordinator.transformers"])
    (resumed := Counting(**language_job(tmp_path / "run"), coordinator=c)).train(checkpoint)
    assert resumed.threads == 3


def test_an_upload_of_the_second_format_is_resumed(c, run, tmp_path, monkeypatch):
    """`coordinator run` stored these for the job below, with `save_steps=5`."""
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path / "far", filter="data")
    assert torch.load(tmp_path / "far/checkpoint-5/coordinator_state.pt")["format"] == 2
    last = (tmp_path / "far/checkpoint-8").rename(tmp_path / "last")
    expected = transformers.AutoModelForCausalLM.from_pretrained(last).state_dict()
    monkeypatch.chdir(tmp_path)  # The upload knows its training by the name "run".
    with run() as said:
        (resumed := Trainer(**language_job("run", 0.1), coordinator=c)).train()
    assert said[0] == f"resuming from {tmp_path}/far/checkpoint-5"
    assert resumed.state.global_step == 8
    if resumed.accelerator.gradient_accumulation_steps == 1:  # Older Trainers make other steps.
        torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=1e-3)
