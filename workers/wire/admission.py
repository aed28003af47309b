"""What a caller and a listening coordinator say after the challenge, and before any message.

A host calls with `Join` and gets a ticket. That connection is its *lifeline*: it stays idle,
so the two kernels can watch over it even while a process is paused, and it ends the host's stay,
with a `Goodbye` unless the host is to call again. Its processes call with the ticket. A lifeline
that is reset is replaced with `Resume`.

Fields go by name here, so that ends of different versions can still tell each other so.
"""

import functools
import platform
import sys
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from workers.diagnostics.facts import packages
from workers.wire import frames
from workers.wire.handshake import Channel, Refused

T = TypeVar("T", bound="Note")

MAX_NOTE_BYTES = 64 * 2**20
REVISION = 1  # raise it when the protocol changes other than by its messages' fields


class Note(Struct, tag=True):
    pass


class Versions(Struct):
    protocol: str
    python: str
    packages: dict[str, str]


class Join(Note):
    host: str
    versions: Versions
    label: str = ""  # by which whoever started the host knows it
    previous: bytes = b""  # the ticket of its last stay, of which nothing is left


class Resume(Note):
    """The answer is a `Welcome`, or a `Goodbye` if that stay is over."""

    ticket: bytes


class Welcome(Note):
    ticket: bytes
    heartbeat_timeout: float
    listens_everywhere: bool
    own_modules: list[str]  # those of the user's that the coordinator has imported so far


class Goodbye(Note):
    """Do not call again. With no `problem`, the host's work is simply over."""

    problem: str = ""


class Attach(Note):
    """Make this connection the link of the worker or server `id`, or else of the supervisor."""

    ticket: bytes
    id: int | None
    pair: bytes = b""  # if it has two connections: the same in both
    is_bulk: bool = False


class Fetch(Note):
    ticket: bytes
    module: str


class Sources(Note):
    """A top-level module's files by their paths below `root`; none if it is not the user's own."""

    root: str = ""
    files: dict[str, bytes] = {}
    problem: str = ""


_DECODER = msgspec.msgpack.Decoder(Join | Resume | Welcome | Goodbye | Attach | Fetch | Sources)


def say(channel: Channel, note: Note) -> None:
    data = msgspec.msgpack.encode(note)
    channel.write(len(data).to_bytes(4) + data)


def hear(channel: Channel, *expected: type[T]) -> T:
    if (size := int.from_bytes(channel.read(4))) <= MAX_NOTE_BYTES:
        data = channel.read(size)
        with suppress(*frames.UNDECODABLE):
            if isinstance(note := _DECODER.decode(data), expected):
                return note
    raise Refused("the other end has another protocol. Install one release on every machine.")


@functools.cache
def versions() -> Versions:
    shapes = sorted((kind.__name__, kind.__struct_fields__) for kind in frames.KINDS)
    return Versions(
        f"{REVISION}.{zlib.crc32(repr(shapes).encode()):08x}",
        f"{platform.python_implementation()} {sys.version_info.major}.{sys.version_info.minor}",
        packages(),
    )
