"""What a worker asks of a model's shard at the start and the end of a block, and what it gets."""

from typing import Any, NamedTuple

from workers.arenas.memory import ArenaName
from workers.torch.snapshots import Edits


class Wish(NamedTuple):
    version: int | None  # If this is still the shard's, the answer is None.
    device: str | None  # Where the worker would like an arena. With None it wants none.
    arena: int  # The id of the last one that it was offered.
    checksums: dict[str, int | None]  # Of the frozen parameters that it has in its own memory.
    by_value: frozenset[str] | None  # Those that it cannot get from an arena. None is all.


class Weights(NamedTuple):
    """One version of a shard. A new arena comes with two descriptors: its own, and its clock's."""

    version: int
    steps: int
    signature: int
    trained: bytes
    arena: ArenaName | None
    absent: frozenset[str]  # The parameters that have left the arena, whose places are stale.
    checksums: dict[str, int]
    values: dict[str, Any]  # A frozen one is left out if the worker's checksum is right.
    buffers: dict[str, Any]
    other_state: dict[str, Any]  # For `load_state_dict`, if the layout has such state.
    edits: Edits
    evaluating: list[str]  # The layers that stay in evaluation mode during training.


class Grant(NamedTuple):
    """The lease of a slot. One that the worker has not mapped comes with its descriptor."""

    ticket: int
    arena: ArenaName
    living: list[int]  # The ids of all the shard's slots. The worker lets go of any other.
