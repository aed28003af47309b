"""The port of `coordinator run`, which is open for longer than any of the script's coordinators.

Hosts may come while the script is still loading, or between two of its coordinators. The lobby
tells them to wait, and at the end that the run is over.
"""

import os
import select
import socket
import threading

from coordinator.clusters import versions
from coordinator.clusters.base import HostProvider
from coordinator.clusters.gpus import GpuRule
from coordinator.clusters.listener import Listener, hang_up, listen
from coordinator.runtime.loop import Runtime
from workers.wire.transport import admission, tcp
from workers.wire.transport.admission import Goodbye, Join, Resume
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.handshake import Acceptor

FAREWELL_SECONDS = 10.0  # Waiting hosts get this long to call again, and hear that the run is over.
HOST_TIMEOUT = 24 * 3600.0  # Spot machines can be gone for hours.


class Lobby:
    """Owns the listening socket, and answers on it whenever no coordinator has borrowed it."""

    def __init__(self, address: tcp.Address, credentials: Credentials) -> None:
        self._socket, self.credentials = listen(address), credentials
        self.address = tcp.Address(address.host, self._socket.getsockname()[1])
        self._changed = threading.Condition()
        self._is_lent = self._is_over = self._has_failed = False
        self._waiting: set[bytes | str] = set()  # Each is a host's last ticket, or else its name.
        os.register_at_fork(after_in_child=self._socket.close)
        threading.Thread(target=self._serve, name="coordinator-lobby", daemon=True).start()

    def lend(self) -> socket.socket:
        with self._changed:
            if self._is_lent:
                raise RuntimeError(
                    "the hosts of `coordinator run --listen` serve one coordinator at a time. "
                    "Close the other, or pass it to the Trainer as `coordinator=`."
                )
            self._is_lent, self._waiting = True, set()
        return self._socket.dup()

    def take_back(self) -> None:
        with self._changed:
            self._is_lent = False
            self._changed.notify_all()

    def goodbye(self, host: bytes | str) -> Goodbye:
        with self._changed:
            if self._is_over:
                self._waiting.discard(host)
            elif host:
                self._waiting.add(host)
            self._changed.notify_all()
            return Goodbye(has_script_failed=self._has_failed, is_pause=not self._is_over)

    def finish(self, has_failed: bool) -> None:
        """After a failure the hosts go on calling, since the script may be run again."""
        with self._changed:
            self._has_failed, self._is_over = has_failed, not has_failed
            self._changed.wait_for(lambda: has_failed or not self._waiting, FAREWELL_SECONDS)

    def _serve(self) -> None:
        acceptor = Acceptor(self._socket, self._answer, lambda _: None)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_lent)
            if select.select([self._socket], [], [])[0] and not self._is_lent:
                acceptor.accept()

    def _answer(self, sock: socket.socket) -> None:
        channel = tcp.accept(sock, self.credentials)
        note = admission.receive(channel, Join, Resume)
        if not isinstance(note, Join):
            hang_up(channel, Goodbye())
        elif problem := versions.conflict(admission.versions(), note):
            hang_up(channel, Goodbye(problem))
        else:
            with self._changed:  # The process may end as soon as the last host is off the list.
                hang_up(channel, self.goodbye(note.previous or note.host))


class LobbyHosts(HostProvider):
    """The cluster of each coordinator that names none."""

    assigns_gpus = True
    host_timeout = HOST_TIMEOUT

    def __init__(self, lobby: Lobby) -> None:
        self._lobby = lobby

    def open(self, workers: int | None) -> None:
        lobby = self._lobby
        self._listener = Listener(lobby.address, lobby.credentials, lobby.lend())
        self._listener.goodbye = lobby.goodbye
        self._listener.gpu_rule = GpuRule(follows_first_host=True)

    async def serve(self, runtime: Runtime) -> None:
        runtime.call(self._listener.start, runtime)

    async def close(self) -> None:
        self._listener.close()
        self._lobby.take_back()
