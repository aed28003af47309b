"""What a host and a listening coordinator exchange after the handshake, before any message.

A host sends `Join`, and gets a ticket for its *session*. That first connection then stays idle as
its *keep-alive connection*, which the two kernels watch even while a process is paused. Closing it
ends the session, with a `Goodbye` unless the host should dial again. If it is only reset, the host
replaces it with `Resume`. The host's processes open their own connections with the ticket.

Fields are encoded by name here, so that ends of different versions can still report the mismatch.
"""

import functools
import platform
import sys
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from workers.common.machine.packages import packages
from workers.wire.protocol import frames
from workers.wire.transport.handshake import Channel, Refused

T = TypeVar("T", bound="Note")

MAX_NOTE_BYTES = 64 * 2**20
REVISION = 2  # Raise this when the protocol changes other than in its messages' fields.


class Note(Struct, tag=True):
    pass


class Versions(Struct):
    protocol: str
    python: str
    packages: dict[str, str]


class Join(Note):
    host: str
    versions: Versions
    label: str = ""  # The name by which whoever started the host, such as `RayCluster`, knows it.
    previous: bytes = b""  # The ticket of its last session, of which no process is left.
    gpus: int | None = None  # How many its workers can use. It is None if it has no workers.
    gpu_problem: str = ""  # Why that is 0, if the machine has a GPU.


class Resume(Note):
    """The answer is a `Welcome`, or a `Goodbye` if that session is over."""

    ticket: bytes


class Welcome(Note):
    ticket: bytes
    heartbeat_timeout: float
    listens_everywhere: bool
    own_modules: list[str]  # The user's modules that the coordinator has imported so far.


class Goodbye(Note):
    """Ends a session, or refuses one. With no `problem`, the host's work is simply over."""

    problem: str = ""
    has_script_failed: bool = False  # If true, the script may be restarted by its launcher.
    is_pause: bool = False  # If true, the script has no coordinator open, and the host must wait.


class Attach(Note):
    """Make this connection the link of the worker or server `id`, or else of the supervisor."""

    ticket: bytes
    id: int | None
    pair: bytes = b""  # A process with two connections gives the same value in both.
    is_bulk: bool = False


class Fetch(Note):
    ticket: bytes
    module: str


class Sources(Note):
    """A top-level module's files, by path below `root`. Empty if the module is not the user's."""

    root: str = ""
    files: dict[str, bytes] = {}
    problem: str = ""


_DECODER = msgspec.msgpack.Decoder(Join | Resume | Welcome | Goodbye | Attach | Fetch | Sources)


def send(channel: Channel, note: Note) -> None:
    data = msgspec.msgpack.encode(note)
    channel.write(len(data).to_bytes(4) + data)


def receive(channel: Channel, *expected: type[T]) -> T:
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
