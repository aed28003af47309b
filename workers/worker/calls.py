"""A worker's calls to the servers."""

import inspect
import itertools
import threading
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from workers.cancellation import raise_if_cancelled
from workers.errors import Interrupted
from workers.hosted import Call, Hosted, Remote
from workers.modes import drive
from workers.variable import Layout, Variable
from workers.wire.failures import rebuild
from workers.wire.link import Link, LinkClosed
from workers.wire.messages import Directory, Invoke, Reply, Stamp
from workers.wire.serialization import Buffers, pack, unpack
from workers.worker.context import is_upstream
from workers.worker.residents import Resident

if TYPE_CHECKING:
    from workers.worker.loop import Worker


class HostedObject(Resident):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def get(self) -> Hosted:
        return Hosted(self.worker.servers, self.handle, self._remote)


class HostedVariable(Resident):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def get(self) -> Variable:
        return Variable(self.worker.servers, self.handle, self._layout)


class ServerCalls:
    """Interrupts are held throughout a call. A cancel may give up on a read, but a write is
    seen through, so that nothing is still writing when the closure counts as stopped.
    """

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._directory: dict[int, tuple[int, str]] = {}
        self._links: dict[int, Link] = {}  # by the server's id
        self._numbers = itertools.count()
        self._system = worker.birth.system
        self._lock = self._system.lock()
        self._is_disowned = False

    def update(self, directory: Directory) -> None:
        self._directory = directory.servers

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        running = self._worker.gate.coroutine
        if running is None or threading.get_ident() != self._worker.thread:
            return drive(coroutine)
        awaitable = self._offload(coroutine)
        # For Python's "never awaited" warning.
        awaitable.__qualname__ = coroutine.__qualname__  # type: ignore[attr-defined]
        return awaitable

    async def call(self, calls: Sequence[Call]) -> list[Any]:
        if self._is_disowned:
            raise RuntimeError("a handle does not work in a process that a closure has forked")
        with self._worker.gate.hold(), self._lock:
            replies = self._exchange(calls)
            values = [unpack(reply.value) for reply in replies if reply.value is not None]
        for reply in replies:
            if reply.failure is not None:
                raise rebuild(reply.failure)
        if len(values) < len(replies):
            self._worker.gate.spend()
            raise Interrupted("the closure was cancelled during a call to a server")
        return values

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def disown(self) -> None:
        self.close()
        self._is_disowned = True

    async def _offload(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await self._system.offload(self._drive_on_thread, coroutine)
        finally:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                coroutine.close()  # a cancel came first, which is no cause for a warning

    def _drive_on_thread(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        with self._worker.visiting():
            return drive(coroutine)

    def _exchange(self, calls: Sequence[Call]) -> list[Reply]:
        """One reply for each call. An empty one means that the closure is cancelled."""
        writes = any(call.writes for call in calls)
        routes = [self._connect(call.remote) for call in calls]
        invokes = [self._invoke(call, link) for call, (_, link) in zip(calls, routes, strict=True)]
        for invoke, (_, link) in zip(invokes, routes, strict=True):
            link.send(invoke)
        replies: dict[int, Reply] = {}  # answers to abandoned reads land here too, unread
        for call, invoke, (server, link) in zip(calls, invokes, routes, strict=True):
            while invoke.number not in replies:
                if self._await_more(call.remote, server, link, replies) or writes:
                    continue
                raise_if_cancelled()
                if self._worker.gate.wants_out():
                    replies[invoke.number] = Reply(invoke.number)
        return [replies[invoke.number] for invoke in invokes]

    def _await_more(
        self, remote: Remote, server: int, link: Link, replies: dict[int, Reply]
    ) -> bool:
        """Wait a little for the server. False if it has been silent."""
        if not self._system.wait_for(link, self._worker.PATIENCE):
            self._worker.mailbox.poll()
            if self._directory.get(remote.server, (None,))[0] != server:
                raise remote.lost()
            return False
        try:
            link.flush()
            for reply in link.receive() or ():
                assert isinstance(reply, Reply)
                replies[reply.number] = reply
        except LinkClosed:
            self._links.pop(server).close()
            raise remote.lost() from None
        return True

    def _connect(self, remote: Remote) -> tuple[int, Link]:
        while remote.server in self._directory:
            server, address = self._directory[remote.server]
            if server in self._links:
                return server, self._links[server]
            for gone in self._links.keys() - {id for id, _ in self._directory.values()}:
                self._links.pop(gone).close()
            try:
                self._links[server] = link = self._worker.birth.network.dial(address)
                link.socket.setblocking(False)
            except TimeoutError:  # busy in a long method, unless the coordinator says otherwise
                self._worker.mailbox.poll()
            except OSError as error:
                raise remote.lost() from error
        raise remote.lost()

    def _invoke(self, call: Call, link: Link) -> Invoke:
        # Only a write is sure to have left before the call returns.
        buffers = Buffers.BORROW if call.writes and not link.is_local else Buffers.COPY
        arguments = pack(call.arguments, buffers)
        stamp = self._stamp(call) if call.writes else None
        return Invoke(next(self._numbers), call.remote.handle, call.method, arguments, stamp)

    def _stamp(self, call: Call) -> Stamp:
        worker = self._worker
        if is_upstream.get():
            raise RuntimeError(
                f"a dataset's function cannot write to {call.remote.name!r}, as it is run again "
                "whenever its shard moves. Write in the closure, or mark the method @read_only."
            )
        if (context := worker.current()) is None:
            return Stamp(worker.start.run, worker.birth.id, 0, None, 0)
        position = context._writes[call.remote.handle]
        context._writes[call.remote.handle] += 1
        return Stamp(
            worker.start.run, worker.birth.id, worker.run.generation, context._closure, position
        )
