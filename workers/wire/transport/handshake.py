"""The mutual challenge that opens every connection that was not inherited.

Each side sends a nonce and answers the other's with a keyed hash over both, so the token
never crosses the wire and an answer is of no use on another connection. Nothing is parsed,
let alone unpickled, until both have passed.

Inside TLS, the hash also covers the listener's certificate. Someone in the middle would have to
show another one, so the challenge vouches for a certificate that nobody has signed.
"""

import hmac
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from workers.wire.transport.link import Link

T = TypeVar("T")

SECONDS = 10.0  # The time limit for the whole handshake.
# At most MAX_PENDING connections are unauthenticated at once. Others wait in the kernel's backlog,
# until the oldest has had PATIENCE_SECONDS and is closed to make room.
MAX_PENDING, PATIENCE_SECONDS = 64, 1.0

_PLAIN, _SECURE = b"closure-coordinator/raw\n", b"closure-coordinator/tls\n"
_NONCE_BYTES = _PROOF_BYTES = 32


class Refused(ConnectionError):
    """The peer is not ours, or has other credentials. Trying again will not help."""


class HungUp(ConnectionResetError):
    """The other process has closed the connection, or has ended. The network has not broken it."""


class Channel:
    """A socket before it becomes a `Link`. It never reads ahead; all calls share one deadline."""

    certificate = b""  # The listener's, if the challenge is to vouch for it.

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.allow(SECONDS)

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def write(self, data: bytes) -> None:
        self._count_down()
        self.socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._count_down()
            if not (more := self.socket.recv(size - len(data))):
                raise HungUp("the other end hung up")
            data += more
        return bytes(data)

    def link(self) -> Link:
        self.socket.settimeout(None)
        return Link(self.socket)

    def _count_down(self) -> None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.socket.settimeout(left)


def prove(
    sock: socket.socket,
    token: bytes,
    *,
    dialled: bool,
    secure: Callable[[Channel, bool], Channel] | None = None,
) -> Channel:
    """`secure(channel, dialled)` starts TLS, inside which the challenge then takes place."""
    channel = Channel(sock)
    _greet(channel, _SECURE if secure else _PLAIN)
    if secure:
        channel = secure(channel, dialled)
    channel.write(mine := os.urandom(_NONCE_BYTES))
    theirs = channel.read(_NONCE_BYTES)
    # The role is hashed in, or a peer could hand our own answer back to us.
    role, their_role = (b"dial", b"hear") if dialled else (b"hear", b"dial")
    proof = hmac.digest(token, role + theirs + mine + channel.certificate, "sha256")
    expected = hmac.digest(token, their_role + mine + theirs + channel.certificate, "sha256")
    if dialled:
        channel.write(proof)
    has_passed = hmac.compare_digest(channel.read(_PROOF_BYTES), expected)
    if not dialled:  # A stranger gets no proof to test guesses against.
        channel.write(proof if has_passed else bytes(_PROOF_BYTES))
    if not has_passed:
        raise Refused("the other end has a different token. Give both ends the same one.")
    return channel


def _greet(channel: Channel, greeting: bytes) -> None:
    channel.write(greeting)
    if (theirs := channel.read(len(greeting))) == greeting:
        return
    if theirs not in (_PLAIN, _SECURE):
        raise Refused("the other end does not speak the coordinator's protocol. Check the port.")
    which = "the other" if theirs == _SECURE else "this"
    raise Refused(f"only {which} end uses TLS. Turn it off at both ends, or at neither.")


class Acceptor(Generic[T]):
    """Authenticates each new connection on a thread, so that a silent one holds up nobody."""

    def __init__(
        self,
        listener: socket.socket,
        check: Callable[[socket.socket], T],
        admit: Callable[[T], object],
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._check = check
        self._admit = admit
        self._pending: dict[socket.socket, float] = {}  # Maps each socket to its arrival time.

    def accept(self) -> None:
        """Call when the listener is readable."""
        arrivals = list(self._pending.values())
        if len(arrivals) >= MAX_PENDING and time.monotonic() < arrivals[0] + PATIENCE_SECONDS:
            time.sleep(0.001)  # The listener stays readable, so we are called again.
            return
        try:
            sock, _ = self._listener.accept()
        except OSError:
            return
        self.close_pending(keep=MAX_PENDING - 1)
        self._pending[sock] = time.monotonic()
        threading.Thread(target=self._greet, args=(sock,), daemon=True).start()

    def close_pending(self, keep: int = 0) -> None:
        """Close the connections that have not authenticated yet, except the newest `keep`."""
        for sock in list(self._pending)[: -keep or None]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _greet(self, sock: socket.socket) -> None:
        try:
            checked = self._check(sock)
        except OSError:
            sock.close()
            return
        finally:
            del self._pending[sock]
        self._admit(checked)
