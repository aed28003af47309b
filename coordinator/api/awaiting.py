"""`open_coordinator`, for trio and asyncio."""

import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, Unpack, overload

import anyio.abc
import sniffio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from coordinator.api.base import BaseCoordinator, Keywords, session_of
from coordinator.api.partial_runs import PartialRun
from coordinator.api.reports import Reports
from coordinator.api.steps import ErrorKinds, Step, plan_steps
from coordinator.api.streams import AsyncStream, Completions, run_epoch
from coordinator.api.values import AsyncRemoteValue, fetch_all
from coordinator.observing.diagnostics import Probes, diagnose
from coordinator.runtime.modes import Awaiting
from coordinator.scheduling.options import DEFAULT_OPTIONS, ScheduleOptions, check_options
from coordinator.state.handles import Shared
from workers.common.remote.variable import Variable
from workers.common.waiting.modes import Async
from workers.diagnostics.report import HostReport

if TYPE_CHECKING:
    from coordinator.checkpoints.handle import Checkpoints

T = TypeVar("T")
P = ParamSpec("P")

YIELD_EVERY = 256  # A turn of the event loop costs as much as ten calls of `schedule`.


class AsyncCoordinator(BaseCoordinator[Async]):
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
        closures = self._closures
        is_turn = next(self._calls) % YIELD_EVERY == 0
        await (checkpoint() if is_turn else checkpoint_if_cancelled())
        checked = check_options(**options) if options else DEFAULT_OPTIONS
        closure = closures.prepare(fn, args, kwargs, checked)
        if not closures.try_enqueue(closure):
            await closures.enqueue_or_discard(closure)
        return AsyncRemoteValue(closures, closure)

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
        return await self._closures.join(timeout)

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
        return AsyncStream(Completions(self._closures, handles))

    async def cancel_all(self) -> None:
        await self._closures.cancel_all()
        await checkpoint()

    async def share(self, value: T) -> Shared[T, Async]:
        return await self._session.share(value)

    async def host(
        self,
        cls: type,
        *args: Any,
        kwargs: Keywords = None,
        name: str | None = None,
        replicated: bool = False,
    ) -> Any:
        return await self._session.hosting.host(cls, args, kwargs, name, replicated)

    async def variable(
        self,
        array: Any,
        shards: int = 1,
        name: str | None = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        replicated: bool = False,
    ) -> Variable[Async]:
        return await self._session.hosting.variable(array, shards, name, shape, dtype, replicated)

    async def epoch(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[T]:
        return await run_epoch(self._closures, fn, args, kwargs, check_options(**options))

    def steps(
        self,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        accumulate: int = 1,
        stop: int | None = None,
        epochs: int | None = None,
        max_staleness: int = 0,
        backups: bool | None = None,
        skip: ErrorKinds = (),
        checkpoints: "Checkpoints[Async] | Literal[False] | None" = None,
        save_seconds: float = 60.0,
        save_on: int | Iterable[int] = (),
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> AsyncStream[Step[T]]:
        prepare = partial(self._closures.prepare, fn, args, kwargs)
        plan = partial(
            plan_steps,
            self._closures,
            prepare,
            options,
            accumulate,
            stop,
            epochs,
            max_staleness,
            backups,
            skip,
        )
        return AsyncStream(self._steps(plan, checkpoints, save_seconds, save_on))

    async def gang(
        self,
        n: int,
        fn: Callable[..., T | Coroutine[Any, Any, T]],
        *args: Any,
        rendezvous: bool = False,
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> list[AsyncRemoteValue[T]]:
        closures, checked = self._closures, check_options(**options)
        members = await closures.start_gang(n, fn, args, kwargs, checked, rendezvous)
        return [AsyncRemoteValue(closures, member) for member in members]

    async def partial_run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        feeds: Iterable[str] = (),
        fetches: Iterable[str],
        kwargs: Keywords = None,
        **options: Unpack[ScheduleOptions],
    ) -> PartialRun[Async]:
        return await self._partial_run(fn, args, feeds, fetches, kwargs, options)

    def reports(
        self, handles: Iterable[AsyncRemoteValue[T]]
    ) -> AsyncStream[tuple[AsyncRemoteValue[T], Any]]:
        return AsyncStream(Reports(self._closures, handles))

    async def diagnostics(
        self, probes: Probes | None = None, *, timeout: float = 30.0
    ) -> list[HostReport]:
        await checkpoint()
        return await diagnose(self._session.waits, probes, timeout)

    async def aclose(self) -> None:
        """Cancel what is left and stop every process, even inside a cancelled scope."""
        with anyio.CancelScope(shield=True):
            try:
                await self._session.save_before_closing()
            finally:
                self._session.start_closing()
                await self._closed.wait()

    def _start(self) -> None:
        self._closed = anyio.Event()
        self._calls = itertools.count(1)

    def _native_backend(self) -> str:
        return sniffio.current_async_library()

    async def _run_loop(self, task_status: anyio.abc.TaskStatus[None]) -> None:
        try:
            await self._session.serve(task_status.started)
        finally:
            self._closed.set()


def _opening(
    like: Callable[P, BaseCoordinator[Any]],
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
        session, error = session_of(coordinator), None
        async with anyio.create_task_group() as tasks:
            try:
                with anyio.CancelScope(shield=True):
                    await tasks.start(coordinator._run_loop)
                await session.started()
                try:
                    yield coordinator
                except (Exception, SystemExit):
                    await session.leave_after_error()
                    raise
                await session.leave()
            except BaseException as raised:
                error = raised  # It is raised outside, or the task group would wrap it.
            session.note_ending(error)
            await coordinator.aclose()
        if error is not None:
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame.

    vars(open_coordinator)["__signature__"] = inspect.signature(like)  # `help` shows this.
    return open_coordinator


open_coordinator = _opening(BaseCoordinator)
