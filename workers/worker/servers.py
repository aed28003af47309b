"""A worker's connections to the servers.

A broken connection says nothing about the server. So the worker dials again and sends the same
request, which the server's ledger recognizes by its number. Only the coordinator's directory
says that a server is lost.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from workers import limits
from workers.cancellation import raise_if_cancelled
from workers.errors import ServerLost
from workers.hosted import Call, Remote
from workers.wire.link import Link, LinkClosed
from workers.wire.messages import Directory, Invoke, Reply, Stamp
from workers.wire.serialization import Buffers, pack
from workers.worker.attempts import Attempt

if TYPE_CHECKING:
    from workers.worker.loop import Worker

MAX_SECONDS_A_TRY = 10.0  # that count towards `server_timeout`; any more was a pause of ours


class ServerConnections:
    """One exchange runs at a time. A cancel may give up on a read, but a write is seen through,
    so that nothing is still writing when the closure counts as stopped.
    """

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._directory: dict[int, tuple[int, str]] = {}
        self._links: dict[int, Link] = {}  # by the server's id
        self._numbers = itertools.count()
        self._system = worker.birth.system
        self._lock = self._system.lock()
        self._is_writing = self._is_disowned = False

    def update(self, directory: Directory) -> None:
        self._directory = directory.servers

    def exchange(
        self, calls: Sequence[Call], stamps: Sequence[Stamp | None], owner: Attempt | None
    ) -> list[Reply]:
        """One reply for each call. An empty one means that the closure is cancelled."""
        if self._is_disowned:
            raise RuntimeError("a handle does not work in a process that a closure has forked")
        with self._lock:
            # This is set before the check, so `finish_write` either sees it or has come first.
            self._is_writing = any(stamps)
            try:
                if self._is_writing and owner is not None:
                    owner.require_running(f"this call of {calls[0].name}")
                return self._exchange(calls, stamps, owner)
            finally:
                self._is_writing = False

    def finish_write(self) -> None:
        """Wait for a write that another thread of an ended attempt has on its way."""
        if self._is_writing:
            with self._lock:
                pass

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def disown(self) -> None:
        self.close()
        self._is_disowned = True

    def _exchange(
        self, calls: Sequence[Call], stamps: Sequence[Stamp | None], owner: Attempt | None
    ) -> list[Reply]:
        invokes = [self._invoke(*each) for each in zip(calls, stamps, strict=True)]
        by_server: dict[int, tuple[Remote, list[Invoke]]] = {}
        for call, invoke in zip(calls, invokes, strict=True):
            by_server.setdefault(self._id(call.remote), (call.remote, []))[1].append(invoke)
        for server, (remote, its_invokes) in by_server.items():
            self._send(server, remote, its_invokes, owner)
        replies: dict[int, Reply] = {}  # answers to abandoned reads land here too, unread
        for server, (remote, its_invokes) in by_server.items():
            self._collect(server, remote, its_invokes, owner, replies)
        return [replies.get(invoke.number) or Reply(invoke.number) for invoke in invokes]

    def _invoke(self, call: Call, stamp: Stamp | None) -> Invoke:
        # Only a write is sure to have left before the call returns.
        may_borrow = stamp is not None and not self._worker.mailbox.link.is_local
        arguments = pack(call.arguments, Buffers.BORROW if may_borrow else Buffers.COPY)
        return Invoke(next(self._numbers), call.remote.handle, call.method, arguments, stamp)

    def _send(
        self, server: int, remote: Remote, invokes: list[Invoke], owner: Attempt | None
    ) -> None:
        if (link := self._links.get(server) or self._dial(server, remote, owner)) is not None:
            for invoke in invokes:
                link.send(invoke)

    def _collect(
        self,
        server: int,
        remote: Remote,
        invokes: list[Invoke],
        owner: Attempt | None,
        replies: dict[int, Reply],
    ) -> None:
        broke_at, waited = None, 0.0
        while invokes[-1].number not in replies and (link := self._links.get(server)):
            if not self._system.wait_for(link, self._worker.PATIENCE):
                self._worker.mailbox.poll()
                self._require_alive(server, remote)
                if self._gives_up():
                    return
                continue
            try:
                link.flush()
                for reply in link.receive() or ():
                    assert isinstance(reply, Reply)
                    replies[reply.number] = reply
            except LinkClosed as error:
                self._links.pop(server).close()
                before, broke_at = broke_at, self._system.now()
                if before is not None:
                    waited += min(broke_at - before, MAX_SECONDS_A_TRY)
                    self._pause(remote, waited, str(error), owner)
                unanswered = [invoke for invoke in invokes if invoke.number not in replies]
                self._send(server, remote, unanswered, owner)

    def _dial(self, server: int, remote: Remote, owner: Attempt | None) -> Link | None:
        """None if the closure is cancelled meanwhile, and was only going to read."""
        for gone in self._links.keys() - {id for id, _ in self._directory.values()}:
            self._links.pop(gone).close()
        waited = 0.0
        while True:
            self._require_alive(server, remote)
            began = self._system.now()
            try:
                link = self._worker.birth.network.dial(self._directory[remote.server][1])
            except TimeoutError:  # It is there, but busy in a long method.
                self._worker.mailbox.poll()
            except OSError as error:
                self._pause(remote, waited, limits.explain(error), owner)
                waited += min(self._system.now() - began, MAX_SECONDS_A_TRY)
            else:
                link.socket.setblocking(False)
                self._links[server] = link
                return link
            if self._gives_up():
                return None

    def _pause(self, remote: Remote, waited: float, problem: str, owner: Attempt | None) -> None:
        """Listen to the coordinator for a moment before the next try, if there is to be one."""
        if waited > (limit := self._worker.start.server_timeout):
            raise ServerLost(
                f"worker {self._worker.info.index} could not reach {remote.name!r} on server "
                f"{remote.server} within `server_timeout` ({limit:g} s): {problem}"
            )
        self._worker.restart_timeout(owner)
        self._worker.mailbox.poll(self._worker.PATIENCE)

    def _gives_up(self) -> bool:
        if self._is_writing:
            return False
        raise_if_cancelled()
        return self._worker.gate.wants_out()

    def _id(self, remote: Remote) -> int:
        if remote.server not in self._directory:
            raise remote.lost()
        return self._directory[remote.server][0]

    def _require_alive(self, server: int, remote: Remote) -> None:
        if self._id(remote) != server:
            raise remote.lost()
