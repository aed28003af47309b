"""A store on a mounted file system: fsync for durability, flock to keep other runs out."""

import fcntl
import io
import os
import shutil
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from coordinator.checkpoints.store import in_use
from workers.common.errors import CheckpointError
from workers.common.machine.files import Piece, Place, read_pieces, sync_directory, write_file

LOCK = ".coordinator-lock"


class Disk:
    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()  # The program may change directory later.
        self._lock: io.FileIO | None = None
        self.location = str(self._root)
        self.place = Place(self.location)

    def directories(self) -> list[str]:
        try:
            return [entry.name for entry in os.scandir(self._root) if entry.is_dir()]
        except FileNotFoundError:
            return []

    def scan(self, prefix: str) -> dict[str, set[str]]:
        try:
            entries = os.listdir(self._root)
        except FileNotFoundError:
            return {}
        return {entry: self.names(entry) for entry in entries if entry.startswith(prefix)}

    def names(self, directory: str) -> set[str]:
        try:
            return set(os.listdir(self._root / directory))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def open(self, directory: str, name: str) -> BinaryIO:
        return (self._root / directory / name).open("rb")

    def read(self, directory: str, name: str) -> bytes:
        return (self._root / directory / name).read_bytes()

    def begin(self, directory: str, name: str, data: bytes) -> None:
        (self._root / directory).mkdir()
        try:
            sync_directory(self._root)
            self.write(directory, name, [data])
        except OSError:
            self.remove(directory, [name])
            raise

    def make(self, directory: str) -> None:
        _make_directory(self._root / directory)

    def write(self, directory: str, name: str, pieces: Iterable[Piece]) -> str:
        return write_file(self.place, directory, name, pieces)

    def put(self, directory: str, name: str, local: str) -> str:
        with open(local, "rb") as file:
            return self.write(directory, name, read_pieces(file))

    def get(self, directory: str, name: str, local: str) -> None:
        shutil.copyfile(self._root / directory / name, local)

    def move(self, directory: str, old: str, new: str) -> None:
        path = self._root / directory
        os.replace(path / old, path / new)
        sync_directory(path)

    def remove(self, directory: str, names: Iterable[str]) -> None:
        path = self._root / directory
        if not path.is_dir():
            return
        for name in names:
            (path / name).unlink(missing_ok=True)
        if os.listdir(path):
            sync_directory(path)
        else:
            path.rmdir()

    def is_link(self, directory: str) -> bool:
        return (self._root / directory).is_symlink()

    def free_bytes(self) -> int | None:
        usage = shutil.disk_usage(self._root)
        return usage.free if usage.total else None  # Some FUSE mounts report zero for everything.

    def claim(self) -> None:
        if self._holds_lock():
            return
        self.release()
        _make_directory(self._root)
        # A file rather than the directory itself: NFS locks only what is open for writing.
        lock = io.FileIO(self._root / LOCK, "a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            lock.close()
            if isinstance(error, BlockingIOError):
                raise in_use(self.location) from None
            raise
        self._lock = lock
        _locks.add(lock)

    def confirm(self) -> None:
        if not self._holds_lock():
            raise CheckpointError(f"{self._root / LOCK} was removed during the save. Save again.")

    def release(self) -> None:
        # Keep the file. If we deleted it, two runs could lock the old file and a new one at once.
        if self._lock is not None:
            self._lock.close()

    def _holds_lock(self) -> bool:
        if self._lock is None or self._lock.closed:
            return False
        try:
            return os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self._root / LOCK))
        except FileNotFoundError:
            return False


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)


_locks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    # A forked child, such as a data loader, can outlive a killed run and would keep its lock.
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
