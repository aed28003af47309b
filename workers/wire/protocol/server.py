"""The messages to and from a server."""

from msgspec import Struct

from workers.wire.protocol.base import Message, Payload, Request

# From a worker or the coordinator


class Stamp(Struct, array_like=True):
    """Who makes a write. `closure` is None in `setup` and in a `per_worker` function."""

    run_id: int
    worker: int
    generation: int
    closure: int | None
    sequence: int  # How many writes the attempt has made to this object before.
    is_idempotent: bool = False  # If so, it is fenced like any write, but a retry applies it again.
    fingerprint: int = 0  # A checksum of the small arguments.


class Invoke(Request):
    handle: int
    method: str
    arguments: Payload
    stamp: Stamp | None = None


# From the coordinator


class Create(Request):
    handle: int
    recipe: Payload


class Drop(Request):
    handle: int


class Capture(Request):
    handle: int


class Stage(Request):
    """Build the object afresh and load `files` into it. Callers see it only after `Commit`."""

    handle: int
    recipe: Payload
    files: Payload


class Commit(Request):
    """Put these staged objects in place, and drop any others."""

    handles: list[int]


class Fence(Message):
    """Refuse writes from before `generation`, and all further writes from these workers."""

    number: int
    run_id: int
    generation: int
    banned: list[int]
    is_greeting: bool = False  # Whether it is the first message on its connection.


class Settled(Message):
    """These closures will not be retried, so their writes need not be remembered."""

    closures: list[int]


class Received(Message):
    """The replies to all requests before this one have arrived, and need not be kept."""

    below: int


# To the coordinator


class Listening(Message):
    address: str


class Fenced(Message):
    number: int
