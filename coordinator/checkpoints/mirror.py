"""Copies at a URL of a Trainer's `checkpoint-N` folders, with their files as they are.

    upload:  write the list of the files -> write the files -> write their checksums
    delete:  remove the checksums -> remove the files -> remove the list

So a copy is whole exactly while its checksums are there, and the list says what a kill has left.
"""

import json
import re
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from coordinator.checkpoints.manifest import Damaged
from coordinator.checkpoints.store import Store
from workers.common.errors import CheckpointError
from workers.common.machine.files import checksum_of

LIST, CHECKSUMS = "coordinator_upload.json", "coordinator_sha256.json"
UPLOAD_TRIES, RETRY_SECONDS = 3, 2.0

_NAME = re.compile(r"checkpoint-(\d+)")
_PENDING = f"{CHECKSUMS}.pending"
_OWED = ".coordinator-owed"  # In a local folder, it names the place that has yet to get it.
_LAST = "trainer_state.json"  # Whoever copies a folder by hand goes by this file.


def step_of(name: str) -> int | None:
    return int(found[1]) if (found := _NAME.fullmatch(name)) else None


class Mirror:
    """Owns the store's lock, and the thread that uploads. One upload is under way at a time."""

    def __init__(self, store: Store, say: Callable[[str], object]) -> None:
        self.location = store.location
        self._store, self._say = store, say
        self._damaged: set[str] = set()
        self._thread: threading.Thread | None = None
        self._is_uploading = False
        self._failure: Exception | None = None  # Why the latest job has failed.
        self._start(store.claim)  # After a kill this takes a while, which the download can use.

    # Reading

    def newest_first(self) -> list[str]:
        return [name for name, is_whole in reversed(self._scan().items()) if is_whole]

    def is_owed(self, folder: Path) -> bool:
        """Whether this local checkpoint was meant for this place, and has not arrived."""
        with suppress(FileNotFoundError):
            return (folder / _OWED).read_bytes() == ascii(self.location).encode()
        return False

    def download(self, name: str, into: Path) -> bool:
        """Make `into/name` the same as the copy. Returns false if that copy is damaged."""
        folder, partial_folder = into / name, into / f".downloading-{step_of(name)}"
        try:
            checksums = self._read(name, CHECKSUMS)
            if all(_matches(folder / path, each) for path, each in checksums.items()):
                return True
            shutil.rmtree(partial_folder, ignore_errors=True)
            for path, checksum in checksums.items():
                self._download_file(name, path, checksum, partial_folder / path)
        except (Damaged, FileNotFoundError) as error:
            shutil.rmtree(partial_folder, ignore_errors=True)
            self._say(f"{self.location}/{name} is damaged, and is passed over: {error}")
            self._damaged.add(name)
            return False
        shutil.rmtree(folder, ignore_errors=True)
        partial_folder.rename(folder)
        return True

    def _download_file(self, name: str, path: str, expected: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._store.get(*_split(name, path), str(target))
        if checksum_of(target) != expected:
            raise Damaged(f"its {path} has changed")

    def _scan(self) -> dict[str, bool]:
        """Whether each copy is whole, from the earliest step to the latest."""
        found = {}
        for name in sorted(self._store.directories(), key=lambda name: step_of(name) or 0):
            if step_of(name) is None:
                continue
            # Some stores go on listing a folder that has been emptied, so only files count.
            files = {each for each in self._store.names(name) if "." in each}
            if files and files.isdisjoint((LIST, CHECKSUMS)):
                raise CheckpointError(
                    f"{self.location}/{name} was not uploaded by `coordinator run`. Choose an "
                    "empty place for --checkpoints. To go on from that folder, have the script "
                    "pass a local copy as `resume_from_checkpoint`."
                )
            found[name] = CHECKSUMS in files and name not in self._damaged
        return found

    def _read(self, name: str, file: str) -> Any:
        try:
            paths = json.loads(self._store.read(name, file))
            if not any(each.startswith("/") or ".." in each.split("/") for each in paths):
                return paths
        except ValueError:
            pass
        raise Damaged(f"its {file} is not a list of its files")

    # Writing

    def upload(self, folders: Sequence[Path], keep: int | None) -> None:
        """Begin to copy the folders that have no copy, and then to delete the copies beyond `keep`.

        The last folder is the newest. This waits only for the upload before.
        """
        (folders[-1] / _OWED).write_bytes(ascii(self.location).encode())
        self._join()
        if isinstance(self._failure, CheckpointError):  # Another run has the lock.
            raise self._failure
        with ExitStack() as stack:  # Open files can be read even after Trainer has deleted them.
            opened = {each.name: _open_all(each, stack) for each in folders}
            upload = partial(self._upload_all, opened, keep, stack.pop_all())
        self._is_uploading = True
        self._start(upload, partial(_forgive, folders[-1]))

    def close(self) -> None:
        """Let go of the lock after the last upload. This does not wait."""
        last = self._thread

        def finish() -> None:
            if last is not None:
                last.join()
            with suppress(OSError):
                self._store.release()

        self._thread = threading.Thread(target=finish, daemon=True)
        self._thread.start()

    def wait(self) -> bool:
        """Wait for the last upload, and return whether it has succeeded."""
        if self._is_uploading:
            self._say(f"waiting for the upload to {self.location}")
        self._join()
        return self._failure is None

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _start(self, *jobs: Callable[[], object]) -> None:
        def run() -> None:
            try:
                for job in jobs:
                    job()
                self._failure = None
            except Exception as error:
                self._failure = error
                self._say(f"cannot upload to {self.location}: {error}")
            self._is_uploading = False

        self._thread = threading.Thread(target=run, name="coordinator-upload", daemon=True)
        self._thread.start()

    def _upload_all(
        self, folders: dict[str, dict[str, BinaryIO]], keep: int | None, opened: ExitStack
    ) -> None:
        with opened:
            for tries_left in reversed(range(UPLOAD_TRIES)):
                try:
                    self._store.claim()
                    found = self._scan()
                    for name in [each for each in folders if not found.get(each)]:
                        self._upload(name, folders[name])
                    self._prune([*folders], keep)
                    return
                except OSError:
                    if not tries_left:
                        raise
                    time.sleep(RETRY_SECONDS)

    def _upload(self, name: str, files: dict[str, BinaryIO]) -> None:
        store, checksums = self._store, {}
        self._delete(name)
        store.begin(name, LIST, json.dumps([*files]).encode())
        for path, file in files.items():
            directory, file_name = _split(name, path)
            store.make(directory)
            checksums[path] = store.put(directory, file_name, f"/dev/fd/{file.fileno()}")
        store.confirm()
        store.write(name, _PENDING, [json.dumps(checksums, indent=1).encode()])
        store.move(name, _PENDING, CHECKSUMS)
        self._damaged.discard(name)
        self._say(f"uploaded {self.location}/{name}")

    def _prune(self, spared: list[str], keep: int | None) -> None:
        """As Trainer does, this counts the best checkpoint among those that it keeps."""
        found = self._scan()
        earlier = [*found][: [*found].index(spared[-1])]
        others = [name for name in earlier if found[name] and name not in spared]
        excess = others[: max(len(others) + len(spared) - keep, 0)] if keep else []
        for name in [name for name in earlier if not found[name]] + excess:
            self._store.confirm()
            self._delete(name)

    def _delete(self, name: str) -> None:
        paths = []
        with suppress(Damaged, FileNotFoundError):
            paths = self._read(name, LIST)
        self._store.remove(name, [CHECKSUMS, _PENDING])
        inside: dict[PurePosixPath, list[str]] = {}
        for path in map(PurePosixPath, paths):
            for parent in path.parents:
                inside.setdefault(parent, []).extend([path.name] * (parent == path.parent))
        for parent in sorted(inside, reverse=True):  # A folder comes after those that it holds.
            self._store.remove(str(name / parent), inside[parent])
        self._store.remove(name, [LIST])


def _forgive(uploaded: Path) -> None:
    """Neither that checkpoint nor any before it is owed any more."""
    for folder in uploaded.parent.glob("checkpoint-*"):
        if (step_of(folder.name) or 0) <= (step_of(uploaded.name) or 0):
            with suppress(FileNotFoundError, NotADirectoryError):
                (folder / _OWED).unlink()


def _open_all(folder: Path, stack: ExitStack) -> dict[str, BinaryIO]:
    paths = (each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file())
    ordered = sorted({*paths} - {LIST, CHECKSUMS, _OWED}, key=lambda path: (path == _LAST, path))
    return {path: stack.enter_context((folder / path).open("rb")) for path in ordered}


def _split(name: str, path: str) -> tuple[str, str]:
    directory, _, file = f"{name}/{path}".rpartition("/")
    return directory, file


def _matches(path: Path, checksum: str) -> bool:
    return path.exists() and checksum_of(path) == checksum
