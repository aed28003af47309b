"""The mutual challenge that opens every connection that was not inherited.

Each side sends a nonce and answers the other's with a keyed hash over both, so the token
never crosses the wire and an answer is of no use on another connection. Nothing is parsed,
let alone unpickled, until both have passed.
"""

import hmac
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

SECONDS = 10.0  # for the whole exchange
MAX_PENDING = 64  # connections that have not passed yet; the oldest makes way

_GREETING = b"closure-coordinator\n"
_NONCE_BYTES = _PROOF_BYTES = 32


class Refused(ConnectionError):
    """The peer is not ours, or has another token."""


def prove(sock: socket.socket, token: bytes, *, dialled: bool) -> None:
    deadline = time.monotonic() + SECONDS
    mine = os.urandom(_NONCE_BYTES)
    sock.sendall(_GREETING + mine)
    if _read(sock, len(_GREETING), deadline) != _GREETING:
        raise Refused("the other end does not speak the coordinator's protocol")
    theirs = _read(sock, _NONCE_BYTES, deadline)
    # The role is hashed in, or a peer could hand our own answer back to us.
    role, their_role = (b"dial", b"hear") if dialled else (b"hear", b"dial")
    sock.sendall(hmac.digest(token, role + theirs + mine, "sha256"))
    expected = hmac.digest(token, their_role + mine + theirs, "sha256")
    if not hmac.compare_digest(_read(sock, _PROOF_BYTES, deadline), expected):
        raise Refused("the other end has a different token")
    sock.settimeout(None)


class Doorman:
    """Checks each new connection on a thread, so that a silent one holds up nobody."""

    def __init__(
        self,
        listener: socket.socket,
        check: Callable[[socket.socket], socket.socket],
        admit: Callable[[socket.socket], object],
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._check = check
        self._admit = admit
        self._pending: dict[socket.socket, None] = {}

    def accept(self) -> None:
        """Call when the listener is readable."""
        try:
            sock, _ = self._listener.accept()
        except OSError:
            return
        for oldest in list(self._pending)[: 1 - MAX_PENDING]:
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._pending[sock] = None
        threading.Thread(target=self._greet, args=(sock,), daemon=True).start()

    def _greet(self, sock: socket.socket) -> None:
        try:
            checked = self._check(sock)
        except OSError:
            sock.close()
            return
        finally:
            del self._pending[sock]
        self._admit(checked)


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        sock.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the other end hung up during the handshake")
        data += more
    return data
