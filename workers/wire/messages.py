"""Every message, by who sends it to whom.

Hosts, workers and servers go by ids that the coordinator never reuses, so a late message
cannot be taken for one from a replacement.
"""

from enum import IntEnum

from msgspec import Struct

from workers.errors import SerializationError
from workers.wire.memory import Block
from workers.wire.segments import Descriptor

MAX_MESSAGE_BYTES = 256 * 2**30  # a model of 100 billion parameters in bfloat16 fits
MAX_BATCH = 1024
EVERY_POSITION = EVERY_RANK = -1


class Parcel(Struct, array_like=True):
    """A pickle and its out-of-band buffers, laid end to end in one block."""

    sizes: list[int]
    block: Block


Payload = bytes | Parcel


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


class Message(Struct, array_like=True, tag=True):
    pass


# Coordinator to supervisor


class Configure(Message):
    preload: list[str]
    env: dict[str, str]
    grace: float
    heartbeat_timeout: float
    workers: int  # in all, for a host that takes any number to share its cores among
    gpus_per_worker: float | None = None
    server_grace: float = 0.0
    defers_preload: bool = False  # each process imports the modules itself, after the fork


class Spawn(Message):
    id: int
    is_server: bool
    env: dict[str, str]
    workers: int
    seat: int = 0  # the lowest number that no other worker on the host has
    label: str = ""  # for its output


class Recall(Message):
    """Let no more of the batch start, and interrupt the closure at `position` if it runs."""

    worker: int
    batch: int
    position: int


class Kill(Message):
    id: int
    cause: str


class Store(Message):
    """Keep a shared value for this host's workers. The supervisor passes it on as it is."""

    handle: int
    version: int
    value: Payload | None


class Forget(Message):
    """The user dropped this handle. Also sent to workers."""

    handle: int


# Supervisor to coordinator


class Offer(Message):
    """The host is ready. `workers` is how many it can hold, or None for any number."""

    host: str
    workers: int | None
    takes_servers: bool
    failure: Failure | None = None
    is_remote: bool = False  # its connections can break while it lives, and it then dials again
    servers: list[int] = []  # those that it still has, when it has dialled again
    unforkable: str | None = None  # a preloaded module that has started native threads


class Heartbeat(Message):
    pass


class Leaving(Message):
    """The host is being taken away, and will wait `grace` for running closures."""


class Spawned(Message):
    id: int
    pid: int
    link: Descriptor | None  # None: the process dials the coordinator itself


class Claim(Struct, array_like=True):
    """How far a worker has got: `started` closures of the batch, the first with `values`."""

    batch: int
    started: int
    values: list[bytes]
    loading: bool = False


class Sealed(Message):
    """No more of this batch will start, because it was recalled or has turned out slow."""

    worker: int
    claim: Claim


class Exited(Message):
    """The process and all its children are gone."""

    id: int
    claim: Claim
    cause: str
    evicted: bool
    last_words: str


class Timing(Message):
    """The closure's `timeout` starts again, or stops, as the time since was not the closure's."""

    worker: int
    batch: int
    is_running: bool


class Flushed(Message):
    """Follows the last output of a process that has exited."""

    id: int


class Output(Message):
    label: str
    is_error: bool
    lines: bytes


class Stored(Message):
    handle: int
    version: int


# Worker to supervisor


class Load(Message):
    """Ask for a shared value. The answer is a `Store`, without the value if `version` is it."""

    handle: int
    version: int


# Coordinator to worker


class Start(Message):
    run: int
    index: int
    restarts: int
    setup: Payload | None
    async_backend: str
    log_level: int
    server_timeout: float
    is_traced: bool = False


class Install(Message):
    """Build what a handle stands for in this worker."""

    handle: int
    resident: Payload


class Directory(Message):
    """The id and address of each live server, by index."""

    servers: dict[int, tuple[int, str]]


class Lease(Struct, array_like=True):
    dataset: int
    shard: int
    epoch: int
    seed: int
    position: int


class Seat(Struct, array_like=True, tag=True):
    """A gang member's place."""

    rank: int
    size: int
    has_rendezvous: bool


