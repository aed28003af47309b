"""A folder of checkpoints: saving the next one, and finding the one to restore."""

import builtins
import contextlib
import copy
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from coordinator.checkpoints import cleanup
from coordinator.checkpoints.bucket import Bucket
from coordinator.checkpoints.directory import Directory, misnamed, number_of, scan
from coordinator.checkpoints.disk import Disk
from coordinator.checkpoints.history import History
from coordinator.checkpoints.manifest import (
    MANIFEST,
    Damaged,
    Manifest,
    NewerFormat,
    Part,
    check_meta,
    describe,
)
from coordinator.checkpoints.store import Store
from coordinator.logs import log
from workers.common.errors import CheckpointError

LOAD_ATTEMPTS = 10  # A load starts over when a running job deletes the checkpoint being read.


class Overtaken(CheckpointError):
    """Another run has saved a later step in the folder since this run last looked."""


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint. `size` is the bytes of its data, and `time` is in UTC.

    `step` is the coordinator's `global_step` at the save. A `label` belongs to the newest
    checkpoint that was saved with it.
    """

    number: int
    path: str
    meta: dict[str, Any]
    size: int
    time: datetime
    step: int = 0
    label: str | None = None


Reader = Callable[[Directory, Manifest], Any]
Loaded = tuple[Checkpoint, Any]  # The second item is the `Reader`'s result.


@dataclass(frozen=True)
class Verdict:
    """What `verify` found: `problem` is None for a checkpoint that is whole."""

    number: int
    path: str
    problem: str | None


def open_store(where: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Store:
    path = os.fspath(where).removeprefix("file://").removeprefix("local://")
    if not path:
        raise ValueError("the checkpoint path is empty; give a folder or a URL")
    return Bucket(path, options or {}) if "://" in path else Disk(path)


class Folder:
    """The checkpoints under a path or an fsspec URL. Any thread may call any method.

    The first `save` locks out other writers until `close`. Reading takes no lock and never writes.
    """

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        keep: int | None = 3,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if keep is not None and (not isinstance(keep, int) or keep <= 0):
            raise ValueError(f"keep must be 1 or more, or None to keep all; got {keep!r}")
        self._store = open_store(path_or_url, storage_options)
        self._writing = threading.Lock()
        self._history = History(self._store)
        self.keep = keep
        self.location = self._store.location

    @property
    def is_known(self) -> bool:
        """Whether this run has saved here, or has restored everything from here."""
        return self._history.known > 0

    def keeping(self, keep: int | None) -> "Folder":
        """A view of this folder that shares its lock and history, but has its own `keep`."""
        other = copy.copy(self)
        other.keep = keep
        return other

    def newest_unknown(self) -> Checkpoint | None:
        """The newest checkpoint, if another run has saved it since this one saved or restored."""
        with self._explained("read the checkpoints in"):
            unknown = [each for each in self._committed() if each.number > self._history.known]
            found, _ = _read_newest(unknown, lambda *_: None)
        return found and found[0]

    def note_restore(self, *, has_gone_back: bool) -> None:
        self._history.note_restore(has_gone_back=has_gone_back)

    def save(
        self,
        parts: Mapping[str, Part],
        meta: dict[str, Any] | None = None,
        step: int = 0,
        seed: int | None = None,
        gives_way: bool = False,
        **fields: Any,
    ) -> Checkpoint:
        """Adds a whole checkpoint or none, then deletes those beyond `keep`.

        Checkpoints of later steps are never deleted, and nor is one that has a label. With
        `gives_way`, raise `Overtaken` instead of saving if the newest checkpoint is of a later step
        and another run has just saved it. `fields` are the manifest's other fields.
        """
        manifest, contents = describe(parts, check_meta(meta), step, seed, **fields)
        history = self._history
        with self._writing, self._explained("save a checkpoint in"):
            self._store.claim()
            # The new number skips unfinished directories too, as a paused run may still fill one.
            older, number = history.look()
            labelled = history.labelled(older)
            if ahead := history.ahead_of(step, older):
                self._point_out_ahead(ahead, may_hide=not gives_way or ahead[-1] != older[-1])
                older = [each for each in older if each not in ahead]
            directory = Directory(self._store, number, committed=True)
            cleanup.write_making_room(directory, manifest, contents, older, labelled.values())
            spared = {each for label, each in labelled.items() if label != manifest.label}
            pruned, older = [], [each for each in older if each not in spared]
            if self.keep is not None and len(older) >= self.keep:
                pruned = cleanup.prune(older, self.keep - 1, history.damaged, history.step_of)
            history.note_save(directory, manifest, pruned)
        checkpoint = _record(directory, manifest)
        log.info("checkpoint_saved", path=checkpoint.path, size=checkpoint.size)
        return checkpoint

    def load(self, number: int | None = None, read: Reader = Directory.read) -> Loaded | None:
        """Reads checkpoint `number`, or else the newest whole one, warning of each damaged one.

        `read` loads the data, and raises `Damaged` if it is not intact.
        Returns None only if there is no checkpoint, whole or damaged.
        """
        with self._explained("read the checkpoints in"):
            if number is not None:
                return self._load_only(number, read)
            for _ in range(LOAD_ATTEMPTS):
                directories = scan(self._store)
                found, damage = _read_newest(directories, read)
                # A checkpoint deleted during the read looks damaged, so retry if the list changed.
                if (found and not damage) or scan(self._store) == directories:
                    break
            else:
                raise CheckpointError(
                    f"a live run replaces the checkpoints in {self.location} faster than they "
                    "can be read. Give that run a larger `keep`."
                )
            self._history.note_listing(directories)
            self._point_out_misnamed(found and found[0])
        if damage and not found:
            problems = "; ".join(
                f"{directory.name}: {error}" for directory, error in damage.items()
            )
            raise CheckpointError(
                f"every checkpoint in {self.location} is damaged ({problems}). "
                "Put back a good copy, or move them away to start afresh."
            )
        for directory, error in damage.items():
            self._skip(directory, error)
        return found

    def list(self) -> builtins.list[Checkpoint]:
        """The checkpoints, oldest first. Reads only manifests; `verify` reads the data."""
        checkpoints = []
        with self._explained("list the checkpoints in"):
            for directory in self._committed():
                try:
                    checkpoints.append(_record(directory, _manifest(directory)))
                except Damaged as error:
                    if directory in self._committed():
                        self._skip(directory, error)
            self._point_out_misnamed(checkpoints[-1] if checkpoints else None)
        newest = {each.label: each for each in checkpoints}
        return [
            each if newest[each.label] is each else replace(each, label=None)
            for each in checkpoints
        ]

    def number_of(self, label: str) -> int:
        numbers = {each.label: each.number for each in self.list() if each.label is not None}
        if label not in numbers:
            known = f"only {sorted(numbers)}" if numbers else "or with any other"
            raise CheckpointError(
                f"{self.location} has no checkpoint with the label {label!r}, {known}. "
                f"`save(label={label!r})` makes one."
            )
        return numbers[label]

    def verify(self) -> builtins.list[Verdict]:
        """Checks every byte of every checkpoint, oldest first."""
        verdicts = []
        with self._explained("verify the checkpoints in"):
            for directory in self._committed():
                problem = directory.problem()
                if problem is None or directory in self._committed():
                    verdicts.append(Verdict(directory.number, directory.path, problem))
        return verdicts

    def close(self) -> None:
        """Lets another run save here. Waits for a save in progress."""
        with self._writing, cleanup.tolerating("checkpoint_claim_not_released", self.location):
            self._store.release()

    def _load_only(self, number: int, read: Reader) -> Loaded:
        directories = {directory.number: directory for directory in self._committed()}
        self._history.note_listing([*directories.values()])
        if number not in directories:
            raise CheckpointError(
                f"{self.location} has no checkpoint {number}, only {[*directories]}. A larger "
                "`keep` would have kept more."
            )
        found, damage = _read_newest([directory := directories[number]], read)
        if found is None:
            raise CheckpointError(
                f"{directory.path} is damaged: {damage[directory]}. Restore another."
            )
        return found

    def _committed(self) -> builtins.list[Directory]:
        return [directory for directory in scan(self._store) if directory.committed]

    def _skip(self, directory: Directory, error: Damaged) -> None:
        self._history.damaged.add(directory.number)
        log.warning("checkpoint_damaged", path=directory.path, problem=str(error))
        warnings.warn(
            f"skipped the damaged checkpoint {directory.path}: {error}",
            RuntimeWarning,
            stacklevel=3,
        )

    def _point_out_ahead(self, ahead: builtins.list[Directory], *, may_hide: bool) -> None:
        last, history = ahead[-1], self._history
        found = f"{last.path} is at step {history.step_of(last)}, which is ahead of this run"
        if last.number > history.known and not may_hide:
            raise Overtaken(
                f"{found}. Another run has saved it meanwhile. The loop goes on from there; if it "
                "has ended, give this run a folder of its own."
            )
        if history.is_news(last):
            warnings.warn(
                f"{found}. It is kept until this run has passed it. To go on from it, call "
                f"`restore({last.number})`.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _point_out_misnamed(self, newest: Checkpoint | None) -> None:
        """Warn of newer checkpoints not named `ckpt-N`. An older copy, say `best`, is intended."""
        for directory, time in sorted(misnamed(self._store).items()):
            if newest is None or time > newest.time:
                path, number = f"{self.location}/{directory}", newest.number + 1 if newest else 1
                log.warning("checkpoint_misnamed", path=path)
                warnings.warn(
                    f"passed over the newer checkpoint {path} because of its name. "
                    f"Rename it to ckpt-{number} to use it.",
                    RuntimeWarning,
                    stacklevel=3,
                )

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            # A path to one checkpoint looks like an empty folder, so training would start over.
            number = number_of(self.location.rpartition("/")[2])
            if number and self._store.scan(MANIFEST):
                raise CheckpointError(
                    f"{self.location} is a single checkpoint. Give the folder that holds it; "
                    f"`restore({number})` then loads this one."
                )
            yield
        except OSError as error:
            raise CheckpointError(
                f"cannot {action} {self.location}: {error}. "
                "Check the path, and that this process can reach it and has the right to."
            ) from error


def _read_newest(
    directories: list[Directory], read: Reader
) -> tuple[Loaded | None, dict[Directory, Damaged]]:
    damage: dict[Directory, Damaged] = {}
    for directory in reversed(directories):
        if directory.committed:
            try:
                manifest = _manifest(directory)
                return (_record(directory, manifest), read(directory, manifest)), damage
            except Damaged as error:
                damage[directory] = Damaged(*error.args)  # A traceback would keep the data alive.
    return None, damage


def _manifest(directory: Directory) -> Manifest:
    try:
        return directory.manifest()
    except NewerFormat as error:
        raise CheckpointError(f"cannot read {directory.path}: {error}") from None


def _record(directory: Directory, manifest: Manifest) -> Checkpoint:
    size = sum(file.size for file in manifest.files)
    facts = manifest.meta, size, manifest.time, manifest.step, manifest.label
    return Checkpoint(directory.number, directory.path, *facts)
