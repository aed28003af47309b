"""What all messages have in common.

Hosts, workers and servers are known by ids that the coordinator never reuses. So a late message
from a lost process cannot be taken for one from its replacement.
"""

from msgspec import Struct

from workers.common.errors import SerializationError
from workers.wire.memory.blocks import Block
from workers.wire.memory.segments import Descriptor

MAX_MESSAGE_BYTES = 256 * 2**30  # A model of 100 billion parameters in bfloat16 fits.
REPORTS = 3  # `Unreachable` is sent at most this often in `cut_seconds`.


class Message(Struct, array_like=True, tag=True):
    pass


class Parcel(Struct, array_like=True):
    """A pickle and its out-of-band buffers, laid end to end in one block."""

    sizes: list[int]
    block: Block


Payload = bytes | Parcel  # A pickled value. A small one is plain bytes.


def payload_size(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else payload.block.size


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise SerializationError(
            f"the value takes {size:,} bytes, and one message holds at most "
            f"{MAX_MESSAGE_BYTES:,}. Send it in parts, or shard it with `variable`."
        )


class Failure(Struct, eq=False):
    """An exception in transit, with enough text to stand in for one that will not unpickle."""

    kind: str
    text: str
    pickled: bytes | None = None
    frames: bytes | None = None
    cause: "Failure | None" = None
    context: "Failure | None" = None
    origin: str = ""
    kinds: list[str] = []  # Its class and all the bases of that, as `failures.name_of` has them.


class Request(Message):
    """A message that is answered by a `Reply` with the same number."""

    number: int


class Reply(Message):
    number: int
    value: Payload | None = None
    failure: Failure | None = None
    warnings: list[str] = []
    logs: list[str] = []
    is_partial: bool = False  # Whether a step that failed may have been applied in part.
    digests: dict[int, int] = {}  # From a replica: of each object that an entry has changed.
    kernels: str | None = None  # From a replica: the kind of CPU kernels that PyTorch uses there.
    descriptors: list[Descriptor | None] = []  # Over a network, each arrives as None.


class Forget(Message):
    """The user has dropped this handle. Both supervisors and workers get this."""

    handle: int


class Unreachable(Message):
    """A worker or a server has dialled this server in vain. It says so again while that lasts."""

    address: str
    problem: str


class Stop(Message):
    """Tells a worker or a server to end as a Python program does, or a supervisor not to redial."""
