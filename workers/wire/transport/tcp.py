"""Addresses, and TCP sockets that are set up for short messages and for peers that vanish."""

import ipaddress
import math
import socket
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from workers.wire.transport import handshake
from workers.wire.transport.credentials import Credentials

SILENCE_SECONDS = 120.0  # The kernel ends a connection whose other machine is silent for this long.
# TCP doubles its pauses between tries, and so notices late that a network is back. A dial ends
# after the second try, and its caller dials afresh.
CONNECT_SECONDS = 1.5

_KEEPALIVE_IDLE = getattr(socket, "TCP_KEEPIDLE", 0x10)  # On macOS it has another name.
_MAX_PROBES, _MAX_PROBE_INTERVAL = 120, 32767


class Unreachable(TimeoutError):
    """The machine did not answer. A process that is only busy times out in the handshake."""


class Address(NamedTuple):
    host: str  # An empty host means every interface.
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        problem = f"{text!r} is not an address. Write HOST:PORT, as in node1:7070 or [::1]:7070."
        if not isinstance(text, str):
            raise TypeError(problem)
        try:
            url = urlsplit(text.strip() if "//" in text else f"//{text.strip()}")
            host, port = url.hostname or "", url.port
            host.encode("idna")  # This fails for a name that the resolver would refuse.
        except ValueError:
            raise ValueError(problem) from None
        if port is None or url.path.strip("/") or " " in host:
            raise ValueError(problem)
        return cls(host, port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_everywhere(self) -> bool:
        return self.host in ("", "0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen(address: Address) -> socket.socket:
    if address.host in ("", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(
            address, family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=True
        )
    found = socket.getaddrinfo(address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM)
    family, *_, where = min(found)  # IPv4 comes first.
    return socket.create_server(where, family=family, backlog=socket.SOMAXCONN)


def dial(address: Address, credentials: Credentials, name: str = "") -> handshake.Channel:
    """`name` picks one of the servers that share the port."""
    try:
        sock = socket.create_connection(address, CONNECT_SECONDS)
    except TimeoutError:
        raise Unreachable("timed out") from None
    try:
        if sock.getsockname() == sock.getpeername():  # TCP can connect a socket to itself.
            raise ConnectionRefusedError("nobody listens there")
        _tune(sock)
        if name:
            handshake.Channel(sock).write(name.encode())
        return credentials.prove(sock, dialled=True)
    except BaseException:
        sock.close()
        raise


def accept(sock: socket.socket, credentials: Credentials) -> handshake.Channel:
    _tune(sock)
    return credentials.prove(sock, dialled=False)


def keep_alive(sock: socket.socket, seconds: float) -> None:
    """Have an idle connection break once the other machine has been silent for about `seconds`."""
    interval = math.ceil(min(seconds / _MAX_PROBES, _MAX_PROBE_INTERVAL))
    probes = math.ceil(min(seconds / interval, _MAX_PROBES))
    sock.setsockopt(socket.IPPROTO_TCP, _KEEPALIVE_IDLE, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(sock, SILENCE_SECONDS)
