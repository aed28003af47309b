"""One port for all of a host's servers, for `--port` and `--advertise`.

A server's address is then HOST:PORT/NAME. A caller sends the name first, and the doorway passes
the connection itself to that server, which makes the usual challenge. No later byte goes through
the doorway. Names are never reused, so a caller cannot reach a successor by mistake.
"""

import os
import select
import socket
from functools import partial
from typing import Any

from workers.supervisor import notices
from workers.wire.transport import handshake, tcp
from workers.wire.transport.tcp import Address

_NAME_BYTES = 16


class Doorway:
    """Owns the process that listens on the port, which lasts as long as the host does."""

    def __init__(self, port: int, advertised: Address | None) -> None:
        """An `advertised` port of 0 stands for the one that is listened on."""
        with tcp.listen(Address("", port)) as listener:
            host, outer_port = advertised or ("", 0)
            self.advertised = Address(host, outer_port or listener.getsockname()[1])
            self._prefix = b"\0coordinator-" + os.urandom(8).hex().encode()
            notices.fork_deaf(partial(self._serve, listener))

    def open_inbox(self) -> tuple[str, socket.socket]:
        """For a server: a new name, and a stand-in for a listener that yields its callers."""
        name, inbox = os.urandom(_NAME_BYTES // 2).hex(), _Inbox(socket.AF_UNIX, socket.SOCK_DGRAM)
        inbox.bind(self._prefix + name.encode())
        return name, inbox

    def _serve(self, listener: socket.socket) -> None:
        acceptor = handshake.Acceptor(listener, self._pass_on, socket.socket.close)
        while select.select([listener], [], []):
            acceptor.accept()

    def _pass_on(self, caller: socket.socket) -> socket.socket:
        name = handshake.Channel(caller).read(_NAME_BYTES)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outbox:
            outbox.settimeout(handshake.SECONDS)  # A server in a long method takes no callers.
            outbox.connect(self._prefix + name)
            socket.send_fds(outbox, [b"."], [caller.fileno()])
        return caller


class _Inbox(socket.socket):
    def accept(self) -> tuple[socket.socket, Any]:
        if not (fds := socket.recv_fds(self, 1, 1)[1]):
            raise ConnectionAbortedError("this process has too many open files")
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0]), None
