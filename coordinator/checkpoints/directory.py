"""One `ckpt-N` directory, and the order of steps that makes a kill harmless at any point.

    save:    write manifest.pending -> write the data -> move it to manifest.json
    delete:  move manifest.json to manifest.pending -> remove the data -> remove it

So data is never there without a list of it. A checkpoint exists exactly while `manifest.json`
does, and whoever finds only `manifest.pending` knows which files are ours to sweep.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from coordinator.checkpoints.manifest import (
    MANIFEST,
    PENDING,
    Bytes,
    Damaged,
    Manifest,
    NewerFormat,
    Part,
    StoredFile,
    decode,
)
from coordinator.checkpoints.store import Store

PREFIX = "ckpt-"


@dataclass(frozen=True)
class Directory:
    store: Store
    number: int
    # False for an interrupted save or delete. True for data with no manifest at all: no kill
    # leaves that, so it is damage and must not pass for an empty folder.
    committed: bool = False
    pending: bool = False

    @property
    def name(self) -> str:
        return f"{PREFIX}{self.number}"

    @property
    def path(self) -> str:
        return f"{self.store.location}/{self.name}"

    def manifest(self) -> Manifest:
        with _required(MANIFEST):
            return decode(self.store.read(self.name, MANIFEST))

    def read(self, manifest: Manifest) -> dict[str, Part]:
        return {
            name: Part(part.kind, part.info, {k: self._read(f) for k, f in part.files.items()})
            for name, part in manifest.parts.items()
        }

    def problem(self) -> str | None:
        """Why it could not be read, if so. Checks every byte, but holds few in memory."""
        try:
            for file in self.manifest().files:
                with _required(file.path), self.store.open(self.name, file.path) as stream:
                    digest = hashlib.file_digest(stream, "sha256")
                    size = stream.seek(0, os.SEEK_END)
                _compare(file, size, digest.hexdigest())
        except (Damaged, NewerFormat) as error:
            return str(error)
        return None

    def write(self, manifest: bytes, contents: Mapping[str, Bytes]) -> None:
        self.store.begin(self.name, PENDING, manifest)
        try:
            for name, data in contents.items():
                self.store.write(self.name, name, data)
            self.store.confirm()
            self.store.move(self.name, PENDING, MANIFEST)
        except BaseException:
            with contextlib.suppress(OSError):  # The next save sweeps what this leaves.
                if MANIFEST not in self.store.names(self.name):
                    self._erase(contents)
            raise

    def delete(self, manifest: Manifest) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.store.move(self.name, MANIFEST, PENDING)
        self._erase(file.path for file in manifest.files)

    def sweep(self) -> None:
        """Removes what an interrupted save or delete left."""
        if self.committed or not self.pending:
            self.store.remove(self.name, [PENDING])
            return
        try:
            files = decode(self.store.read(self.name, PENDING)).files
        except Damaged:
            files = []  # The list itself was cut short, so no data had been written yet.
        self._erase(file.path for file in files)

    def _erase(self, names: Iterable[str]) -> None:
        self.store.remove(self.name, names)
        # Beside someone else's files the marker sessions, or they would look like damage.
        if self.store.names(self.name) <= {PENDING}:
            self.store.remove(self.name, [PENDING])

    def _read(self, file: StoredFile) -> bytes:
        with _required(file.path):
            data = self.store.read(self.name, file.path)
        _compare(file, len(data), hashlib.sha256(data).hexdigest())
        return data


def number_of(directory: str) -> int | None:
    match = re.fullmatch(rf"{PREFIX}([1-9][0-9]*)", directory)
    return int(match[1]) if match else None


def scan(store: Store) -> list[Directory]:
    """Every directory in the store, oldest first."""
    directories = []
    for entry, names in store.scan(PREFIX).items():
        if number := number_of(entry):
            pending = PENDING in names
            committed = MANIFEST in names or (bool(names) and not pending)
            directories.append(Directory(store, number, committed, pending))
    return sorted(directories, key=lambda directory: directory.number)


def misnamed(store: Store) -> dict[str, datetime]:
    """Checkpoints that were renamed or copied to a name that is not ours, with their times."""
    times = {}
    for directory in store.directories():
        if number_of(directory) is None:
            # These directories are the user's, and may hold anything or be closed to us.
            with contextlib.suppress(OSError, Damaged, NewerFormat):
                times[directory] = decode(store.read(directory, MANIFEST)).time
    return times


@contextlib.contextmanager
def _required(name: str) -> Iterator[None]:
    # Only absence is damage. A refusal or a time-out says nothing about the checkpoint.
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None


def _compare(file: StoredFile, size: int, sha256: str) -> None:
    if size != file.size:
        raise Damaged(f"{file.path} has {size:,} bytes instead of {file.size:,}")
    if sha256 != file.sha256:
        raise Damaged(f"{file.path} does not match its checksum")
