"""The copies of a Trainer's folders that `coordinator run --checkpoints` keeps."""

import itertools
import queue
import shutil
import threading

import pytest

from coordinator import CheckpointError
from coordinator.checkpoints import mirror as mirrors
from coordinator.checkpoints.folder import open_store
from coordinator.checkpoints.mirror import Mirror
from coordinator.launch.places import Places
from tests.support import PATIENCE

FILES = "model.safetensors", "1_Pooling/deep/config.json", "empty", "trainer_state.json"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def open_mirror(request, tmp_path, monkeypatch):
    def open_mirror():
        for each in opened:
            each.close()
            each.wait()
        opened.append(Mirror(open_store(*where), said.append))
        return opened[-1]

    monkeypatch.setattr(mirrors, "RETRY_SECONDS", 0)
    s3 = request.getfixturevalue("s3") if request.param == "s3" else None
    where, opened, said = (s3.url, s3.options) if s3 else (tmp_path / "far",), [], []
    open_mirror.said, open_mirror.store = said, open_store(*where)
    yield open_mirror
    opened[-1].close()
    opened[-1].wait()


@pytest.fixture
def saved(tmp_path):
    def saved(step):
        for name in FILES:
            (path := tmp_path / f"checkpoint-{step}" / name).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_text("" if name == "empty" else f"{name} of {step}")
        return tmp_path / f"checkpoint-{step}"

    return saved


def contents(folder):
    files = (each for each in folder.rglob("[!.]*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_text() for each in files}


def test_an_upload_neither_waits_nor_minds_that_trainer_deletes_its_folder(
    open_mirror, saved, tmp_path
):
    mirror, may_go_on, expected = open_mirror(), threading.Event(), contents(folder := saved(5))
    begin = mirror._store.begin
    mirror._store.begin = lambda *args: may_go_on.wait() and begin(*args)
    mirror.upload([folder], None)
    shutil.rmtree(folder)
    assert mirror.newest_first() == []
    may_go_on.set()
    assert mirror.wait() and mirror.download("checkpoint-5", tmp_path)
    assert contents(folder) == expected


def test_as_many_are_kept_as_trainer_would_keep_and_the_best_is_one(open_mirror, saved):
    mirror = open_mirror()
    for step in (9, 10, 11, 100):
        mirror.upload([saved(9), saved(step)], 3)
    assert mirror.wait()
    assert mirror.newest_first() == ["checkpoint-100", "checkpoint-11", "checkpoint-9"]
    assert open_mirror.store.names("checkpoint-10") <= {"1_Pooling"}  # SeaweedFS lists it a while.
    assert not open_mirror.store.names("checkpoint-10/1_Pooling/deep")


class Killed(Exception):
    pass


@pytest.mark.parametrize("open_mirror", ["folder"], indirect=True)
def test_a_kill_at_any_point_leaves_a_whole_copy_and_nothing_that_stays(
    open_mirror, saved, tmp_path
):
    def mortal(method):
        def call(*args):
            if next(calls) >= point:
                raise Killed
            return method(*args)

        return call

    for point in itertools.count():
        old, new, calls = saved(2 * point + 1), saved(2 * point + 2), itertools.count()
        (mirror := open_mirror()).upload([old], 1)
        assert mirror.wait() and open_mirror.store.directories() == [old.name]
        for name in ("begin", "make", "write", "put", "move", "remove"):
            setattr(mirror._store, name, mortal(getattr(mirror._store, name)))
        mirror.upload([new], 1)
        has_survived = mirror.wait()
        for name in (whole := (reader := open_mirror()).newest_first()):
            assert reader.download(name, tmp_path / "back")
            assert contents(tmp_path / "back" / name) == contents(tmp_path / name)
        assert whole
        if has_survived:
            break
    assert point > 15


def test_a_damaged_copy_is_passed_over_and_later_replaced(open_mirror, saved, tmp_path):
    (mirror := open_mirror()).upload([folder := saved(1)], None)
    mirror.wait()
    open_mirror.store.remove(folder.name, [FILES[0]])
    open_mirror.store.write(folder.name, FILES[0], [b"model.safetensors of 7"])
    assert not mirror.download(folder.name, tmp_path / "back") and not mirror.newest_first()
    assert "is damaged" in open_mirror.said[-1] and not [*(tmp_path / "back").iterdir()]
    mirror.upload([folder], None)
    assert mirror.wait() and mirror.download(folder.name, tmp_path / "back")


def test_a_store_that_fails_is_tried_again_and_is_reported(open_mirror, saved):
    def put(*args):
        if failures:
            raise failures.pop()
        return real(*args)

    mirror, failures = open_mirror(), [ConnectionResetError("reset by peer")] * 5
    real, mirror._store.put = mirror._store.put, put
    for whole in ([], ["checkpoint-1"]):  # Each upload has three tries.
        mirror.upload([saved(1)], None)
        assert mirror.wait() == bool(whole) and mirror.newest_first() == whole
    first = next(each for each in open_mirror.said if not each.startswith("waiting"))
    assert first == f"cannot upload to {mirror.location}: reset by peer"


def test_a_wait_for_an_upload_is_not_silent(saved, tmp_path):
    said = queue.SimpleQueue()
    mirror, heard = Mirror(open_store(tmp_path / "far"), said.put), []
    mirror._upload = lambda *_: heard.append(said.get(timeout=PATIENCE))
    mirror._prune = lambda *_: None
    mirror.upload([saved(1)], None)
    assert mirror.wait() and heard == [f"waiting for the upload to {mirror.location}"]
    mirror.close()
    assert mirror.wait() and said.empty()


def test_someone_elses_checkpoint_is_neither_ignored_nor_written_over(open_mirror):
    open_mirror.store.make("checkpoint-3")
    open_mirror.store.write("checkpoint-3", "model.safetensors", [b"precious"])
    with pytest.raises(CheckpointError, match="checkpoint-3 was not uploaded by `coordinator run`"):
        open_mirror().newest_first()


@pytest.mark.parametrize("open_mirror", ["folder"], indirect=True)
def test_a_second_run_cannot_upload_to_the_same_place(open_mirror, saved, tmp_path):
    open_mirror().wait()
    with pytest.raises(CheckpointError, match="another run is saving"):
        Mirror(open_store(tmp_path / "far"), print).upload([saved(1)], None)


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["bucket", "secret"])
def test_a_wrong_bucket_or_login_is_found_before_training(s3, launch, tmp_path, wrong):
    (tmp_path / "train.py").touch()
    url = "s3://No_Such_Bucket/run" if wrong == "bucket" else s3.url
    env = s3.env | ({"AWS_SECRET_ACCESS_KEY": "wrong"} if wrong == "secret" else {})
    script = launch("run", f"--checkpoints={url}", tmp_path / "train.py", env=env)
    assert script.wait() == 1 and f"cannot write to {url}" in script.log


def test_the_check_leaves_nothing_behind(tmp_path):
    Places(str(tmp_path / "new"), print).check()
    assert not [*(tmp_path / "new").iterdir()]
