"""A store that fails, or a checkpoint under another name, never passes for an empty folder."""

import shutil

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import coordinator

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Flaky(LocalFileSystem):
    """Has fsspec's default `find`, as the sftp and hdfs stores do."""

    protocol = "flaky"
    unlistable = None

    def __init__(self, **options):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def ls(self, path, **options):
        if path.rstrip("/") == self.unlistable:
            raise ConnectionResetError("the store went away")
        return super().ls(path, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)


def saved_twice(start, location):
    c = start(0)
    saves = c.checkpoints(location)
    for step in (1, 2):
        saves.save({"step": step})
    c.close()
    return start(0).checkpoints(location)


@pytest.mark.parametrize("directory", ["", "ckpt-2"])
def test_a_failed_listing_is_an_error(start, tmp_path, monkeypatch, directory):
    saves = saved_twice(start, f"flaky://{tmp_path}")
    monkeypatch.setattr(Flaky, "unlistable", str(tmp_path / directory))
    for call in (saves.restore, saves.list, saves.save):
        with pytest.raises(coordinator.CheckpointError, match="the store went away"):
            call()
    monkeypatch.undo()
    assert saves.restore() == {"step": 2}


@pytest.mark.parametrize("scheme", ["", "flaky://"])
@pytest.mark.parametrize("name", ["ckpt-002", "ckpt-2 (copy)", "CKPT-2", "latest"])
def test_a_renamed_newest_checkpoint_is_named(start, tmp_path, scheme, name):
    saves = saved_twice(start, f"{scheme}{tmp_path}")
    (tmp_path / "ckpt-2").rename(tmp_path / name)
    with pytest.warns(RuntimeWarning, match="Rename it to ckpt-2") as caught:
        assert saves.restore() == {"step": 1}
    assert name in str(caught[0].message)


def test_a_folder_with_only_renamed_checkpoints_does_not_look_empty(start, tmp_path):
    saves = saved_twice(start, tmp_path)
    shutil.rmtree(tmp_path / "ckpt-1")
    (tmp_path / "ckpt-2").rename(tmp_path / "best")
    with pytest.warns(RuntimeWarning, match="best"):
        assert saves.restore() is None


def test_a_copy_that_is_kept_on_purpose_gets_no_warning(start, tmp_path):
    saves = saved_twice(start, tmp_path)
    shutil.copytree(tmp_path / "ckpt-2", tmp_path / "best")
    assert saves.restore() == {"step": 2}
