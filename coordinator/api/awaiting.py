"""`open_coordinator`, for trio and asyncio."""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, ParamSpec, TypeVar, Unpack, overload

import anyio.abc
import sniffio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from coordinator.api import checks, streams
from coordinator.api.base import BaseCoordinator, Keywords, ScheduleOptions
from coordinator.api.checks import DEFAULT_OPTIONS
from coordinator.api.handles import Shared
from coordinator.api.modes import Awaiting
from coordinator.api.partial import PartialRun
from coordinator.api.streams import AsyncStream, Completions
from coordinator.api.together import Reports, start_gang
from coordinator.api.values import AsyncRemoteValue, fetch_all
from coordinator.observing.diagnostics import Probes, diagnose
from workers.diagnostics.report import HostReport
from workers.variable import Variable

P = ParamSpec("P")
T = TypeVar("T")

YIELD_EVERY = 256  # a turn of the event loop costs as much as ten calls of `schedule`


class AsyncCoordinator(BaseCoordinator):
    """What `open_coordinator` gives. Each method does what `Coordinator`'s does.

    Cancelling a call ends only the wait: `schedule` has then queued nothing, `epoch` has
    cancelled its steps, and a `cancel_all` or a call to a server runs to its end.
    """

    _mode = Awaiting()

    def __init__(self, *args: object, **options: object) -> None:
        raise TypeError("nothing would run it; write `async with open_coordinator(...) as c`")

    @overload
    async def schedule(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> AsyncRemoteValue[T]: ...

    @overload
    async def schedule(
        self,
        fn: Callable[..., T],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> AsyncRemoteValue[T]: ...

    async def schedule(
        self, fn: Callable[..., Any], *args: Any, kwargs: Keywords = None, **options: Any
    ) -> AsyncRemoteValue[Any]:
        session = self._session
        is_turn = session.queue.scheduled % YIELD_EVERY == YIELD_EVERY - 1
        await (checkpoint() if is_turn else checkpoint_if_cancelled())
        checked = checks.options(**options) if options else DEFAULT_OPTIONS
        closure = session.prepare(fn, args, kwargs, checked)
        if not session.runtime.submit(closure):
            await session.submit(closure)
        return AsyncRemoteValue(session, closure)

    def map(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        iterable: Iterable[Any],
        *args: Any,
        ordered: bool = True,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> AsyncStream[T]:
        return AsyncStream(self._mapped(fn, iterable, args, ordered, kwargs, options))

    async def join(self, timeout: float | None = None) -> bool:
        await checkpoint()
        return await self._session.join(timeout)

    @overload
    async def fetch(self, structure: AsyncRemoteValue[T]) -> T: ...
    @overload
    async def fetch(self, structure: list[AsyncRemoteValue[T]]) -> list[T]: ...
    @overload
    async def fetch(self, structure: object) -> Any: ...

    async def fetch(self, structure: Any) -> Any:
        await checkpoint()
        return await fetch_all(structure)

    def as_completed(
        self, handles: Iterable[AsyncRemoteValue[T]]
    ) -> AsyncStream[AsyncRemoteValue[T]]:
        return AsyncStream(Completions(self._session, handles))

    async def cancel_all(self) -> None:
        await self._session.cancel_all()
        await checkpoint()

    async def share(self, value: T) -> Shared[T]:
        return await self._share(value)

    async def host(
        self, cls: type, *args: Any, kwargs: Keywords = None, name: str | None = None
    ) -> Any:
        return await self._state.host(cls, args, kwargs, name)

    async def variable(self, array: Any, shards: int = 1, name: str | None = None) -> Variable:
        return await self._state.variable(array, shards, name)

    async def epoch(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[T]:
        return await streams.epoch(self._session, fn, args, kwargs, checks.options(**options))

    async def gang(
        self,
        n: int,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        rendezvous: bool = False,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[AsyncRemoteValue[T]]:
        session, checked = self._session, checks.options(**options)
        members = await start_gang(session, n, fn, args, kwargs, checked, rendezvous)
        return [AsyncRemoteValue(session, member) for member in members]

    async def partial_run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        feeds: Iterable[str] = (),
        fetches: Iterable[str],
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> PartialRun:
        return await self._partial_run(fn, args, feeds, fetches, kwargs, options)

    def reports(
        self, handles: Iterable[AsyncRemoteValue[T]]
    ) -> AsyncStream[tuple[AsyncRemoteValue[T], Any]]:
        return AsyncStream(Reports(self._session, handles))

    async def diagnostics(
        self, probes: Probes | None = None, *, timeout: float = 30.0
    ) -> list[HostReport]:
        await checkpoint()
        return await diagnose(self._session, probes, timeout)

    async def aclose(self) -> None:
        """Cancel what is left and stop every process, even inside a cancelled scope."""
        self._session.start_closing()
        with anyio.CancelScope(shield=True):
            await self._closed.wait()

    def _start(self) -> None:
        self._closed = anyio.Event()

    def _native_backend(self) -> str:
        return sniffio.current_async_library()

    async def _run_loop(self, task_status: anyio.abc.TaskStatus[None]) -> None:
        try:
            await self._session.runtime.run(task_status.started)
            self._session.finish_closing()
        finally:
            self._closed.set()


def _opening(
    like: Callable[P, BaseCoordinator],
) -> Callable[P, AbstractAsyncContextManager[AsyncCoordinator]]:
    """Gives `open_coordinator` the signature of a class."""
    initialize: Callable[..., None] = BaseCoordinator.__init__

    @asynccontextmanager
    async def open_coordinator(
        *args: P.args, **options: P.kwargs
    ) -> AsyncIterator[AsyncCoordinator]:
        """A coordinator on the running event loop, with the options of `Coordinator`."""
        await checkpoint()
        coordinator = object.__new__(AsyncCoordinator)
        initialize(coordinator, *args, **options)
        session, error = coordinator._session, None
        async with anyio.create_task_group() as tasks:
            try:
                with anyio.CancelScope(shield=True):
                    await tasks.start(coordinator._run_loop)
                await session.started()
                yield coordinator
                await session.leave()
            except BaseException as raised:
                error = raised  # raised outside, or the task group would wrap it
            await coordinator.aclose()
        if error is not None:
            try:
                raise error
            finally:
                del error  # its traceback holds this frame

    vars(open_coordinator)["__signature__"] = inspect.signature(like)  # for `help`
    return open_coordinator


open_coordinator = _opening(BaseCoordinator)
