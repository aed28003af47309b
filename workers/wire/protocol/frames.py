"""Messages to bytes and back, with no socket in sight.

A frame is a four-byte length, that much MessagePack, and then the bytes of each block that
the message names. On a Unix socket a block in shared memory goes as a descriptor instead.
"""

import functools
import operator
import struct
import threading
from collections import deque
from typing import Any

import msgspec

from workers.wire.memory import blocks
from workers.wire.memory.blocks import Block
from workers.wire.memory.segments import LOST, Descriptor
from workers.wire.protocol import base, replicas, server, steps, supervisor, worker
from workers.wire.protocol.base import MAX_MESSAGE_BYTES, Message

MAX_ENVELOPE_BYTES = 64 * 2**20  # Anything large travels in blocks instead.
# The last two: a size that is within the limits may still be more than this machine can hold.
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError, MemoryError, OSError)

_LENGTH = struct.Struct("<I")


class BadFrame(Exception):
    """The peer does not speak this protocol."""


KINDS = tuple(
    kind
    for module in (base, replicas, server, steps, supervisor, worker)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Message) and kind.__module__ == module.__name__
)
_ANY_MESSAGE: Any = functools.reduce(operator.or_, KINDS)
# A decoder is slow to build, so all readers share one. It finds this thread's reader here.
_feeding = threading.local()
_decode = msgspec.msgpack.Decoder(_ANY_MESSAGE, dec_hook=lambda *its: _feeding.detach(*its)).decode


class FrameWriter:
    def __init__(self, passes_descriptors: bool) -> None:
        self._passes_descriptors = passes_descriptors
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._attach).encode
        self._chunks: list[bytes | memoryview] = []
        self._fds: list[int] = []

    def frame(self, message: Message) -> tuple[list[bytes | memoryview], list[int]]:
        """The chunks to send in order, and the descriptors that go with the first."""
        self._chunks, self._fds = [b""], []
        chunks, fds = self._chunks, self._fds
        envelope = self._encode(message)
        chunks[0] = _LENGTH.pack(len(envelope)) + envelope
        self._chunks = []  # Otherwise the last message's blocks would stay alive.
        return chunks, fds

    def _attach(self, attachment: Block | Descriptor) -> object:
        if isinstance(attachment, Descriptor):
            self._fds += [attachment.fd] * self._passes_descriptors
            return 0 if self._passes_descriptors else None
        if self._passes_descriptors and attachment.segment is not None:
            self._fds.append(attachment.segment.lend())
            return attachment.size, True
        self._chunks += filter(None, attachment.chunks())
        return attachment.size, False


class FrameReader:
    def __init__(self) -> None:
        self.descriptors: deque[int] = deque()
        self._partial = bytearray()
        self._unfilled: deque[memoryview] = deque()
        self._incomplete: list[Message] = []
        self._has_missed = False

    def gap(self) -> memoryview | None:
        """Where the next bytes belong if that is inside a block. Call `filled` afterwards."""
        return self._unfilled[0] if self._unfilled else None

    def filled(self, count: int) -> list[Message]:
        rest = self._unfilled.popleft()[count:]
        if rest:
            self._unfilled.appendleft(rest)
        if self._unfilled:
            return []
        complete, self._incomplete = self._incomplete, []
        return complete

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        messages: list[Message] = []
        if self._partial:
            self._partial += data
            if len(self._partial) < self._frame_size(self._partial):
                return messages
            data, self._partial = bytes(self._partial), bytearray()
        rest, _feeding.detach = memoryview(data), self._detach
        while rest:
            if self._unfilled:
                size = min(len(rest), len(self._unfilled[0]))
                self._unfilled[0][:size] = rest[:size]
                messages += self.filled(size)
            elif (size := self._frame_size(rest)) > len(rest):
                self._partial += rest
            else:
                try:
                    message = _decode(rest[_LENGTH.size : size])
                except UNDECODABLE as error:
                    raise BadFrame(f"a frame is not a message: {error}") from error
                if self._has_missed:
                    self._has_missed = False
                    self.descriptors.popleft()
                (self._incomplete if self._unfilled else messages).append(message)
            rest = rest[size:]
        _feeding.detach = None
        return messages

    @staticmethod
    def _frame_size(start: bytearray | memoryview) -> int:
        if len(start) < _LENGTH.size:
            return _LENGTH.size
        size: int = _LENGTH.unpack_from(start)[0]
        if size > MAX_ENVELOPE_BYTES:
            raise BadFrame(f"a frame claims {size} bytes; the limit is {MAX_ENVELOPE_BYTES}")
        return _LENGTH.size + size

    def _detach(self, kind: type, description: Any) -> Block | Descriptor | None:
        if kind is Descriptor:
            return None if description is None else Descriptor(self._descriptor())
        size, is_shared = description
        if not 0 < size <= MAX_MESSAGE_BYTES:
            raise BadFrame(f"a block claims {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
        if is_shared:
            return blocks.received_block(self._descriptor(), size)
        block = blocks.private_block(size)
        self._unfilled.append(block.view())
        return block

    def _descriptor(self) -> int:
        if not self.descriptors:
            raise BadFrame("a descriptor did not arrive")
        if self.descriptors[0] == LOST:  # It stands for all the rest of this frame's.
            self._has_missed = True
            return LOST
        return self.descriptors.popleft()
