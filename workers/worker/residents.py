"""What handles stand for inside a worker.

The coordinator installs a resident in every worker for each handle. A handle then pickles as
its bare id, and unpickling asks the resident what the closure should get in its place.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workers.errors import SerializationError
from workers.slate import STORES
from workers.wire.messages import Failure, Load, Store
from workers.wire.serialization import unpack
from workers.wire.tensors import watching
from workers.worker.context import WorkerInfo, here

if TYPE_CHECKING:
    from workers.worker.loop import Worker

# In the user's process: the live handles, so that one which a closure returns is itself again.
originals: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def resolve(handle: int) -> Any:
    if here.worker is not None and handle in here.worker.residents:
        return here.worker.residents[handle].get()
    if here.worker is None and handle in originals:
        return originals[handle]
    raise SerializationError(
        "a handle works only in its coordinator's process and in closures, for as long as the "
        "program keeps it"
    )


class Resident:
    def open(self, worker: "Worker", handle: int) -> None:
        self.worker = worker
        self.handle = handle

    def get(self) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        pass


class BuildFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Broken(Resident):
    """In place of a resident that could not be built: fails each closure that takes it."""

    def __init__(self, failure: Failure) -> None:
        self._failure = failure

    def get(self) -> Any:
        raise BuildFailed(self._failure)


class PerWorkerValue(Resident):
    def __init__(
        self, make: Callable[[WorkerInfo], Any], close: Callable[[Any], object] | None
    ) -> None:
        self._make = make
        self._close = close

    def open(self, worker: "Worker", handle: int) -> None:
        self._value = self._make(worker.info)

    def get(self) -> Any:
        return self._value

    def close(self) -> None:
        if self._close is not None:
            self._close(self._value)


class SharedValue(Resident):
    """The host's copy, which the supervisor keeps. It counts its changes on the slate."""

    _stores = _version = -1
    _was_written: Callable[[], bool] | None = None

    def get(self) -> Any:
        if self._was_written is not None and self._was_written():
            self._stores = self._version = -1  # a closure changed a tensor, so load it afresh
        if (stores := self.worker.birth.slate.words[STORES]) != self._stores:
            answer = self._ask()
            if answer.value is not None:
                with watching() as self._was_written:
                    self._value = unpack(answer.value, read_only=True)
            self._stores, self._version = stores, answer.version
        return self._value

    def _ask(self) -> Store:
        link = self.worker.to_supervisor
        link.send(Load(self.handle, self._version))
        while not (answers := link.receive()):
            pass
        assert isinstance(answers[0], Store)
        return answers[0]
