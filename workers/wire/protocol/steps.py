"""The messages that carry a step: from a worker to a server, and then from the coordinator."""

from msgspec import Struct

from workers.wire.memory.blocks import Block
from workers.wire.protocol.base import Payload, Request
from workers.wire.protocol.server import Stamp


class Target(Struct, array_like=True, frozen=True, order=True):
    """The accumulated method that a contribution is for."""

    handle: int
    method: str
    name: str  # The object's name, which all of its shards have.
    is_mean: bool


class Form(Struct, array_like=True, frozen=True, order=True):
    """What flats must have in common to be added up."""

    key: bytes  # It tells the model which parameters are laid out.
    regions: tuple[tuple[str, int], ...]  # Each has a dtype's name, and a size in bytes.


class Written(Struct, array_like=True):
    """A flat that a worker has written. It is in the slot that has `ticket`, or else in `data`."""

    form: Form
    origin: int
    ticket: int
    present: bytes = b""
    data: Block | None = None


class Addend(Request):
    """Something that one attempt of a micro-batch has for one accumulated method."""

    stamp: Stamp
    target: Target
    round: int
    rank: int
    ranks: int
    goal: int  # As in `StepRank`.
    flats: list[Written]


class Contribution(Addend):
    """All that it has passed to the method: its flats, and a `Sum` of the rest.

    The reply is false if a ticket is another server's. The flats are then sent again as data.
    """

    value: Payload


class BucketsReady(Addend):
    """These buckets are written, and their `Contribution` is yet to come. It has no reply."""

    buckets: list[int]


class Accept(Request):
    """This attempt of a micro-batch has succeeded, so its contributions are the ones that count."""

    round: int
    worker: int
    closure: int


class PrepareStep(Request):
    """Finish adding up a round's contributions, and reply with what the objects measure of them.

    If this server is the only one that has any, it `applies` them at once.
    """

    round: int
    applies: bool
    seed: str | None = None  # For the global random generators, while the methods run.


class ApplyStep(Request):
    round: int
    measures: list[Payload]  # Every server's reply to `PrepareStep`.
    seed: str | None = None


class DiscardSteps(Request):
    below: int  # Rounds before this one will never be applied.
