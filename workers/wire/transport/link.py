"""Messages over one socket, blocking or not."""

import os
import socket
import struct
import sys
from array import array
from collections import deque
from contextlib import suppress

from workers.wire.memory.segments import LOST
from workers.wire.protocol.base import Message
from workers.wire.protocol.frames import BadFrame, FrameReader, FrameWriter

_READ_BYTES = 64 * 1024
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * 16)  # A message has one block, so this is ample.
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# Of Linux's `tcp_info`: the resends and probes in a row that have had no answer, and the
# milliseconds since data and since an acknowledgement last came.
_TCP_INFO = struct.Struct("2xBB48xII")


class LinkClosed(Exception):
    """The peer is gone, or sent something that is not a message."""


class Link:
    """On a blocking socket `send` and `receive` wait; otherwise they do what they can now.

    A send never fails: a broken connection shows up in `receive`, after whatever the peer
    managed to say.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.is_local = sock.family == socket.AF_UNIX
        self.backlog_bytes = 0
        self._writer = FrameWriter(passes_descriptors=self.is_local)
        self._reader = FrameReader()
        # Each entry holds its message, which keeps the descriptors open until they are sent.
        self._backlog: deque[tuple[bytes | memoryview, list[int], Message]] = deque()

    def send(self, message: Message) -> None:
        chunks, fds = self._writer.frame(message)
        for chunk in chunks:
            self._backlog.append((chunk, fds, message))
            self.backlog_bytes += len(chunk)
            fds = []
        self.flush()

    def flush(self) -> None:
        backlog = self._backlog
        while backlog:
            chunk, fds, message = backlog[0]
            try:
                sent = self._write(chunk, fds)
            except BlockingIOError:
                return
            except OSError:
                sent = len(chunk)
                self.hang_up()
            self.backlog_bytes -= sent
            if sent == len(chunk):
                backlog.popleft()
            else:
                backlog[0] = memoryview(chunk)[sent:], [], message

    def receive(self) -> list[Message] | None:
        """The messages that one read completes, or None if there was nothing to read."""
        try:
            if (messages := self._receive()) is not None:
                return messages
        except BlockingIOError:
            return None
        except (OSError, BadFrame) as error:
            raise LinkClosed(str(error)) from error
        raise LinkClosed("the connection was closed")

    def silence(self) -> float:
        """For how many seconds the other machine has ignored this one's kernel.

        That machine's kernel answers for a process that is busy or paused, and a slow link still
        brings acknowledgements. So only a network that drops everything counts.
        """
        if self.is_local or sys.platform != "linux":
            return 0.0
        try:
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # It has been closed.
            return 0.0
        resends, probes, *milliseconds = _TCP_INFO.unpack(info)
        return float(min(milliseconds) / 1000) if max(resends, probes) > 1 else 0.0

    def close(self) -> None:
        self.socket.close()
        self._backlog.clear()
        self.backlog_bytes = 0
        while self._reader.descriptors:
            if (fd := self._reader.descriptors.pop()) != LOST:
                os.close(fd)

    def _write(self, chunk: bytes | memoryview, fds: list[int]) -> int:
        if fds:
            # `socket.send_fds` would drop the flag.
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds)
            return self.socket.sendmsg([chunk], [rights], _NO_SIGPIPE)
        return self.socket.send(chunk, _NO_SIGPIPE)

    def _receive(self) -> list[Message] | None:
        """None at the end of the stream."""
        if (gap := self._reader.gap()) is not None:
            count = self.socket.recv_into(gap)
            return self._reader.filled(count) if count else None
        data = self._read()
        return self._reader.feed(data) if data else None

    def _read(self) -> bytes:
        if not self.is_local:
            return self.socket.recv(_READ_BYTES)
        data, ancillary, flags, _ = self.socket.recvmsg(
            _READ_BYTES, _ANCILLARY_BYTES, _CLOSE_ON_EXEC
        )
        for _, _, fds in ancillary:
            self._reader.descriptors.extend(array("i", fds))
        if flags & _TRUNCATED:  # The kernel had no free descriptor for some of them.
            self._reader.descriptors.append(LOST)
        return data

    def hang_up(self) -> None:
        """Stop sending. After a failed write, the peer must not read past the incomplete frame."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
