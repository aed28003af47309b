"""The messages that keep replicas equal, and that copy a server's objects to another server."""

from msgspec import Struct

from workers.wire.memory.blocks import Block
from workers.wire.protocol.base import Message, Payload, Request
from workers.wire.protocol.server import Commit, Create, Drop, Invoke
from workers.wire.protocol.steps import ApplyStep, Form, Target

Change = Create | Drop | Invoke | ApplyStep | Commit

# From the coordinator


class Entry(Request):
    """The next change in the log, which every replica applies in the same order."""

    index: int
    change: Change
    wants_digests: bool
    # Other replicas may still fetch the totals of steps from this entry on.
    keep_from: int | None = None
    source: str | None = None  # For a step that this replica has missed: where its totals are.


class Forfeit(Request):
    """Forget the contributions to this round that were accepted so far. They are being redone."""

    round: int


class Roster(Request):
    """From now on these members add up the steps. Any exchange that is under way starts again."""

    version: int
    members: list[str]  # Their addresses.
    shares: list[float]  # How much of the adding each of them does.
    place: int  # This replica's place among them.


class Reduce(Request):
    """Every rank of the round has been accepted. Add it up, and reply as to `PrepareStep`.

    It comes only once for a round and a roster. If a `Roster` or `DiscardSteps` comes before it has
    ended, it gets an empty reply.
    """

    round: int


class ShareState(Request):
    """Keep a copy of every object as it is now, for another server to fetch."""

    copy: int
    is_handover: bool = False  # If so, workers get no more answers here, until `ReleaseState`.
    must_be_whole: bool = False  # If so, an object's own `state_dict` will not do.


class CopyState(Request):
    """Fetch a copy and take over its objects. With no `source` there are none to take over."""

    copy: int
    source: str | None
    recipes: dict[int, Payload]
    index: int = 0  # The last entry of the log that the copy includes.


class ReleaseState(Request):
    copy: int


# From another server


class Fetch(Request):
    """Reply with what is kept under this key, as soon as there is something."""

    key: str


class Follow(Request):
    """Send me what is posted for my place in this roster, from the one numbered `start` on."""

    roster: int
    place: int
    lane: int  # The thread that serves this connection, at both ends.
    start: int


class Chunk(Struct, array_like=True, frozen=True):
    """One member's part of a bucket. The message's sender or its receiver is that member."""

    target: Target
    form: Form
    bucket: int


class Scattered(Struct, array_like=True, tag=True):
    """A chunk of one span's sum, for the member that reduces it."""

    chunk: Chunk
    tag: int
    data: Block
    ranks: int
    first: int
    width: int


class Reduced(Struct, array_like=True, tag=True):
    """A chunk of the total, for every member."""

    chunk: Chunk
    tag: int
    data: Block


class Summary(Struct, array_like=True, tag=True):
    """All that the sender has accepted, with only an outline of each flat."""

    nodes: Payload


Traffic = Scattered | Reduced | Summary


class Posted(Message):
    """One member's message to another in the exchange of a round."""

    number: int  # That of the `Follow`.
    sequence: int
    round: int
    traffic: Traffic
