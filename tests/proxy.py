"""A TCP proxy on loopback, with which a test stalls or resets a host's connections."""

import socket
import struct
import threading
from contextlib import suppress

BULK_BYTES = 2**20


class Proxy:
    """While `bulk_flows` is clear, a connection stops once it has carried `BULK_BYTES`."""

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_refusing = False
        self.refused, self.stalled, self.bulk_flows = (threading.Event() for _ in range(3))
        self.bulk_flows.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        for sock in list(self._sockets):
            _reset(sock)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.bulk_flows.set()
        _reset(self._listener)
        self._listener.close()
        self.reset()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.is_refusing:
                    near.close()
                    self.refused.set()
                    continue
                far = socket.create_connection(self._target)
                self._sockets |= {near, far}
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        carried = 0
        with source, suppress(OSError):
            while data := source.recv(65536):
                if (carried := carried + len(data)) > BULK_BYTES and not self.bulk_flows.is_set():
                    self.stalled.set()
                    self.bulk_flows.wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)


def _reset(sock):
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.shutdown(socket.SHUT_RDWR)
