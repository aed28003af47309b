import os
import subprocess

import pytest

from coordinator.checkpoints import lock
from coordinator.checkpoints.bucket import Bucket
from coordinator.checkpoints.folder import Folder
from tests.checkpoints.samples import loaded_step, save, steps
from tests.support import COMMAND
from workers.common.errors import CheckpointError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture
def open_folder(s3):
    folders = []

    def open_folder(keep=3, **options):
        folders.append(Folder(s3.url, keep, s3.options | options))
        return folders[-1]

    yield open_folder
    for folder in folders:
        folder.close()


def test_checkpoints_are_saved_pruned_and_seen_by_a_reader(s3, open_folder):
    writer, reader = open_folder(keep=2), open_folder()
    assert reader.load() is None
    save(writer, 1)
    assert loaded_step(reader) == 1
    s3.fs.pipe_file(f"{s3.url}/ckpt-1/scores", b"theirs")
    save(writer, 2, 3, 4)
    assert (loaded_step(reader), steps(reader)) == (4, [3, 4])
    assert reader.list()[-1].path == f"{s3.url}/ckpt-4"
    gone = {path for path in s3.files() if path.startswith(("ckpt-1/", "ckpt-2/"))}
    assert gone == {"ckpt-1/scores", "ckpt-1/manifest.pending"}


def test_a_damaged_object_is_passed_over(s3, open_folder):
    folder = open_folder()
    save(folder, 1, 2, 3)
    s3.fs.pipe_file(f"{s3.url}/ckpt-2/model.state.pickle", bytes(10))
    s3.fs.rm_file(f"{s3.url}/ckpt-3/model.state.pickle")
    with pytest.warns(RuntimeWarning, match="ckpt-[23]"):
        assert loaded_step(folder) == 1
    assert [verdict.problem for verdict in folder.verify()] == [
        None,
        "model.state.pickle does not match its checksum",
        "model.state.pickle is missing",
    ]


def test_a_file_large_enough_for_a_multipart_upload_comes_back(open_folder):
    folder, size = open_folder(), 101 << 20
    save(folder, 1, size=size)
    assert loaded_step(folder, size) == 1


def test_a_second_live_run_is_refused_and_the_first_goes_on(open_folder, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    first, second = open_folder(), open_folder()
    save(first, 1)
    with pytest.raises(CheckpointError, match="another run is saving"):
        save(second, 2)
    save(first, 3)
    first.close()
    save(second, 4)
    assert steps(second) == [1, 3, 4]


def test_a_run_taken_for_dead_mid_save_cannot_commit_or_harm_its_successor(
    s3, open_folder, monkeypatch
):
    monkeypatch.setattr(lock, "EXPIRE_SECONDS", 0)
    paused, successor = open_folder(keep=1), open_folder(keep=1)
    save(paused, 1)
    write = Bucket.write

    def write_after_a_long_pause(*args):
        monkeypatch.setattr(Bucket, "write", write)
        save(successor, 3)
        return write(*args)

    monkeypatch.setattr(Bucket, "write", write_after_a_long_pause)
    with pytest.raises(CheckpointError, match="another run is saving"):
        save(paused, 2)
    assert loaded_step(successor) == 3
    assert {path.partition("/")[0] for path in s3.files()} == {".coordinator-lease", "ckpt-3"}


def test_two_runs_cannot_begin_the_same_checkpoint(s3):
    bucket = Bucket(s3.url, s3.options)
    bucket.begin("ckpt-1", "manifest.pending", b"first")
    with pytest.raises(OSError):
        bucket.begin("ckpt-1", "manifest.pending", b"second")
    assert bucket.read("ckpt-1", "manifest.pending") == b"first"


def test_wrong_credentials_are_an_error_and_not_an_empty_folder(open_folder):
    save(open_folder(), 1)
    with pytest.raises(CheckpointError, match="cannot read the checkpoints in s3://"):
        open_folder(secret="wrong").load()


def test_a_server_that_is_down_is_an_error_and_not_an_empty_folder(open_folder, port):
    folder = open_folder(
        endpoint_url=f"http://127.0.0.1:{port}",
        config_kwargs={"retries": {"max_attempts": 0}},
    )
    with pytest.raises(CheckpointError, match="Could not connect"):
        folder.load()


def test_the_command_takes_its_credentials_from_the_environment(s3, open_folder):
    save(open_folder(), 1)
    command = [*COMMAND, "checkpoints", "verify", s3.url]
    output = subprocess.check_output(command, env=os.environ | s3.env, text=True)
    assert output == f"{s3.url}/ckpt-1: ok\n"
