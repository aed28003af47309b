"""How the processes of a host that has joined reach the coordinator and the servers over TCP."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from workers.supervisor.doorway import Doorway
from workers.wire.transport import admission, network, tcp
from workers.wire.transport.admission import Attach, Fetch, Sources, Welcome
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.handshake import Channel
from workers.wire.transport.link import Link
from workers.wire.transport.poller import Poller
from workers.wire.transport.tcp import Address

# We wait this long for a coordinator that is reachable, but paused or crowded.
BUSY_SECONDS = 600.0
FETCH_SECONDS = 120.0
RETRY_SECONDS = 0.1


class Route:
    """The `Network` of a remote host. A server address with no host is on the script's machine.

    A server also listens on a Unix socket, over which large values pass in shared memory. Only
    the processes of its own host, and of hosts that name the same `machine`, know of that.
    """

    is_remote = True

    def __init__(
        self,
        keep_alive: Channel,
        credentials: Credentials,
        welcome: Welcome,
        machine: str | None,
        doorway: Doorway | None,
    ) -> None:
        self._coordinator = Address(*keep_alive.socket.getpeername()[:2])
        self._here = Address(keep_alive.socket.getsockname()[0], 0)
        if self._here.is_loopback and welcome.listens_everywhere:
            self._here = Address("", 0)  # Otherwise only this machine could reach its servers.
        self._credentials = credentials
        self._doorway = doorway
        self._ticket = welcome.ticket
        self._machine = machine or os.urandom(16).hex()

    def dial_coordinator(self, id: int) -> Link:
        return self._call(Attach(self._ticket, id)).link()

    def dial_twice(self, id: int | None) -> tuple[Link, Link]:
        pair = os.urandom(8)
        control = self._call(Attach(self._ticket, id, pair)).link()
        try:
            return control, self._call(Attach(self._ticket, id, pair, is_bulk=True)).link()
        except BaseException:
            control.close()
            raise

    def fetch(self, module: str) -> Sources:
        channel = self._call(Fetch(self._ticket, module))
        with channel.socket:
            channel.allow(FETCH_SECONDS)
            return admission.receive(channel, Sources)

    def listen(self, poller: Poller, admit: Callable[[Link], object]) -> str:
        if self._doorway is None:
            listener = tcp.listen(self._here)
            address = str(Address(self._here.host, listener.getsockname()[1]))
        else:
            (host, port), (name, listener) = self._doorway.advertised, self._doorway.open_inbox()
            address = f"{Address(host or self._here.host, port)}/{name}"
        network.answer(poller, listener, partial(tcp.accept, credentials=self._credentials), admit)
        if sys.platform == "linux":
            network.listen_locally(*self._local(address), poller, admit)
        return address

    def dial(self, address: str) -> Link:
        with suppress(ConnectionError, FileNotFoundError):
            return network.dial_locally(*self._local(address))
        where, _, name = address.partition("/")
        host, port = Address.parse(where)
        try:
            reached = Address(host or self._coordinator.host, port)
            return tcp.dial(reached, self._credentials, name).link()
        except tcp.Unreachable as error:
            raise ConnectionError(f"{address} does not answer") from error

    def _local(self, address: str) -> tuple[str, bytes]:
        """The abstract name of a server's Unix socket, and the token for it."""
        secret = self._credentials.derive(f"{self._machine} {address}")
        return f"\0coordinator-{secret[:12].hex()}", secret[12:]

    def _call(self, note: Attach | Fetch) -> Channel:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                channel = tcp.dial(self._coordinator, self._credentials)
                admission.send(channel, note)
                return channel
            except (TimeoutError, ConnectionResetError, BrokenPipeError):
                if time.monotonic() >= deadline:
                    raise
                time.sleep(RETRY_SECONDS)
