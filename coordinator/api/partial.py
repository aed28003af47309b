"""A step that is fed and fetched in parts while it runs."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from coordinator.api import checks
from coordinator.api.session import Session
from coordinator.core.closure import CANCELLED, FAILED, Closure, Options
from coordinator.core.talk import Exchange
from workers.cancellation import CancellationManager
from workers.modes import drive
from workers.wire.messages import Payload
from workers.wire.serialization import unpack
from workers.worker.talk import check_unused


class PartialRun:
    """It is open until it is closed, or every feed and fetch has been used. Dropping it while
    it is open cancels it. In the async API, `fetch` and `close` are awaited.
    """

    def __init__(self, session: Session, closure: Closure, exchange: Exchange) -> None:
        self.cancellation_manager = CancellationManager(session.queue.cancellation_manager)
        self._session = session
        self._closure = closure
        self._exchange = exchange
        self._fed: set[str] = set()
        self._fetched: set[str] = set()
        self._handles: list[Any] = []
        session.tie(closure, self.cancellation_manager)

    def feed(self, **values: Any) -> None:
        """Supply some of the declared feeds, each once. It does not wait."""
        session = self._session
        session.check_open()
        for name in values:
            check_unused(name, self._exchange.feeds, self._fed, "feed")
        if self._closure not in session.open_runs:
            raise ValueError("this partial run is closed; start another")
        payloads: dict[str, Payload | None] = {}
        for name, value in values.items():
            payloads[name], handles = session.packer.pack(value, f"the feed {name!r}")
            self._handles += handles
        self._fed |= values.keys()
        session.runtime.tell(partial(session.machine.dispatcher.talk.feed, self._closure, payloads))
        self._finish_if_used_up()

    def fetch(self, name: str, timeout: float | None = None) -> Any:
        """Wait for the closure to give one of the declared fetches, and return it, once.

        Raises `ValueError` rather than wait while the closure waits for a feed.
        """
        return self._session.mode.run(self._fetch(name, timeout))

    def close(self) -> Any:
        """Wait for the closure, and return its result or raise its error.

        If it goes on to take a feed that was never supplied, it is stopped there, and this
        returns None, as it does for a run that was cancelled.
        """
        return self._session.mode.run(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        drive(self._leave(kind))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._leave(kind)

    async def _open(self) -> None:
        session, closure = self._session, self._closure
        await session.submit(closure)
        with session.runtime.lock:
            session.open_runs[closure] = self._exchange
        self._abandon = weakref.finalize(
            self, session.runtime.post, partial(_drop, session, closure)
        )
        self._abandon.atexit = False

    async def _fetch(self, name: str, timeout: float | None) -> Any:
        session, closure, exchange = self._session, self._closure, self._exchange
        check_unused(name, exchange.fetches, self._fetched, "fetch")

        def is_over() -> bool:
            return name in exchange.given or closure.is_settled or exchange.is_starved

        if not await session.until(is_over, timeout):
            raise TimeoutError(f"{closure} did not give {name!r} within {timeout:g} s")
        if name not in exchange.given:
            if not closure.is_settled:
                raise ValueError(f"{name!r} is not ready: feed {exchange.awaited!r} first")
            await session.succeeded(closure)
            raise ValueError(f"{closure} returned without giving {name!r}")
        self._fetched.add(name)
        value = unpack(exchange.given.pop(name))
        self._finish_if_used_up()
        return value

    async def _close(self) -> Any:
        session, closure = self._session, self._closure
        self._finish()
        await session.until(lambda: closure.is_settled, on=closure)
        self._exchange.given.clear()
        if closure.state == CANCELLED and closure.failure is None:
            return None
        await session.succeeded(closure)
        return session.value(closure)

    async def _leave(self, kind: type[BaseException] | None) -> None:
        if kind is None:
            await self._close()
            return
        self.cancellation_manager.start_cancel()
        self._finish()
        if issubclass(kind, Exception):
            await self._session.until(lambda: self._closure.is_settled, on=self._closure)
            if self._closure.state == FAILED:  # its error wins over the caller's
                await self._session.succeeded(self._closure)

    def _finish_if_used_up(self) -> None:
        exchange = self._exchange
        if len(self._fed) == len(exchange.feeds) and len(self._fetched) == len(exchange.fetches):
            self._finish()

    def _finish(self) -> None:
        if self._abandon.detach():
            self._session.runtime.tell(partial(self._session.finish_run, self._closure))


async def open_run(
    session: Session,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Any,
    options: Options,
    feeds: Iterable[str],
    fetches: Iterable[str],
) -> PartialRun:
    exchange = Exchange(_names("feeds", feeds), _names("fetches", fetches))
    if not exchange.fetches:
        raise ValueError("a partial run needs at least one name in `fetches`")
    await session.until_or_error(lambda: True)  # so that the parent manager is a live one
    run = PartialRun(session, session.prepare_placed(fn, args, kwargs, options, exchange), exchange)
    await run._open()
    return run


def _drop(session: Session, closure: Closure) -> None:
    session.open_runs.pop(closure, None)
    session.cancel_now([closure])


def _names(what: str, names: Iterable[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"`{what}` must be distinct strings, not {names}")
    checks.texts(what, names)
    return names
