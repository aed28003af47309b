"""The messages to and from a supervisor."""

from msgspec import Struct, field

from workers.wire.memory.segments import Descriptor
from workers.wire.protocol.base import Failure, Message, Payload, Request

EVERY_INDEX = -1


# From the coordinator


class Inheritance(Struct, array_like=True):
    """What a host's processes take over from the script's, as a spawned child would."""

    argv: list[bytes] = []
    authkey: bytes | None = None  # The key of `multiprocessing`. It never leaves its machine.
    start_method: str | None = None
    log_level: int = 0
    log_levels: dict[str, int] = {}  # For each named logger that has a level of its own.


class Configure(Message):
    """The first message on each connection."""

    preload: list[str]
    env: dict[str, str]
    grace: float
    heartbeat_timeout: float
    workers: int  # A host that takes any number of workers shares its cores among this many.
    gpus_per_worker: float | None = None
    server_grace: float = 0.0
    threads_per_worker: int | None = None
    server_setup: Payload | None = None
    inheritance: Inheritance = field(default_factory=Inheritance)
    defers_preload: bool = False  # If so, each process imports the modules after the fork.
    threads_per_server: int | None = None


class Spawn(Message):
    id: int
    is_server: bool
    env: dict[str, str]
    workers: int
    local_rank: int = 0  # The lowest number that no other worker with the same GPUs has.
    label: str = ""  # It goes before each line of the process's output.


class BeatFaster(Message):
    """Send a heartbeat this often from now on."""

    seconds: float


class Recall(Message):
    """Let no more of the batch start, and interrupt the closure at `index` if it is running."""

    worker: int
    batch: int
    index: int


class Kill(Message):
    id: int
    cause: str


class ShareValue(Message):
    """Keep a shared value for this host's workers. The supervisor passes it on as it is."""

    handle: int
    version: int
    value: Payload | None


class Diagnose(Request):
    """Describe the host. The supervisor fills in the versions of the modules it has `loaded`."""

    seconds: float
    probes: dict[str, bytes]
    loaded: dict[str, str] = {}


class DumpStack(Request):
    """Ask for a worker's Python stack, as text."""

    id: int


# To the coordinator


class Offer(Message):
    """The host is ready. `workers` is how many it can hold, or None for any number."""

    host: str
    workers: int | None
    takes_servers: bool
    failure: Failure | None = None
    is_remote: bool = False  # If so, its connections can break while it lives.
    servers: list[int] = []  # The servers that it still has, when it has dialled again.
    unforkable: str | None = None  # A preloaded module that has started native threads.
    gpus: str = ""  # Hosts with the same name and the same text here see the same GPUs.
    machine: str | None = None  # Hosts that name the same machine keep one replica between them.
    cores: int = 1
    threads: int = 0  # For each process, if the user has set that in the environment.


class Heartbeat(Message):
    pass


class Leaving(Message):
    """The host is being taken away, and will wait `grace` for running closures."""


class Spawned(Message):
    id: int
    pid: int
    link: Descriptor | None  # With None, the process dials the coordinator itself.


class Claim(Struct, array_like=True):
    """How far a worker has got in a batch.

    It has begun `started` closures, and all but the last have returned `values`. With `loading`,
    the last is still being unpickled.
    """

    batch: int
    started: int
    values: list[bytes]
    loading: bool = False


class BatchClosed(Message):
    """No more of this batch will start, because it was recalled or has turned out slow."""

    worker: int
    claim: Claim


class Exited(Message):
    """The process and all its children are gone."""

    id: int
    claim: Claim
    cause: str
    evicted: bool
    stderr_tail: str
    is_write_fault: bool = False  # Whether it had a memory fault while it had weights mapped.


class Timing(Message):
    """The running closure's `timeout` starts again, or stops because the closure has returned."""

    worker: int
    batch: int
    is_running: bool


class Output(Message):
    label: str
    is_error: bool
    lines: bytes


class Flushed(Message):
    """This follows the last output of a process that has exited."""

    id: int


class ValueReceived(Message):
    handle: int
    version: int


# From a worker


class LoadValue(Message):
    """Ask for a shared value. The answer is a `ShareValue`, empty if `version` is the latest."""

    handle: int
    version: int
