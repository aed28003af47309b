"""A checkpoint store behind an fsspec URL. Such stores have no file locks, and come in two kinds.

An object store has no directories and no rename, but an object appears whole. Other stores have
real directories, to be made and removed. A file there can be seen half written, but can be renamed.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from coordinator.checkpoints.lock import ExpiringLock
from workers.common.errors import CheckpointError, CoordinatorError
from workers.common.machine.files import Checksum, Piece, Place, checksum_of

LOCK = ".coordinator-lease"

# fsspec cannot be asked which kind a store is. Trying is no way to tell, since making a directory
# on an object store creates the bucket, even a misspelt one.
_WITH_DIRECTORIES = {"local", "sftp", "ftp", "smb", "hdfs", "webhdfs", "webdav"}


class Bucket:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.place = Place(url.rstrip("/"), dict(options))
        cannot_open = f"cannot open a {url.partition('://')[0]}:// URL"
        try:
            with self.place.client() as (fs, root):
                self._root = root
                self.location = _without_login(url, root) or str(fs.unstrip_protocol(root))
                protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
        except (ImportError, ValueError) as error:
            raise CheckpointError(
                f"{cannot_open}: {error}. URLs need closure-coordinator[checkpoints] and the "
                "store's fsspec package, such as s3fs."
            ) from error
        except Exception as error:  # Some stores log in at once.
            raise CheckpointError(
                f"{cannot_open}: {type(error).__name__}: {error}. Check its address and login."
            ) from error
        self._has_directories = not _WITH_DIRECTORIES.isdisjoint(protocols)
        self._links: set[str] = set()  # The symbolic links that the latest `scan` found.
        self._lock = ExpiringLock(self.location, self._read_lock, self._write_lock)
        self.confirm = self._lock.confirm
        self.release = self._lock.release

    def claim(self) -> None:
        self.make("")
        self._lock.claim()

    def directories(self) -> list[str]:
        return [name for name, kind in self._list(self._root).items() if kind == "directory"]

    def scan(self, prefix: str) -> dict[str, set[str]]:
        if self._has_directories:  # `find` would skip empty directories and not follow links.
            kinds = self._list(self._root)
            self._links = {name for name, kind in kinds.items() if kind == "link"}
            return {
                name: set() if kind == "file" else self.names(name)
                for name, kind in kinds.items()
                if name.startswith(prefix)
            }
        entries: dict[str, set[str]] = {}
        with self._client() as fs:
            paths = fs.find(self._root)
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
        with self._client() as fs, fs.open(self._key(directory, name), "rb") as file:
            yield file

    def read(self, directory: str, name: str) -> bytes:
        with self._client() as fs:
            return bytes(fs.cat_file(self._key(directory, name)))

    def begin(self, directory: str, name: str, data: bytes) -> None:
        with self._client() as fs:
            if self._has_directories:
                fs.mkdir(self._key(directory), create_parents=False)
            fs.pipe_file(self._key(directory, name), data, mode="create")

    def make(self, directory: str) -> None:
        if self._has_directories:
            with self._client() as fs:
                fs.makedirs(self._key(directory).rstrip("/"), exist_ok=True)

    def write(self, directory: str, name: str, pieces: Iterable[Piece]) -> str:
        checksum = Checksum()
        with self._client() as fs, fs.open(self._key(directory, name), "wb") as file:
            for piece in checksum.of(pieces):
                file.write(piece)
        return checksum.hexdigest()

    def put(self, directory: str, name: str, local: str) -> str:
        with ThreadPoolExecutor(1) as hasher, self._client() as fs:
            hashing = hasher.submit(checksum_of, local)
            fs.put_file(local, self._key(directory, name))
        return hashing.result()

    def get(self, directory: str, name: str, local: str) -> None:
        with self._client() as fs:
            fs.info(key := self._key(directory, name))  # On FTP, only this tells a missing file.
            fs.get_file(key, local)

    def move(self, directory: str, old: str, new: str) -> None:
        with self._client() as fs:
            source, target = self._key(directory, old), self._key(directory, new)
            if self._has_directories:
                fs.mv(source, target)
                return
            fs.pipe_file(target, fs.cat_file(source))
        self.remove(directory, [old])

    def remove(self, directory: str, names: Iterable[str]) -> None:
        is_emptied = False
        if self._has_directories:  # FTP has no error of its own for a file that is not there.
            present = self.names(directory)
            names = present.intersection(names)
            is_emptied = names == present
        with self._client() as fs:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    fs.rm_file(self._key(directory, name))
            if is_emptied and fs.isdir(self._key(directory)):
                fs.rmdir(self._key(directory))

    def is_link(self, directory: str) -> bool:
        return directory in self._links

    def free_bytes(self) -> None:
        return None

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        with _os_errors(), self.place.client() as (fs, _):
            yield fs

    def _key(self, *names: str) -> str:
        return "/".join([self._root, *names])

    def _list(self, path: str) -> dict[str, str]:
        """The names directly under `path`, each with its kind, such as "directory" or "link"."""
        with self._client() as fs, contextlib.suppress(FileNotFoundError):
            kinds = {
                each["name"].rstrip("/"): "link" if each.get("islink") else each["type"]
                for each in fs.ls(path, detail=True)
            }
            kinds.pop(path, None)  # A file lists itself, and so does a directory on some stores.
            return {name.rpartition("/")[2]: kind for name, kind in kinds.items()}
        return {}

    def _read_lock(self) -> bytes | None:
        with self._client() as fs, contextlib.suppress(FileNotFoundError):
            return bytes(fs.cat_file(self._key(LOCK)))
        return None

    def _write_lock(self, data: bytes | None) -> None:
        with self._client() as fs:
            if data is None:
                fs.rm_file(self._key(LOCK))
            else:
                fs.pipe_file(self._key(LOCK), data)


def _without_login(url: str, root: str) -> str | None:
    """The URL without user and password, or None if it has no host. fsspec would drop the host."""
    parts = urlsplit(url)
    if parts.netloc and parts.path.rstrip("/") == root:
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{root}"
    return None


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    """Convert the exceptions of each store's client library into the `OSError` callers expect."""
    try:
        yield
    except (OSError, CoordinatorError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
