import contextlib
import errno
import os
import re
import shutil

import pytest

from coordinator.checkpoints.disk import LOCK, Disk
from coordinator.checkpoints.folder import Folder
from tests.checkpoints.conftest import SMALL_DISK_BYTES
from tests.checkpoints.samples import loaded_step, save, steps
from workers.common.errors import CheckpointError

THREE_FIT = SMALL_DISK_BYTES * 3 // 10


@pytest.fixture(params=["foreseen", "unforeseen"])
def folder(request, small_disk, monkeypatch):
    """Keeps all. Where the shortage is unforeseen, only a failed write reveals it."""
    if request.param == "unforeseen":
        monkeypatch.setattr(Disk, "free_bytes", lambda self: None)
    folder = Folder(small_disk, keep=None)
    yield folder
    folder.close()


def test_as_few_of_the_oldest_as_need_be_make_room(folder):
    save(folder, *range(1, 7), size=THREE_FIT)
    assert steps(folder) == [4, 5, 6]
    assert loaded_step(folder, THREE_FIT) == 6


def test_room_can_be_made_when_not_one_byte_is_free(folder, small_disk):
    save(folder, 1, 2, size=THREE_FIT)
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    save(folder, 3, size=THREE_FIT - 8192)  # Its manifest is written twice over.
    assert steps(folder) == [2, 3]
    assert (small_disk / "ballast").exists()


def test_the_last_good_one_stays_when_the_next_cannot_fit_beside_it(folder, small_disk):
    save(folder, 1, size=THREE_FIT)
    with pytest.raises(CheckpointError, match="no room"):
        save(folder, 2, size=THREE_FIT * 3)
    assert set(os.listdir(small_disk)) == {LOCK, "ckpt-1"}
    save(folder, 3, size=THREE_FIT)
    assert steps(folder) == [1, 3]


def test_a_damaged_newest_one_does_not_pass_for_the_last_good_one(folder, small_disk):
    save(folder, 1, 2, 3, size=THREE_FIT)
    (small_disk / "ckpt-3" / "model.state.pickle").write_bytes(bytes(10))
    save(folder, 4, size=THREE_FIT * 2)
    assert steps(folder) == [2, 4]


def test_a_hopeless_save_gives_the_numbers_and_deletes_nothing(small_disk):
    folder = Folder(small_disk)
    save(folder, 1, 2, size=THREE_FIT)
    with pytest.raises(CheckpointError, match=str(small_disk)) as caught:
        save(folder, 3, size=SMALL_DISK_BYTES)
    needed, free = (
        int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", str(caught.value))
    )
    assert SMALL_DISK_BYTES <= needed < SMALL_DISK_BYTES + 20_000
    assert free == shutil.disk_usage(small_disk).free
    assert steps(folder) == [1, 2]


@pytest.mark.parametrize(("code", "left"), [(errno.EDQUOT, [2, 3]), (errno.EIO, [1, 2])])
def test_a_quota_is_a_reason_to_delete_and_a_broken_disk_is_not(tmp_path, monkeypatch, code, left):
    folder = Folder(tmp_path)
    save(folder, 1, 2)
    write = Disk.write

    def write_unless_third(self, directory, name, data):
        if name == "model.state.pickle" and (tmp_path / "ckpt-1").exists():
            raise OSError(code, os.strerror(code))
        return write(self, directory, name, data)

    monkeypatch.setattr(Disk, "write", write_unless_third)
    with contextlib.suppress(CheckpointError):
        save(folder, 3)
    assert set(os.listdir(tmp_path)) == {LOCK, *(f"ckpt-{n}" for n in left)}
    assert steps(folder) == left
