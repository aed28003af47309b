"""A server's part in saves and restores: files on their way out and in, and staged objects."""

import errno
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pickle import PickleBuffer
from typing import Any, NamedTuple

from workers.common.errors import CheckpointError, CoordinatorError, ServerLost
from workers.common.machine.files import (
    PIECE_BYTES,
    Checksum,
    FileAddress,
    FileInPieces,
    Piece,
    allocate,
    in_pieces,
    read_pieces,
    write_file,
)
from workers.common.remote.methods import Comparable, Noted, Rehearsing, Remarking, Resharding
from workers.common.values.generators import seeded
from workers.wire.protocol.base import Payload, Request
from workers.wire.protocol.server import (
    AddPiece,
    Capture,
    Commit,
    FileRequest,
    LoadFile,
    ReadPiece,
    Rebuild,
    Stage,
    WriteFile,
)
from workers.wire.serialization.payloads import unpack

_MAY_NOT = (errno.EACCES, errno.EPERM, errno.EROFS)


class Slow(NamedTuple):
    """Work on a store, which is done on another thread while the server goes on answering."""

    work: Callable[[], object]


@dataclass
class _Job:
    captured: dict[int, dict[str, memoryview]] = field(default_factory=dict)
    arrived: dict[int, dict[str, list[Piece]]] = field(default_factory=dict)
    staged: dict[int, Any] = field(default_factory=dict)
    rehearsed: set[int] = field(default_factory=set)


class Transfers:
    """Owns what each save or restore has on this server, until its `Commit`."""

    def __init__(
        self, find: Callable[[int], Any], replace: Callable[[dict[int, Any]], object]
    ) -> None:
        self._find = find
        self._replace = replace
        self._jobs: defaultdict[int, _Job] = defaultdict(_Job)
        self._outlines: dict[int, str | None] = {}  # Of each object's arrays, as it was built.

    def build(self, handle: int, recipe: Payload) -> Any:
        from workers.common.snapshot import outline

        make, args, kwargs, seed = unpack(recipe)
        with seeded(seed):
            built = make(*args, **kwargs)
        self._outlines[handle] = None if isinstance(built, Resharding) else outline(built)
        return built

    def forget(self, handle: int) -> None:
        self._outlines.pop(handle, None)

    def capture(self, handle: int) -> dict[str, memoryview]:
        from workers.common import snapshot

        return snapshot.capture(self._find(handle), self._outlines[handle])

    def capture_for_copy(self, handle: int, must_be_whole: bool) -> dict[str, memoryview]:
        """A `state_dict` may leave out what a resumed script sets again, but a copy needs all.

        It has to do only if the object cannot be pickled, as when it holds an open file.
        """
        from workers.common import snapshot

        if not isinstance(hosted := self._find(handle), Comparable):
            with nullcontext() if must_be_whole else suppress(CheckpointError):
                return snapshot.capture(hosted, self._outlines[handle], is_whole=True)
        return self.capture(handle)

    def take_over(self, handle: int, recipe: Payload, captured: dict[str, Piece]) -> Any:
        """Put in place an object that another server has captured, and return it."""
        from workers.common import snapshot

        fresh = self.build(handle, recipe)
        files = {name: FileInPieces([data]) for name, data in captured.items()}
        copied = snapshot.revive(files, fresh, self._outlines[handle], is_copy=True)
        self._replace({handle: copied})
        return copied

    def answer(self, request: Request) -> object:
        match request:
            case Capture(_, handle, job):
                # A replica is asked again if the one that was to write the files has been lost.
                if handle not in (captured := self._jobs[job].captured):
                    captured[handle] = self.capture(handle)
                return {name: len(data) for name, data in captured[handle].items()}
            case WriteFile():
                return Slow(partial(_write, unpack(request.address), self._captured(request)))
            case ReadPiece(offset=offset):
                return PickleBuffer(self._captured(request)[offset : offset + PIECE_BYTES])
            case LoadFile():
                return Slow(partial(_load, unpack(request.address), self._arriving(request)))
            case AddPiece():
                piece = memoryview(unpack(request.piece))
                (kept := allocate(len(piece)))[:] = piece  # This frees the sender's shared memory.
                pieces = self._arriving(request)
                pieces[:] = [kept] if request.is_first else [*pieces, kept]
            case Rebuild(_, handle, job, recipe):
                self._rebuild(handle, self._jobs[job], recipe)
            case Stage():
                self._stage(request, its := self._jobs[request.job])
                if isinstance(loaded := its.staged[request.handle], Remarking):
                    return Noted(None, loaded.__load_warnings__())
            case Commit(_, job, handles):
                self._commit(self._jobs.pop(job, _Job()), handles)
            case _:
                raise CoordinatorError(f"a server cannot answer {type(request).__name__}")
        return None

    def _rebuild(self, handle: int, job: _Job, recipe: Payload) -> None:
        with suppress(ServerLost):
            if isinstance(live := self._find(handle), Rehearsing) and (it := live.__rehearsal__()):
                job.staged[handle] = it
                job.rehearsed.add(handle)
                return
        job.staged[handle] = self.build(handle, recipe)

    def _commit(self, job: _Job, handles: list[int]) -> None:
        if not job.staged.keys() >= set(handles):
            raise _lost_in_restore()
        for handle in sorted(job.rehearsed.intersection(handles)):
            job.staged[handle] = job.staged[handle].__perform__()
        self._replace({handle: job.staged.pop(handle) for handle in handles})

    def _captured(self, request: FileRequest) -> memoryview:
        files = self._jobs[request.job].captured.get(request.handle, {})
        if (data := files.get(request.file)) is None:
            raise ServerLost("a server was lost during the save. Restore the last checkpoint.")
        return data

    def _arriving(self, request: FileRequest) -> list[Piece]:
        arrived = self._jobs[request.job].arrived.setdefault(request.handle, {})
        return arrived.setdefault(request.file, [])

    def _stage(self, stage: Stage, job: _Job) -> None:
        from workers.common import snapshot

        arrived, files = job.arrived.pop(stage.handle, {}), {}
        for name, pieces in arrived.items():
            files[name] = FileInPieces(pieces)
            pieces.clear()
        if stage.handle not in job.staged:
            raise _lost_in_restore()
        fresh = job.staged[stage.handle]
        if stage.where is None:
            job.staged[stage.handle] = snapshot.revive(files, fresh, self._outlines[stage.handle])
        else:
            job.staged[stage.handle] = snapshot.revive_part(files, fresh, unpack(stage.where))


def _lost_in_restore() -> ServerLost:
    return ServerLost("a server was lost during the restore. Restore again.")


def _write(address: FileAddress, data: memoryview) -> str | None:
    if not address.is_in_sight():
        return None
    try:
        return write_file(address.place, address.directory, address.name, in_pieces(data))
    except OSError as error:
        if error.errno in _MAY_NOT:  # This host may only read there, so the coordinator writes.
            return None
        raise


def _load(address: FileAddress, pieces: list[Piece]) -> tuple[int, str] | None:
    if not address.is_in_sight():
        return None
    checksum = Checksum()
    try:
        with address.place.open(address.directory, address.name, "rb") as file:
            pieces += checksum.of(read_pieces(file))
    except PermissionError:
        pieces.clear()
        return None
    return checksum.size, checksum.hexdigest()
