"""What a hosted class can say about its methods: marks for users, and protocols for our own."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, overload, runtime_checkable

F = TypeVar("F")

STRIPES = 16  # After each write, replicas compare one of this many parts of a large array.

_MARK = "__coordinator_access__"


class Access(Enum):
    """What a hosted method does to its object, and so how a retry's call of it is treated."""

    READ = "is called afresh"
    WRITE = "is applied once, and a repeat gets the first reply"
    IDEMPOTENT = "is applied every time"
    MEAN = "contributes to a mean in a micro-batch, and is a write elsewhere"
    SUM = "contributes to a sum in a micro-batch, and is a write elsewhere"


def read_only(method: F) -> F:
    """Mark a hosted method that changes nothing. A retried closure calls it afresh, where any
    other method gives the reply that it gave the first time.
    """
    return _marked(method, Access.READ)


def idempotent(method: F) -> F:
    """Mark a hosted method that does no harm if it is repeated, such as one that stores a
    snapshot. A retry's calls are all applied, and a cancelled or lost attempt's are refused.
    """
    return _marked(method, Access.IDEMPOTENT)


@overload
def accumulated(method: F, /) -> F: ...
@overload
def accumulated(*, op: Literal["mean", "sum"] = "mean") -> Callable[[F], F]: ...


def accumulated(method: Any = None, /, *, op: str = "mean") -> Any:
    """Mark a hosted method of one argument, such as one that applies a gradient.

    In a micro-batch of `steps`, each call is a contribution and returns None. The method then runs
    once for the step, with the mean or the sum of those. Anywhere else it is an ordinary write.
    """
    if op not in ("mean", "sum") or isinstance(method, str):
        raise ValueError('write `@accumulated` for a mean, or `@accumulated(op="sum")` for a sum')
    access = Access[op.upper()]
    return partial(_marked, access=access) if method is None else _marked(method, access)


def _marked(method: F, access: Access) -> F:
    # The mark is text, because a checkpoint may store the class and must name nothing of ours.
    setattr(getattr(method, "__func__", method), _MARK, access.name)
    return method


def methods_of(cls: type) -> dict[str, Access]:
    members = ((name, getattr(cls, name, None)) for name in dir(cls) if not name.startswith("_"))
    return {name: Access[getattr(each, _MARK, "WRITE")] for name, each in members if callable(each)}


class SavedShard(NamedTuple):
    """Where one shard of a checkpoint lies, as seen from a shard that is loading it."""

    first_row: int  # For a variable: the loader's own number for the saved shard's first row.
    is_last: bool  # Whether the loader gets no other after this one.


@runtime_checkable
class Resharding(Protocol):
    """One of our own hosted classes, which can be restored into another number of shards.

    Nobody else checks that a checkpoint's arrays fit such an object.
    """

    def __load_shard__(self, state: dict[str, Any], saved: SavedShard) -> None:
        """Take what is ours from the state of one saved shard."""


@runtime_checkable
class Remarking(Protocol):
    """One of our own hosted classes, which may have to warn of what it has been loaded with."""

    def __load_warnings__(self) -> list[str]: ...


@runtime_checkable
class Comparable(Protocol):
    """One of our own hosted classes, whose `state_dict` may differ between replicas that agree."""

    def __compared__(self, stripe: int | None) -> object:
        """What must be the same on every replica. Of large arrays it may cover only one stripe."""


@runtime_checkable
class Rehearsing(Protocol):
    """One of our own hosted classes, whose device may have no room for a second object."""

    def __rehearsal__(self) -> Any:
        """An object for a restore to be tried on, or None if an ordinary new one will do.

        Its `__perform__` then loads the same into this one.
        """


class Sharing(NamedTuple):
    """What one of our own hosted methods returns to share memory. The worker gets the same.

    A descriptor that could not reach the worker is None.
    """

    value: Any
    descriptors: Sequence[Any]


class Noted(NamedTuple):
    """What one of our own hosted methods returns when it has something to tell the user.

    The caller gets `value`. The user's process shows each warning once, and logs each of `logs`.
    """

    value: Any
    warnings: Sequence[str] = ()
    logs: Sequence[str] = ()
