"""The handle to a scheduled closure, and fetching a whole structure of them."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Set, ValuesView
from types import CoroutineType
from typing import Any, Generic, NoReturn, TypeVar

from coordinator.api.session import Session
from coordinator.core.closure import FAILED, STATE_NAMES, SUCCEEDED, Closure
from workers.errors import SerializationError
from workers.modes import drive

T = TypeVar("T")

_UNREAD: Any = object()


class NoChaining(SerializationError, ValueError):
    pass


class BaseValue(Generic[T]):
    __slots__ = ("__weakref__", "_closure", "_session", "_value")

    def __init__(self, session: Session, closure: Closure) -> None:
        self._session = session
        self._closure = closure
        self._value: T = _UNREAD

    def done(self) -> bool:
        """Whether the closure has settled: with a value, an error, or cancelled."""
        return self._closure.state >= SUCCEEDED

    def cancel(self) -> None:
        """Stop this closure and no other. It settles once it has really stopped."""
        self._session.cancel([self._closure])

    def _read(self) -> T:
        if self._value is _UNREAD:
            self._value = self._session.value(self._closure)
        return self._value

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._closure}, {STATE_NAMES[self._closure.state]}>"

    def __reduce__(self) -> NoReturn:
        raise NoChaining("a RemoteValue cannot be an argument; fetch it and pass the result")


class RemoteValue(BaseValue[T]):
    """The outcome of a closure. Dropping it cancels nothing."""

    __slots__ = ()

    def fetch(self, timeout: float | None = None) -> T:
        """Wait for the closure, and return its result or raise its error.

        Raises `ClosureCancelled` if it was cancelled, and `TimeoutError` after `timeout`.
        """
        if self._closure.state != SUCCEEDED or timeout is not None:
            drive(self._session.succeeded(self._closure, timeout))
        return self._read()


class AsyncRemoteValue(BaseValue[T]):
    """A `RemoteValue` of the async API."""

    __slots__ = ()

    async def fetch(self, timeout: float | None = None) -> T:
        """As `RemoteValue.fetch`. Cancelling the wait leaves the closure running."""
        if self._closure.state != SUCCEEDED or timeout is not None:
            await self._session.succeeded(self._closure, timeout)
        return self._read()


async def fetch_all(structure: Any) -> Any:
    if isinstance(structure, Iterator | Set | ValuesView | deque):
        structure = list(structure)
    values = _handles_in(structure)
    for value in values:
        closure, session = value._closure, value._session
        if closure.state == SUCCEEDED:
            continue
        await session.until(value.done, on=closure)
        if closure.state == FAILED and not closure.options.isolate and session.queue.error:
            await session.until_or_error(lambda: True)  # it may not have been the first to fail
        root = closure.failure
        # An error that was reported already is raised again only for its own closure.
        is_relevant = root is not None and (
            root is session.queue.error
            or any(
                each._closure.state == FAILED and each._closure.failure is root for each in values
            )
        )
        await session.succeeded(closure, blame_root=is_relevant)
    return _replace(structure, BaseValue._read)


def _handles_in(structure: Any) -> list[BaseValue[Any]]:
    values: list[BaseValue[Any]] = []
    _replace(structure, values.append)
    return values


def _replace(structure: Any, replace: Callable[[BaseValue[Any]], Any]) -> Any:
    if isinstance(structure, BaseValue):
        return replace(structure)
    if isinstance(structure, dict):
        result = copy.copy(structure)  # keeps a subclass, and a defaultdict's factory
        for key, item in structure.items():
            result[key] = _replace(item, replace)
        return result
    if isinstance(structure, list | tuple):
        items = [
            replace(item) if isinstance(item, BaseValue) else _replace(item, replace)
            for item in structure
        ]
        return getattr(structure, "_make", type(structure))(items)
    if isinstance(structure, Set | ValuesView | deque) and _handles_in(list(structure)):
        return _replace(list(structure), replace)
    if isinstance(structure, CoroutineType):
        raise TypeError(
            f"{structure.__qualname__}() has not been awaited; await it to get its handle"
        )
    return structure
