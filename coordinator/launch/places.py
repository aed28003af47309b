"""Where in --checkpoints each training of a script saves.

A training's name is the local folder that the script has chosen for it. The first has the place
itself, the second its folder `2`, and so on. So one whose name has the date in it still resumes.
But a script that is run again may skip a training that it has finished, and the next must not take
that one's checkpoints. So a training that ends leaves its name, and others pass its place over.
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
    """Owns the places that are taken, and the Trainers' mirrors."""

    def __init__(self, url: str, say: Callable[[str], object]) -> None:
        self._store, self._say = open_store(url), say
        self._url = url.rstrip("/") if "://" in url else self._store.location
        self._numbers = itertools.count(1)
        self._mirrors: dict[str, Mirror] = {}
        self.taken: dict[str, str] = {}  # By the trainings' names.
        self.location = self._store.location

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
        while name not in self.taken:
            number = next(self._numbers)
            place = self._url if number == 1 else f"{self._url}/{number}"
            if open_store(place).names(_ENDED) <= {_key(name)}:
                self.taken[name] = place
        return self.taken[name]

    def note_ended(self, name: str) -> None:
        store = open_store(self.taken[name])
        try:
            if not store.names(_ENDED):
                store.make(_ENDED)
                store.write(_ENDED, _key(name), [ascii(name).encode()])
        except OSError as error:
            self._say(f"cannot note in {store.location} that its training has ended: {error}")

    def mirror(self, name: str) -> Mirror:
        if name in self._mirrors:
            self._mirrors[name].wait()  # It has the lock until then.
        self._mirrors[name] = Mirror(open_store(self.taken[name]), self._say)
        return self._mirrors[name]

    def wait(self) -> bool:
        """Wait for the uploads, and return whether each Trainer's last one has succeeded."""
        outcomes = [each.wait() for each in self._mirrors.values()]
        return all(outcomes)


def _key(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
