"""The only difference between the two APIs: how to wait."""

import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

from workers.handover import Handover
from workers.modes import drive

T = TypeVar("T")

# One to ring, from the loop's thread, and one to wait for that for at most so many seconds.
Alarm = tuple[Callable[[], object], Callable[[float], Awaitable[None]]]


class Mode(Protocol):
    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any: ...
    def now(self) -> float: ...
    def alarm(self) -> Alarm: ...
    async def offload(self, work: Callable[[], T]) -> T: ...


class Blocking:
    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return drive(coroutine)

    def now(self) -> float:
        return time.monotonic()

    def alarm(self) -> Alarm:
        bell: Handover[None] = Handover()

        async def wait(seconds: float) -> None:
            try:
                bell.get(timeout=seconds if seconds < threading.TIMEOUT_MAX else None)
            except queue.Empty:
                return

        return lambda: bell.put(None), wait

    async def offload(self, work: Callable[[], T]) -> T:
        return work()


class Awaiting:
    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine

    def now(self) -> float:
        import anyio

        return anyio.current_time()

    def alarm(self) -> Alarm:
        import anyio

        event = anyio.Event()

        async def wait(seconds: float) -> None:
            with anyio.move_on_after(seconds):
                await event.wait()

        return event.set, wait

    async def offload(self, work: Callable[[], T]) -> T:
        import anyio.to_thread

        return await anyio.to_thread.run_sync(work)
