"""The messages to and from a server."""

from msgspec import Struct

from workers.wire.protocol.base import Message, Payload, Request

DIGEST = "<digest>"  # Every object answers an `Invoke` of this with a checksum of its state.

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


class ObjectRequest(Request):
    """A request that concerns one hosted object, and so goes to wherever that lives."""

    handle: int


class Invoke(ObjectRequest):
    method: str
    arguments: Payload
    stamp: Stamp | None = None
    is_edit: bool = False  # Whether it is a write by the user's script, which has no stamp.
    seed: str | None = None  # For the global random generators, while the method runs.
    after: int = 0  # A replica answers only once it has applied its log up to this entry.


# From the coordinator


class Create(ObjectRequest):
    recipe: Payload


class Drop(ObjectRequest):
    pass


# A save or a restore has a number, its `job`, under which a server keeps what belongs to it.


class Capture(ObjectRequest):
    """Copy an object's state into files in memory, and reply with their sizes."""

    job: int


class FileRequest(ObjectRequest):
    job: int
    file: str


class WriteFile(FileRequest):
    """Reply with the file's checksum, or with None if the store is out of the server's sight."""

    address: Payload


class ReadPiece(FileRequest):
    offset: int


class LoadFile(FileRequest):
    """Reply with the file's size and checksum, or with None as for `WriteFile`."""

    address: Payload


class AddPiece(FileRequest):
    piece: Payload
    is_first: bool = False  # If so, whatever has arrived of the file is dropped.


class Rebuild(ObjectRequest):
    """Build a new object for the files to go into. This overlaps with reading them."""

    job: int
    recipe: Payload


class Stage(ObjectRequest):
    """Load the files that have come into the new object. Callers see that only after `Commit`.

    With `where`, they are one of several saved shards, which go into the same new object.
    """

    job: int
    where: Payload | None = None


class Commit(Request):
    """Put these staged objects in place, and drop whatever else is kept for the job."""

    job: int
    handles: list[int]


class Fence(Message):
    """Refuse writes from before `generation`, and all further writes from these workers."""

    number: int
    run_id: int
    generation: int
    banned: list[int]
    is_greeting: bool = False  # Whether it is the first message on its connection.
    patience: float = 0.0  # For this long the server tries to fetch from another one.
    cut_seconds: float = 0.0  # A connection that is silent for this long is dialled anew.
    threads: int = 0  # The run's number of compute threads for servers.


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
