"""Resources that live as long as one attempt."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from workers.process.interrupts import InterruptGuard
from workers.worker.attempts import Attempt

T = TypeVar("T")


class Temporaries:
    """Named resources and a scratch directory, released however the attempt ends.

    Releasing a resource calls the `close` given for it, or else its own `close` method if it
    has one. The newest goes first.
    """

    def __init__(self, path: str, attempt: Attempt, guard: InterruptGuard) -> None:
        attempt.clean_up = self._end
        self._path = path
        self._guard = guard
        self._resources: dict[str, tuple[Any, Callable[[Any], object] | None]] = {}
        self._has_directory = self._has_ended = False

    @property
    def directory(self) -> Path:
        """An empty directory. It is removed even if the worker is killed."""
        self._refuse_if_ended()
        self._has_directory = True
        os.makedirs(self._path, exist_ok=True)
        return Path(self._path)

    def create(self, name: str, resource: T, close: Callable[[T], object] | None = None) -> T:
        self._refuse_if_ended()
        if name in self._resources:
            raise ValueError(
                f"this attempt already has a temporary named {name!r}; destroy it first, or "
                "use lookup_or_create"
            )
        self._resources[name] = resource, close
        return resource

    def lookup(self, name: str) -> Any:
        if name not in self._resources:
            raise KeyError(f"this attempt has no temporary named {name!r}")
        return self._resources[name][0]

    def lookup_or_create(
        self, name: str, make: Callable[[], T], close: Callable[[T], object] | None = None
    ) -> T:
        if name not in self._resources:
            self.create(name, make(), close)
        resource: T = self.lookup(name)
        return resource

    def destroy(self, name: str) -> None:
        self.lookup(name)
        with self._guard.mask():
            resource, close = self._resources.pop(name)
            if close is not None:
                close(resource)
            elif hasattr(resource, "close"):
                resource.close()

    def __contains__(self, name: str) -> bool:
        return name in self._resources

    def _end(self) -> None:
        self._has_ended = True
        with ExitStack() as releases:  # A release that fails does not stop the others.
            if self._has_directory:
                releases.callback(shutil.rmtree, self._path, ignore_errors=True)
            for name in self._resources:
                releases.callback(self.destroy, name)

    def _refuse_if_ended(self) -> None:
        if self._has_ended:
            raise RuntimeError("these temporaries belong to an attempt that has ended")
