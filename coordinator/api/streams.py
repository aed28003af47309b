"""Results as they come: `map`, `as_completed` and `epoch`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, Self, TypeVar

import msgspec

from coordinator.api.session import Session
from coordinator.api.values import BaseValue
from coordinator.core.closure import SUCCEEDED, Closure, Options
from coordinator.core.shards import Loan
from workers.errors import ClosureCancelled
from workers.modes import drive

T = TypeVar("T")

END: Any = object()
MAX_IDLE_STEPS = 1000  # in a row, in an epoch, that take no record


class Window:
    """Some closures, handed back as they settle or in the order in which they were added."""

    def __init__(self, session: Session, *, ordered: bool) -> None:
        self._session = session
        self._ordered = ordered
        self._members: dict[Closure, None] = {}
        self._line: deque[Closure] = deque()

    def __len__(self) -> int:
        return len(self._members)

    def add(self, closure: Closure) -> None:
        self._members[closure] = None
        with self._session.runtime.lock:
            if self._ordered or closure.is_settled:
                self._line.append(closure)
            else:
                closure.watch(partial(self._line.append, closure))

    async def take(self) -> Closure:
        """The next settled closure. A result that is in hand comes before the queue's error."""
        line = self._line
        if not (line and line[0].state == SUCCEEDED):
            queue = self._session.queue
            await self._session.until(lambda: queue.error or (line and line[0].is_settled))
            if not (line and line[0].state == SUCCEEDED) and not queue.is_closed:
                await self._session.until_or_error(lambda: True)
            await self._session.until(lambda: line and line[0].is_settled)
        del self._members[closure := line.popleft()]
        return closure

    def empty(self) -> list[Closure]:
        members, self._members = list(self._members), {}
        return members


class Source:
    async def take(self) -> Any:
        """The next item, or END."""

    def close(self, *, from_finalizer: bool = False) -> None:
        pass


class Completions(Source):
    def __init__(self, session: Session, handles: Iterable[BaseValue[Any]]) -> None:
        self._window = Window(session, ordered=False)
        self._handles = {own(session, handle)._closure: handle for handle in handles}
        for closure in self._handles:
            self._window.add(closure)

    async def take(self) -> Any:
        return self._handles.pop(await self._window.take()) if self._window else END


class Mapped(Source):
    def __init__(
        self,
        session: Session,
        prepare: Callable[[Any], Closure],
        items: Iterator[Any],
        ordered: bool,
    ) -> None:
        self._session = session
        self._prepare = prepare
        self._items = items
        self._window = Window(session, ordered=ordered)
        self._unqueued: Closure | None = None
        self._batch = 1
        self._was_interrupted = False

    async def take(self) -> Any:
        if self._was_interrupted:
            raise ClosureCancelled("Ctrl-C has cancelled the rest of this `map`; start another")
        try:
            return await self._take()
        except KeyboardInterrupt:  # it lands on any line, so an item may have been dropped
            self._was_interrupted = True
            self.close()
            raise

    def close(self, *, from_finalizer: bool = False) -> None:
        session, rest, self._items = self._session, self._window.empty(), iter(())
        if self._unqueued is not None:
            session.discard(self._unqueued)
            self._unqueued = None
        if rest and from_finalizer:
            session.runtime.post(partial(session.cancel_now, rest))
        else:
            session.cancel(rest)

    async def _take(self) -> Any:
        await self._fill()
        if not self._window:
            return END
        closure = await self._window.take()
        if closure.state != SUCCEEDED:
            await self._session.succeeded(closure, blame_root=True)
        self._batch = closure.function.pace.batch
        return self._session.value(closure)

    async def _fill(self) -> None:
        """Keep every worker two batches ahead, and read no further than that."""
        session, window = self._session, self._window
        ahead = 2 * max(len(session.machine.fleet.workers), 1) * (self._batch + 1)
        while len(window) < ahead:
            if self._unqueued is None:
                if (item := next(self._items, END)) is END:
                    return
                self._unqueued = self._prepare(item)
            if not window:
                await session.enqueue(self._unqueued)
            elif not session.runtime.submit(self._unqueued):
                return
            window.add(self._unqueued)
            self._unqueued = None


class _BaseStream:
    def __init__(self, source: Source) -> None:
        self._source = source

    async def _take(self) -> Any:
        try:
            return await self._source.take()
        except Exception:
            self._source.close()
            raise

    def __del__(self) -> None:
        self._source.close(from_finalizer=True)


class Stream(_BaseStream, Generic[T]):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item: T = drive(self._take())
        if item is END:
            raise StopIteration
        return item

    def close(self) -> None:
        self._source.close()


class AsyncStream(_BaseStream, Generic[T]):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        item: T = await self._take()
        if item is END:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        self._source.close()


async def epoch(
    session: Session, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, options: Options
) -> list[Any]:
    prepare = partial(
        session.prepare, fn, args, kwargs, msgspec.structs.replace(options, in_epoch=True)
    )
    session.discard(sample := prepare())
    if not isinstance(supply := sample.placement, Loan):
        raise ValueError("`epoch` needs a dataset among the closure's arguments")
    ahead = 2 * len(supply.datasets[0].all)
    window = Window(session, ordered=False)
    loans: dict[Closure, Any] = {}
    results: dict[int, Any] = {}
    idle_steps = 0
    try:
        await session.until_or_error(lambda: True)
        while True:
            while len(window) < ahead and not supply.is_hopeless:
                closure = prepare()
                loans[closure] = closure.placement
                if not window:
                    await session.submit(closure)
                elif not session.runtime.submit(closure):
                    session.discard(closure)
                    del loans[closure]
                    break
                window.add(closure)
            if not window:
                break
            await session.succeeded(closure := await window.take(), blame_root=True)
            taken = loans.pop(closure).taken
            if closure.value is not None:
                results[closure.number] = session.value(closure)
                idle_steps = 0 if taken else idle_steps + 1
            if idle_steps >= MAX_IDLE_STEPS:
                raise ValueError(
                    f"{closure.name!r} took no record {MAX_IDLE_STEPS} times in a row, so the "
                    "epoch would never end. Call `next` on the dataset in the closure."
                )
    finally:
        session.cancel(window.empty())
    for dataset in supply.datasets:
        session.call(dataset.next_epoch)
    return [results[number] for number in sorted(results)]


def own(session: Session, handle: Any) -> BaseValue[Any]:
    if not isinstance(handle, BaseValue):
        raise TypeError(f"expected handles from `schedule`, not {type(handle).__name__}")
    if handle._session is not session:
        raise ValueError(f"{handle!r} belongs to another coordinator")
    return handle
