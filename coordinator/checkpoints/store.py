"""What checkpoints need from the place that holds them: directories of files."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol

from workers.common.errors import CheckpointError
from workers.common.machine.files import Piece, Place


class Store(Protocol):
    """Every change is durable when its call returns. Failures are `OSError`s."""

    location: str
    place: Place

    def directories(self) -> list[str]:
        """Every directory's name, ours or not."""

    def scan(self, prefix: str) -> dict[str, set[str]]:
        """The entries whose names start with `prefix`, each with the names inside it."""

    def names(self, directory: str) -> set[str]:
        """What is in a directory; nothing if there is no such directory."""

    def open(self, directory: str, name: str) -> AbstractContextManager[BinaryIO]: ...

    def read(self, directory: str, name: str) -> bytes: ...

    def begin(self, directory: str, name: str, data: bytes) -> None:
        """Starts a directory with its first file. Of two racing calls, one fails."""

    def make(self, directory: str) -> None:
        """Lets files be written there, if they cannot be yet. The name may have slashes."""

    def write(self, directory: str, name: str, pieces: Iterable[Piece]) -> str:
        """Writes a new file, and returns its SHA-256."""

    def put(self, directory: str, name: str, local: str) -> str:
        """Copies a local file in, and returns its SHA-256. S3 gets it over several connections."""

    def get(self, directory: str, name: str, local: str) -> None: ...

    def move(self, directory: str, old: str, new: str) -> None:
        """Renames a small file. A kill may leave both names, but neither half written."""

    def remove(self, directory: str, names: Iterable[str]) -> None:
        """Removes those of the files that exist, and the directory if that empties it."""

    def is_link(self, directory: str) -> bool: ...

    def free_bytes(self) -> int | None:
        """The room left, or None if the store cannot tell."""

    def claim(self) -> None:
        """Becomes the only writer until `release`, or raises `CheckpointError`."""

    def confirm(self) -> None:
        """Raises `CheckpointError` if the claim has been lost."""

    def release(self) -> None: ...


def in_use(location: str) -> CheckpointError:
    return CheckpointError(
        f"another run is saving to {location}. Stop that run, or give this one its own folder."
    )
