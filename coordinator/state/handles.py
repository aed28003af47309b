"""Handles to what lives in every worker: per-worker values, shared values and datasets."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn

from typing_extensions import TypeVar

from coordinator import checks
from coordinator.core import Topic
from coordinator.state.names import Entry
from coordinator.state.resources import WorkerResources, handle_ids
from workers.common.remote.handles import (
    DatasetDescription,
    Handle,
    PerWorkerDescription,
    SharedDescription,
    WorkerInfo,
)
from workers.common.waiting.modes import HasMode, M, waits
from workers.wire.serialization.payloads import Buffers

T = TypeVar("T", default=Any)

_HOLDS_HANDLE = (
    "a shared value that holds a handle was set in a loop of steps. No checkpoint can hold that, "
    "so a resumed run would have the first value. Pass the handle to the closure itself."
)


class _WorkerHandle(Handle):
    def __init__(self, resources: WorkerResources, description: object, what: str) -> None:
        super().__init__(next(handle_ids))
        self._resources = resources
        self._waits = resources.waits
        resources.install(self, description, what)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._id}>"


class PerWorker(_WorkerHandle, Generic[T]):
    """A closure that takes this gets the value that was built in its worker."""

    def __init__(
        self,
        resources: WorkerResources,
        make: Callable[[WorkerInfo], T],
        close: Callable[[T], object] | None,
    ) -> None:
        checks.function("make", make)
        if close is not None:
            checks.function("close", close)
        super().__init__(resources, PerWorkerDescription(make, close), "the per-worker value")


class Shared(_WorkerHandle, HasMode[M], Generic[T, M]):
    """A closure that takes this gets the host's copy, in which arrays are read-only."""

    def __init__(
        self, resources: WorkerResources, entry: Entry | None, is_in_body: Callable[[], bool]
    ) -> None:
        """One that is made in a loop's body has no `entry`, as a resumed loop makes it again."""
        super().__init__(resources, SharedDescription(), "the shared value")
        self._entry, self._is_in_body = entry, is_in_body

    @waits
    def set(self, value: T) -> None:
        """Give closures that start from now on a new version. Waits until every host has it."""
        return self._waits.mode.run(self._set(value))

    async def _set(self, value: T) -> None:
        core = self._waits.core
        payload, self._inner = self._resources.pack(value, "the shared value", Buffers.PUBLISH)
        if self._entry is not None:
            is_saved = self._is_in_body()  # A resumed script repeats any other `set`.
            self._entry.shared = payload if is_saved and not self._inner else None
            if is_saved and self._inner:
                self._waits.call(core.warn, _HOLDS_HANDLE)
        version = self._waits.call(core.share, self._id, payload)
        await self._waits.until(partial(core.is_shared, self._id, version), Topic.FLEET)


class Dataset(_WorkerHandle):
    """A closure that takes this gets an iterator over one shard, from where it was left."""

    def __init__(
        self, resources: WorkerResources, description: DatasetDescription, seed: int
    ) -> None:
        super().__init__(resources, description, "the dataset's function")
        resources.add_dataset(self, description.shards, seed)

    @property
    def epoch(self) -> int:
        return self._waits.core.epoch(self._id)

    def next_epoch(self) -> None:
        """Start every shard again, as `make` gives it for the next epoch."""
        self._waits.check_open()
        self._waits.runtime.send(self._waits.core.next_epoch, [self._id], is_edit=True)

    def __iter__(self) -> NoReturn:
        raise TypeError("a dataset is read on the workers: pass it to `schedule` or `epoch`")

    __next__ = __iter__
