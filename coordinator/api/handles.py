"""Handles to what lives in every worker: per-worker values, shared values and datasets."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from coordinator.api import checks
from coordinator.api.session import Session
from coordinator.core.shards import Shards
from workers.wire.messages import Payload
from workers.wire.serialization import Buffers, Handle
from workers.worker.residents import PerWorkerValue, Resident, SharedValue, originals, resolve

T = TypeVar("T")

handle_ids = itertools.count(1)  # over all coordinators of this process


def pack_lasting(
    session: Session, value: object, what: str, buffers: Buffers = Buffers.KEEP
) -> tuple[Payload, list[Any]]:
    session.check_open()
    payload, handles = session.packer.pack(value, what, buffers)
    if any(handle._id in session.datasets for handle in handles):
        raise ValueError(f"{what} cannot hold a dataset; pass that to the closure itself")
    return payload, handles


def install(session: Session, handle: Handle, resident: Resident, what: str) -> None:
    """Have every worker build `resident`, and keep it for as long as `handle` lives."""
    payload, inner = pack_lasting(session, resident, what)
    id = handle._id
    originals[id] = handle
    session.packer.own_handles.add(id)
    session.runtime.tell(partial(session.machine.residents.install, id, payload))

    def forget(inner: list[Any]) -> None:
        session.packer.own_handles.discard(id)
        session.datasets.pop(id, None)
        session.machine.residents.forget(id)

    on_drop(session, handle, partial(forget, inner))


def on_drop(session: Session, handle: object, job: Callable[[], object]) -> None:
    finalizer = weakref.finalize(handle, session.runtime.post, job)
    finalizer.atexit = False


class _WorkerHandle(Handle):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._id = next(handle_ids)

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return resolve, (self._id,)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._id}>"


class PerWorker(_WorkerHandle, Generic[T]):
    """A closure that takes this gets the value that was built in its worker."""

    def __init__(
        self, session: Session, make: Callable[[Any], T], close: Callable[[T], object] | None
    ) -> None:
        super().__init__(session)
        checks.function("make", make)
        if close is not None:
            checks.function("close", close)
        install(session, self, PerWorkerValue(make, close), "the per-worker value")


class Shared(_WorkerHandle, Generic[T]):
    """A closure that takes this gets the host's copy, in which arrays are read-only."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        install(session, self, SharedValue(), "the shared value")

    def set(self, value: T) -> Any:
        """Give closures that start from now on a new version. Waits until every host has it."""
        return self._session.mode.run(self._set(value))

    async def _set(self, value: T) -> None:
        session, residents, id = self._session, self._session.machine.residents, self._id
        payload, self._inner = pack_lasting(session, value, "the shared value", Buffers.PUBLISH)
        version = session.call(partial(residents.store, id, payload))
        await session.until(partial(residents.is_everywhere, id, version))


class Dataset(_WorkerHandle):
    """A closure that takes this gets an iterator over one shard, from where it was left."""

    def __init__(self, session: Session, make: Callable[[Any], Any], count: int, seed: int) -> None:
        from workers.worker.datasets import DatasetReader

        super().__init__(session)
        install(session, self, DatasetReader(make, count), "the dataset's function")
        self._shards = session.datasets[self._id] = Shards(self._id, count, seed)

    @property
    def epoch(self) -> int:
        return self._shards.epoch

    def next_epoch(self) -> None:
        """Start every shard again, as `make` gives it for the next epoch."""
        self._session.check_open()
        self._session.runtime.tell(self._shards.next_epoch)

    def __iter__(self) -> Any:
        raise TypeError("a dataset is read on the workers: pass it to `schedule` or `epoch`")

    __next__ = __iter__
