"""The work of one save or restore, which runs on a thread of its own.

Ctrl-C and cancellation therefore never land in the middle of it, and a save can go on in the
background. A job is also a topic, which changes at each of its milestones.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from coordinator.checkpoints import parts
from coordinator.checkpoints.directory import Directory
from coordinator.checkpoints.folder import Checkpoint, Folder
from coordinator.checkpoints.manifest import Manifest, Part, StoredPart
from coordinator.checkpoints.transfers import ServerFile, Transfers, explained
from coordinator.core import Moment, Pending
from coordinator.logs import log
from coordinator.runtime.loop import Runtime
from coordinator.runtime.waiting import Waits
from coordinator.state.names import SHARED, Entry
from coordinator.state.script import Loaded, Values, files_of_shared, read_shared
from workers.common.errors import CheckpointError, ServerLost
from workers.wire.protocol.base import Payload
from workers.wire.protocol.server import Capture

_numbers = itertools.count()


class SaveLost(CheckpointError):
    """Every replica that had captured a save is gone, but newer ones still have the state."""


class Job:
    def __init__(self, runtime: Runtime, folder: Folder, entries: Sequence[Entry]) -> None:
        self.number = next(_numbers)
        self.is_done = False
        self.error: BaseException | None = None
        self._runtime, self._core = runtime, runtime.core
        self.folder = folder
        self._entries = entries
        self.objects = [remote.handle for entry in entries for remote, _ in entry.parts]
        self._transfers = Transfers(Waits(runtime, runtime.driver.thread_mode()), self.number)

    def start(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error
            self.is_done = True
            self._runtime.notify(self)

        self._runtime.driver.start_thread(run)

    def discard(self) -> None:
        self._runtime.call_soon(self._core.end_job, self.number, self.objects)


class SaveJob(Job):
    checkpoint: Checkpoint
    moment: Moment | None = None
    is_captured = is_discarded = False

    def __init__(
        self,
        meta: dict[str, Any],
        label: str | None,
        is_automatic: bool,
        in_background: bool,
        runtime: Runtime,
        folder: Folder,
        entries: Sequence[Entry],
    ) -> None:
        entries = [each for each in entries if each.kind != SHARED or each.shared is not None]
        super().__init__(runtime, folder, entries)
        self.meta = meta
        self._shared = {each: each.shared for each in entries if each.shared is not None}
        self.is_automatic = is_automatic
        self._label = label
        self._in_background = in_background
        self._states = {each: each.values.files for each in entries if each.values}

    def capture_early(self) -> None:
        """This runs on the loop. If anything is still writing, `begin` captures instead."""
        core = self._core
        is_quiet = not (core.is_closed or core.is_applying) and core.add_barrier().has_passed
        if is_quiet and not (self.moment or self.is_discarded):
            self.moment = self._capture()

    def begin(self, turn: object) -> bool:
        """This runs on the loop. It takes over the caller's turn, and captures one moment.

        It returns false, and does nothing, while a step is being applied.
        """
        if self._core.is_applying:
            return False
        self.moment = self.moment or self._capture()
        self._core.pass_turn(turn, self)
        self.start(partial(self._save, self.moment))
        return True

    def discard(self) -> None:
        self.is_discarded = True
        super().discard()

    def _capture(self) -> Moment:
        return self._core.capture([Capture(0, each, self.number) for each in self.objects])

    def _save(self, moment: Moment) -> None:
        try:
            captures = dict(zip(self.objects, moment.captures, strict=True))
            while not self._write(moment, captures):
                again = [Capture(0, each, self.number) for each in self.objects]
                asked = self._runtime.call(self._core.ask_servers, again)
                captures = dict(zip(self.objects, asked, strict=True))
            if self.is_automatic:
                self._runtime.call(self._core.note_fallback, moment.loop)
        except BaseException as error:
            self.error = error  # The next save looks for this as soon as it gets its turn.
            # Whoever next uses a lost server hears of that.
            if self._in_background and self.is_captured and not isinstance(error, ServerLost):
                log.warning("checkpoint_not_saved", step=moment.step, error=str(error))
                self._runtime.call(self._core.warn, f"a save in the background failed: {error}")
            raise
        finally:
            self.discard()
            self._runtime.call(self._core.release_hold, self)

    def _write(self, moment: Moment, captures: dict[int, Pending]) -> bool:
        """Returns false if a replica was lost, and another one has the same moment."""
        try:
            found = {entry.name: self._part(entry, moment, captures) for entry in self._entries}
            self._runtime.call(self._core.release_hold, self, keeps_turn=True)  # Training goes on.
            self.is_captured = True
            self._runtime.notify(self)
            self.checkpoint = self.folder.save(
                found,
                self.meta,
                moment.step,
                moment.seed,
                self.is_automatic,
                label=self._label,
                finished=moment.finished,
                closures=moment.closures,
                loop=moment.loop,
                threads=moment.threads,
            )
        except ServerLost:
            if self._runtime.call(self._core.fail_over, self.number):
                return False
            if self._core.needs_restore:
                raise
            raise SaveLost("the replicas that were saving have been lost. Save again.") from None
        return True

    def _part(self, entry: Entry, moment: Moment, captures: dict[int, Pending]) -> Part:
        if entry.handle in moment.positions:
            return parts.dataset_part(entry, moment.positions[entry.handle])
        if entry in self._states:
            return Part(entry.kind, parts.info_of(entry), self._states[entry])
        if entry in self._shared:
            return Part(entry.kind, parts.info_of(entry), files_of_shared(self._shared[entry]))
        files = {}
        for index, (remote, _) in enumerate(entry.parts):
            with explained(entry, "saved"):
                sizes = self._transfers.result(captures[remote.handle])
            for name, size in sizes.items():
                role = parts.prefix(entry.kind, len(entry.parts), index) + name
                files[role] = ServerFile(self._transfers, remote, name, size)
        return Part(entry.kind, parts.info_of(entry), files)


class RestoreJob(Job):
    """It only stages the objects. Its caller then puts them in place, or discards them."""

    loaded: tuple[Checkpoint, Moment] | None = None
    is_abandoned = False

    def __init__(self, runtime: Runtime, folder: Folder, entries: Sequence[Entry]) -> None:
        super().__init__(runtime, folder, entries)
        self._states: dict[Values, Loaded] = {}
        self._arguments: dict[Entry, dict[str, str]] = {}
        self.shared: dict[Entry, Payload] = {}

    def commit(self, resumed: int | None, moment: Moment, is_rollback: bool) -> list[Pending]:
        """This runs on the loop, so that a Ctrl-C cannot leave the states behind the rest."""
        for values, loaded in self._states.items():
            values.replace(loaded)
        for entry, arguments in self._arguments.items():
            entry.first_arguments = arguments
        return self._core.restore(resumed, moment, self.number, self.objects, is_rollback)

    def stage(self, number: int | None, is_whole: bool) -> None:
        try:
            self.loaded = self.folder.load(number, partial(self._read, is_whole))
        finally:
            if self.is_abandoned:
                self.discard()

    def _read(self, is_whole: bool, directory: Directory, manifest: Manifest) -> Moment:
        for warning in parts.check_fit(self._entries, manifest, directory.path, is_whole=is_whole):
            self._runtime.call(self._core.warn, warning)
        self._runtime.call(
            self._core.end_job, self.number, self.objects
        )  # A damaged one may have begun.
        positions, proof, self._states = {}, directory.proof(), {}
        self.shared = {}
        for entry in self._entries:
            if self.is_abandoned:
                break
            if entry.parts:
                self._stage_entry(entry, directory, manifest.parts[entry.name], proof)
                self._arguments[entry] = manifest.parts[entry.name].info.get("arguments", {})
            elif entry.kind != "dataset" and entry.name in manifest.parts:
                stored = manifest.parts[entry.name].files
                files = {role: bytes(directory.read_file(each)) for role, each in stored.items()}
                with explained(entry, "restored"):
                    if entry.values:
                        self._states[entry.values] = entry.values.read(files)
                    else:
                        self.shared[entry] = read_shared(files)
            elif entry.name in manifest.parts:
                positions[entry.handle or 0] = parts.dataset_positions(
                    directory, manifest.parts[entry.name]
                )
        counts = manifest.finished, manifest.closures, manifest.loop
        return Moment(manifest.step, manifest.seed, positions, [], *counts, manifest.threads)

    def _stage_entry(
        self, entry: Entry, directory: Directory, part: StoredPart, proof: str
    ) -> None:
        """All its shards load at once, and each of them one saved shard at a time."""
        transfers = self._transfers
        wanted = [parts.sources(entry, index, part) for index in range(len(entry.parts))]
        remotes, building = [remote for remote, _ in entry.parts], None
        for sources in itertools.zip_longest(*wanted):
            wave = [(remote, each) for remote, each in zip(remotes, sources, strict=True) if each]
            loading = [
                transfers.start_loading(
                    remote, role.removeprefix(source.prefix), directory, file, proof
                )
                for remote, source in wave
                for role, file in part.files.items()
                if role.startswith(source.prefix)
            ]
            building = building or [transfers.rebuild(*each) for each in entry.parts]
            for finish in loading:
                finish()
            with explained(entry, "restored"):
                for pending in building:
                    transfers.result(pending)
                for pending in [transfers.stage(remote, source.where) for remote, source in wave]:
                    transfers.result(pending)
