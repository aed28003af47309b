"""A store behind an fsspec URL. It has no rename and no lock, but an object appears whole."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from coordinator.checkpoints.lock import ExpiringLock
from workers.common.errors import CheckpointError, CoordinatorError
from workers.common.files import Checksum, Piece, Place

LOCK = ".coordinator-lease"


class Bucket:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        try:
            import fsspec

            # A cached listing would hide what other runs have saved since.
            self._fs, root = fsspec.url_to_fs(url, **{**options, "use_listings_cache": False})
        except (ImportError, ValueError) as error:
            raise CheckpointError(
                f"cannot open a {url.partition('://')[0]}:// URL: {error}. URLs need "
                "closure-coordinator[checkpoints] and the store's fsspec package, such as s3fs."
            ) from error
        self._root: str = root.rstrip("/")
        self.location: str = self._fs.unstrip_protocol(self._root)  # Without any password.
        self.place = Place(url.rstrip("/"), {**options, "use_listings_cache": False})
        self._lock = ExpiringLock(self.location, self._read_lock, self._write_lock)
        self.claim = self._lock.claim
        self.confirm = self._lock.confirm
        self.release = self._lock.release

    def directories(self) -> list[str]:
        return [name for name, is_directory in self._list(self._root).items() if is_directory]

    def scan(self, prefix: str) -> dict[str, set[str]]:
        entries: dict[str, set[str]] = {}
        with _os_errors():
            paths = self._fs.find(self._root)
        for path in paths:
            entry, _, name = path.removeprefix(f"{self._root}/").partition("/")
            if entry.startswith(prefix):
                entries.setdefault(entry, set()).update([name] if name else [])
        # `find` takes one request on an object store, but fsspec's default one passes over any
        # directory that it fails to list. So whatever it left out is asked for again.
        for entry in self.directories():
            if entry.startswith(prefix) and entry not in entries and (names := self.names(entry)):
                entries[entry] = names
        return entries

    def names(self, directory: str) -> set[str]:
        return set(self._list(self._key(directory)))

    @contextlib.contextmanager
    def open(self, directory: str, name: str) -> Iterator[BinaryIO]:
        with _os_errors(), self._fs.open(self._key(directory, name), "rb") as file:
            yield file

    def read(self, directory: str, name: str) -> bytes:
        with _os_errors():
            return bytes(self._fs.cat_file(self._key(directory, name)))

    def begin(self, directory: str, name: str, data: bytes) -> None:
        with _os_errors():
            self._fs.pipe_file(self._key(directory, name), data, mode="create")

    def write(self, directory: str, name: str, pieces: Iterable[Piece]) -> str:
        checksum = Checksum()
        with _os_errors(), self._fs.open(self._key(directory, name), "wb") as file:
            for piece in checksum.of(pieces):
                file.write(piece)
        return checksum.hexdigest()

    def move(self, directory: str, old: str, new: str) -> None:
        data = self.read(directory, old)
        with _os_errors():
            self._fs.pipe_file(self._key(directory, new), data)
        self.remove(directory, [old])

    def remove(self, directory: str, names: Iterable[str]) -> None:
        for name in names:
            with _os_errors(), contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._key(directory, name))

    def is_link(self, directory: str) -> bool:
        return False

    def free_bytes(self) -> None:
        return None

    def _key(self, *names: str) -> str:
        return "/".join([self._root, *names])

    def _list(self, path: str) -> dict[str, bool]:
        """The names directly under `path`, and whether each is a directory."""
        with _os_errors(), contextlib.suppress(FileNotFoundError):
            listing = self._fs.ls(path, detail=True)
            kinds = {each["name"].rstrip("/"): each["type"] for each in listing}
            kinds.pop(path, None)  # A file lists itself, and so does a directory on some stores.
            return {name.rpartition("/")[2]: kind == "directory" for name, kind in kinds.items()}
        return {}

    def _read_lock(self) -> bytes | None:
        with _os_errors(), contextlib.suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._key(LOCK)))
        return None

    def _write_lock(self, data: bytes | None) -> None:
        with _os_errors():
            if data is None:
                self._fs.rm_file(self._key(LOCK))
            else:
                self._fs.pipe_file(self._key(LOCK), data)


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    """Each store's client has exceptions of its own, for a refused connection for instance."""
    try:
        yield
    except (OSError, CoordinatorError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
