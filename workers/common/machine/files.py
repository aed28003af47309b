"""Writing and reading a checkpoint's files in pieces, for the coordinator and the servers alike."""

import hashlib
import io
import itertools
import mmap
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

PIECE_BYTES = 4 * 2**20

Piece = bytes | bytearray | memoryview

_idle_clients: dict[tuple[int, str], list[tuple[Any, str]]] = {}


class Place(NamedTuple):
    """A folder, or with `options` an fsspec URL."""

    root: str
    options: Mapping[str, Any] | None = None

    @contextmanager
    def open(self, directory: str, name: str, mode: str) -> Iterator[BinaryIO]:
        if self.options is None:
            with open(f"{self.root}/{directory}/{name}", mode.replace("w", "x")) as file:
                yield cast(BinaryIO, file)
        else:
            with self.client() as (fs, root), fs.open(f"{root}/{directory}/{name}", mode) as file:
                yield file

    @contextmanager
    def client(self) -> Iterator[tuple[Any, str]]:
        """Lends out an fsspec file system for the URL, with the path of the root in it.

        Only one caller has it at a time, because two threads on one SFTP connection hang.
        """
        import fsspec

        idle = _idle_clients.setdefault((os.getpid(), repr(self)), [])
        try:
            fs, root = idle.pop()
        except IndexError:
            options = {**(self.options or {}), "skip_instance_cache": True}
            fs, root = fsspec.url_to_fs(self.root, **options)
            # A cached listing would hide what other runs have saved since. This is not passed as
            # an option, as some stores hand every option on to a library that refuses it.
            fs.dircache.use_listings_cache = False
        try:
            yield fs, root.rstrip("/")
        except (FileNotFoundError, FileExistsError, PermissionError, GeneratorExit):
            idle.append((fs, root))
            raise
        except BaseException:
            idle.clear()  # The connections may have broken, and not every store reconnects.
            raise
        idle.append((fs, root))


class FileAddress(NamedTuple):
    """A file for a server to write or read, if the server sees the same store.

    The same path may name a different folder on another machine. So the server first checks that
    the manifest beside the file has the SHA-256 given in `proof`.
    """

    place: Place
    directory: str
    name: str
    manifest: str
    proof: str

    def is_in_sight(self) -> bool:
        try:
            with self.place.open(self.directory, self.manifest, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest() == self.proof
        except Exception:  # Each store has errors of its own, and its package may be missing here.
            return False


class Checksum:
    """A SHA-256 that is computed on another thread, while the caller writes or reads."""

    def __init__(self) -> None:
        self.size = 0
        self._digest = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)
        self._hashing: Callable[[], object] = lambda: None

    def of(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yields the pieces. The checksum is complete when they are used up."""
        with self._hasher:
            for piece in pieces:
                self._hashing()
                self.size += len(piece)
                if len(piece) < PIECE_BYTES:
                    self._digest.update(piece)
                else:
                    self._hashing = self._hasher.submit(self._digest.update, piece).result
                yield piece

    def hexdigest(self) -> str:
        return self._digest.hexdigest()


def checksum_of(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def in_pieces(data: Piece) -> Iterator[memoryview]:
    view = memoryview(data).cast("B")
    return (view[at : at + PIECE_BYTES] for at in range(0, len(view), PIECE_BYTES))


def write_file(place: Place, directory: str, name: str, pieces: Iterable[Piece]) -> str:
    """Write a new file durably, and return its SHA-256."""
    checksum = Checksum()
    with place.open(directory, name, "wb") as file:
        for piece in checksum.of(pieces):
            file.write(piece)
        if place.options is None:
            file.flush()
            os.fsync(file)
    if place.options is None:
        sync_directory(f"{place.root}/{directory}")
    return checksum.hexdigest()


def read_pieces(file: BinaryIO) -> Iterator[memoryview]:
    """Each piece has a mapping of its own, so its memory is given back as soon as it is dropped."""
    while True:
        piece, size = allocate(PIECE_BYTES), 0
        while size < PIECE_BYTES and (
            count := cast(io.BufferedIOBase, file).readinto(piece[size:])
        ):
            size += count
        if size:
            yield piece[:size]
        if size < PIECE_BYTES:
            return


def allocate(size: int) -> memoryview:
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        # Large pages are far quicker to fill, where they exist.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]


def sync_directory(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FileInPieces:
    """A file in memory, each of whose bytes is read once. A piece is freed when it has been read.

    So turning the file into arrays needs little more memory than the arrays themselves.
    """

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = {at: memoryview(piece) for at, piece in enumerate(pieces)}
        self._unread = [len(piece) for piece in self._pieces.values()]
        self._starts = [0, *itertools.accumulate(self._unread)]
        self.size = self._starts[-1]

    def read_into(self, offset: int, target: memoryview) -> None:
        at = bisect_right(self._starts, offset) - 1
        while target:
            part = self._pieces[at][offset - self._starts[at] :][: len(target)]
            target[: len(part)] = part
            target, offset = target[len(part) :], offset + len(part)
            self._unread[at] -= len(part)
            if not self._unread[at]:
                del self._pieces[at]
            at += 1

    def read(self, offset: int, size: int) -> bytearray:
        self.read_into(offset, memoryview(data := bytearray(size)))
        return data
