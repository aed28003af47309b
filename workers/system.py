"""The clock, sockets and threads that a supervisor, worker or server runs on.

Whatever waits or tells the time in those three goes through here, so that `coordinator.testing`
can run them unchanged in virtual time.
"""

import select
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any, TypeVar

from workers.handover import Handover
from workers.wire.link import Link
from workers.wire.switchboard import Switchboard
from workers.worker.coroutines import run_coroutine
from workers.worker.gate import Gate

T = TypeVar("T")


class System:
    now: Callable[[], float] = time.monotonic

    def hostname(self) -> str:
        return socket.gethostname()

    def socketpair(self) -> tuple[socket.socket, socket.socket]:
        return socket.socketpair()

    def switchboard(self) -> Switchboard:
        return Switchboard()

    def wait_for(self, link: Link, seconds: float) -> bool:
        """Whether, within `seconds`, the link has something to read or room for its backlog."""
        ready = select.poll()
        ready.register(link.socket, select.POLLIN | (select.POLLOUT if link.backlog_bytes else 0))
        return bool(ready.poll(seconds * 1000))

    def lock(self) -> threading.Lock:
        return threading.Lock()

    def queue(self) -> Handover[Any]:
        return Handover()

    def start_thread(self, work: Callable[[], object]) -> None:
        threading.Thread(target=work, daemon=True).start()

    def offload(self, work: Callable[..., T], *args: Any) -> Awaitable[T]:
        """For an `async def` closure: do what blocks on another thread."""
        import anyio.to_thread

        return anyio.to_thread.run_sync(work, *args)

    def run_coroutine(
        self, coroutine: "CoroutineType[Any, Any, Any]", gate: Gate, backend: str
    ) -> Any:
        return run_coroutine(coroutine, gate, backend)


REAL = System()
