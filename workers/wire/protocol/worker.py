"""The messages between the coordinator and a worker."""

from enum import IntEnum

from msgspec import Struct

from workers.wire.protocol.base import Failure, Message, Payload

MAX_BATCH = 1024
EVERY_RANK = -1
REPLICATED = -1  # It stands in place of a server's index, for an object that every replica has.


# From the coordinator


class Start(Message):
    """The first message. The worker runs `setup`, and answers with `Prepared`."""

    run_id: int
    index: int
    restarts: int
    setup: Payload | None
    async_backend: str
    server_timeout: float
    is_traced: bool = False
    seed: str | None = None  # It is set if the global random generators are to be seeded.
    cut_seconds: float = 3.0  # A connection to a server is dialled anew after such a silence.


class Install(Message):
    """Build what a handle stands for in this worker, and answer with `Prepared`."""

    handle: int
    description: Payload
    homes: dict[int, int]  # The index of the server of each hosted object that it names.
    generation: int = 0  # A build that fails is tried again in a later generation than this.


class Address(Struct, array_like=True):
    id: int
    address: str
    lineage: int  # A server that takes over another's objects has the same number here.


class ServerAddresses(Message):
    """Each live server, by its index."""

    servers: dict[int, Address]


class UseReplica(Message):
    """Where this worker reads replicated objects and leaves its contributions to them."""

    replica: Address | None  # With None, all replicas have been lost.
    version: int  # A read must see the log at least up to this entry.


class Lease(Struct, array_like=True):
    """The right to read one shard of a dataset, from `position` on."""

    dataset: int
    shard: int
    epoch: int
    seed: int
    position: int
    seek_state: bytes | None = None  # The iterator's pickled `state_dict` at that position.
    signature: str | None = None  # What the shard looked like when that position was reached.


class CloseShard(Message):
    """The shard has moved to another worker."""

    dataset: int
    shard: int


class Membership(Struct, array_like=True, tag=True):
    """A closure's place in its gang."""

    rank: int
    size: int
    has_rendezvous: bool


class Signature(Struct, array_like=True, tag=True):
    """The names that a partial run may take and give."""

    feeds: list[str]
    fetches: list[str]


class StepRank(Struct, array_like=True, tag=True):
    """A micro-batch's place in its step."""

    round: int  # Each try at a step is a round, and has a number that is never used again.
    step: int
    rank: int
    ranks: int
    # The width of the span around this rank that its holder is meant to get. With 0 there is no
    # exchange between replicas to begin early.
    goal: int = 0
    streams: bool = False  # Whether it is the last that its worker has to do for that goal.
    maps_weights: bool = False  # Whether its blocks may compute on the server's own weights.
    may_be_skipped: bool = False


class RunBatch(Message):
    """Each call is a closure's number, its attempt, a key of `functions`, and its arguments."""

    batch: int
    generation: int
    seed: int
    functions: dict[int, bytes]
    calls: list[tuple[int, int, int, Payload]]
    watched: bool  # Whether the coordinator needs to hear if the batch turns out slow.
    leases: list[Lease] = []
    role: Membership | Signature | StepRank | None = None
    seeds: dict[int, tuple[int, ...]] = {}  # For the closures that have their own, by number.
    is_seeded: bool = False  # Whether to seed the global generators, though `Start` has no seed.
    threads: int = 0  # The run's number of compute threads, once it has one.


class Deliver(Message):
    """A named input for a partial run, or with no `name` one member's value in a collective.

    No `value` means that the feed will never come, or that the collective is complete.
    """

    batch: int
    name: str | None
    value: Payload | None
    problem: str | None = None


# To the coordinator


class Prepared(Message):
    failure: Failure | None = None


class Ending(IntEnum):
    """Why a batch has fewer values than calls. If it has them all, this is NOT_STARTED too."""

    NOT_STARTED = 0
    RAISED = 1
    INTERRUPTED = 2
    END_OF_DATA = 3


class Rerun(IntEnum):
    """Why a micro-batch must run again, through no fault of its own."""

    NO = 0
    RELAXED = 1  # An operation had no deterministic kernel, and the worker now allows that.
    OVERLAPPED = 2  # The weights that it had mapped were changed meanwhile.
    FAULTED = 3  # It had mapped weights when its GPU faulted, so it may have written to them.


class Reading(Struct, array_like=True):
    """What a closure did with one lease."""

    taken: int
    exhausted: bool
    seek_state: bytes | None = None
    signature: str | None = None
    move_seconds: float = 0.0  # About how long another worker would take to reach this position.


class BatchResult(Message):
    """The one answer to a `RunBatch`. Closures that it does not account for never started."""

    values: list[Payload]
    seconds: float
    ending: Ending = Ending.NOT_STARTED
    failure: Failure | None = None
    readings: list[Reading] = []
    is_poisoned: bool = False  # If so, the process can no longer use its GPU.
    marks: list[float] = []  # For a trace: the worker's clock at each closure's start, and the end.
    contributed_to: list[int] = []  # The indexes of the servers that a micro-batch has written to.
    has_written: bool = False  # Whether a closure has made an ordinary write to a hosted object.
    holder: int = 0  # The id of the replica that a micro-batch has left contributions with.
    rerun: Rerun = Rerun.NO
    is_device_error: bool = False  # Whether the failure came from the GPU or its driver.
    network_seconds: float = 0.0  # For so long a micro-batch has waited for other hosts' servers.


class Taken(Message):
    """A micro-batch that may be skipped sends this after each record, as it may never end."""

    dataset: int
    reading: Reading | None  # With None, the dataset itself has raised.


class CollectiveCall(Message):
    """A gang member has reached a collective, perhaps with a value for one rank or for all."""

    call: str
    value: Payload | None
    audience: int


class AwaitingFeed(Message):
    name: str


class Give(Message):
    """A partial run sends one of its named outputs."""

    name: str
    value: Payload


class Report(Message):
    closure: int
    value: bytes


class Warn(Message):
    """Show this as a `RuntimeWarning` in the user's process, once however often it comes."""

    text: str
    is_for_log: bool = False  # If so, it is only logged, and is logged every time.