class Terms(Struct, array_like=True, tag=True):
    """What a partial run may take and give."""

    feeds: list[str]
    fetches: list[str]


class Run(Message):
    """A batch. Each call is a sequence number, an attempt, a key of `functions` and arguments."""

    batch: int
    generation: int
    seed: int
    functions: dict[int, bytes]
    calls: list[tuple[int, int, int, Payload]]
    watched: bool  # whether the coordinator needs to hear if the batch turns out slow
    leases: list[Lease] = []
    role: Seat | Terms | None = None


class Deliver(Message):
    """For a running closure: a feed, or with no `name` one member's part of a collective.

    No `value` means that the feed will never come, or that the collective is complete.
    """

    batch: int
    name: str | None
    value: Payload | None
    problem: str | None = None


class Stop(Message):
    pass


# Worker to coordinator


class Prepared(Message):
    """Answers `Start` and each `Install`."""

    failure: Failure | None = None


class Ending(IntEnum):
    """What became of the closure after the last one with a value."""

    NOT_STARTED = 0
    RAISED = 1
    INTERRUPTED = 2
    END_OF_DATA = 3


class Reading(Struct, array_like=True):
    """What a closure did with one lease."""

    taken: int
    exhausted: bool


class Ran(Message):
    """The one answer to a `Run`. Whatever it does not account for never started."""

    values: list[Payload]
    seconds: float
    ending: Ending = Ending.NOT_STARTED
    failure: Failure | None = None
    readings: list[Reading] = []
    is_poisoned: bool = False  # the process is of no further use
    marks: list[float] = []  # if traced: the worker's clock as each closure began, and at the end


class Meet(Message):
    """A gang member has arrived at a collective, perhaps with a value for one rank or all."""

    call: str
    value: Payload | None
    audience: int


class Awaiting(Message):
    name: str


class Give(Message):
    name: str
    value: Payload


class Report(Message):
    closure: int
    value: bytes


class Warn(Message):
    """Show this as a `RuntimeWarning` in the user's process, once however often it comes."""

    text: str


# Coordinator or worker to server


class Stamp(Struct, array_like=True):
    """Who writes. `closure` is None outside one; `position` counts its writes to the object."""

    run: int
    worker: int
    generation: int
    closure: int | None
    position: int
    is_idempotent: bool = False  # fenced like any write, but a retry applies it again
    fingerprint: int = 0  # of the small arguments


class Request(Message):
    """A message that gets a `Reply` with the same number."""

    number: int


class Invoke(Request):
    handle: int
    method: str
    arguments: Payload
    stamp: Stamp | None = None


class Create(Request):
    handle: int
    recipe: Payload


class Drop(Request):
    handle: int


class Capture(Request):
    handle: int


class Stage(Request):
    """Build the object afresh and load `files` into it, out of sight until `Commit`."""

    handle: int
    recipe: Payload
    files: Payload


class Commit(Request):
    """Put these staged objects in place, and drop any others."""

    handles: list[int]


class Fence(Message):
    """Refuse writes from before `generation`, and from these workers for good."""

    number: int
    run: int
    generation: int
    banned: list[int]
    is_greeting: bool = False  # the first on its connection


class Settled(Message):
    """These closures will not be retried, so their writes need not be remembered."""

    closures: list[int]


class Received(Message):
    """The replies to all requests before this one have arrived, and need not be kept."""

    below: int


# Coordinator to supervisor, for people to read


class Examine(Request):
    """Describe the host. The supervisor fills in the versions of the modules it has `loaded`."""

    seconds: float
    probes: dict[str, bytes]
    loaded: dict[str, str] = {}


class Peek(Request):
    """Ask for a worker's Python stack, as text."""

    id: int


# Server to its callers


class Listening(Message):
    address: str


class Fenced(Message):
    number: int


class Reply(Message):
    number: int
    value: Payload | None = None
    failure: Failure | None = None
    warning: str | None = None


# These may be large, or must stay in order with those that may. Between machines they have a
# connection of their own, so that a cancel or a fence never waits behind them.
BULK = (Store, Forget, Request, Reply, Received, Output, Flushed)
