"""Where in --checkpoints each training of a script saves.

The first has the place itself, the second its folder `2`, and so on. A script that is run again may
skip a training that it has finished, and the next must not resume from that one's checkpoints. So
a training that ends leaves its name, which is its local folder, and others pass its place over.
"""

import hashlib
import itertools
import secrets
from collections.abc import Callable

from coordinator.checkpoints.folder import open_store
from coordinator.checkpoints.mirror import Mirror
from workers.common.errors import CheckpointError

_ENDED = ".coordinator-ended"


class Places:
    """Owns the count of the places that are taken, and the Trainers' mirrors."""

    def __init__(self, url: str, say: Callable[[str], object]) -> None:
        self._store, self._say = open_store(url), say
        self._url = url.rstrip("/") if "://" in url else self._store.location
        self._numbers = itertools.count(1)
        self._mirrors: list[Mirror] = []
        self.location, self.is_used = self._store.location, False

    def check(self) -> None:
        """Write something and remove it, to find a wrong URL or login before any training."""
        directory = f".coordinator-check-{secrets.token_hex(4)}"
        try:
            self._store.make(directory)
            self._store.write(directory, "file", [b"."])
            self._store.remove(directory, ["file"])
        except OSError as error:
            raise CheckpointError(
                f"cannot write to {self.location}: {error}. Check that the bucket or the folder "
                "exists, and that this machine has the credentials for it."
            ) from None

    def take(self, name: str) -> str:
        self.is_used = True
        while True:
            number = next(self._numbers)
            place = self._url if number == 1 else f"{self._url}/{number}"
            if open_store(place).names(_ENDED) <= {_key(name)}:
                return place

    def note_ended(self, place: str, name: str) -> None:
        if not (store := open_store(place)).names(_ENDED):
            store.begin(_ENDED, _key(name), ascii(name).encode())

    def mirror(self, place: str) -> Mirror:
        self._mirrors.append(mirror := Mirror(open_store(place), self._say))
        return mirror

    def wait(self) -> bool:
        """Wait for the uploads, and return whether each Trainer's last one has succeeded."""
        outcomes = [each.wait() for each in self._mirrors]
        return all(outcomes)


def _key(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
