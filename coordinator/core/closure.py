"""One scheduled call, and the states that it goes through.

            put            get              mark_finished
    (new) ------> QUEUED -------> RUNNING ----------------> SUCCEEDED
                   |  ^            | | |    mark_failed
                   |  '------------' | '------------------> FAILED
                   |     put_back    |      mark_cancelled
                   '-----------------'--------------------> CANCELLED

The last three are *settled*, and final.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from msgspec import Struct

from workers.wire.messages import Failure, Payload

# Plain integers, as looking up an enum's member would be a tenth of a closure's cost.
QUEUED, RUNNING, SUCCEEDED, FAILED, CANCELLED = range(5)
STATE_NAMES = ("queued", "running", "succeeded", "failed", "cancelled")


class Pace:
    """How many calls of one function make a batch. It is 1 until they have been measured."""

    __slots__ = ("batch",)

    def __init__(self) -> None:
        self.batch = 1


class Function(Struct, frozen=True):
    key: int
    name: str
    code: bytes
    pace: Pace


class Options(Struct, frozen=True):
    timeout: float | None = None
    retries: int = 3
    isolate: bool = False
    name: str | None = None
    in_epoch: bool = False  # the end of the data is then no error
    needs_room: bool = True  # false where the caller is the loop, which cannot wait for itself


class Placement(Protocol):
    """What a closure needs beyond any free worker. Such a closure is never batched."""

    @property
    def lane(self) -> Hashable:
        """Closures that wait for the same thing share a lane, and hold up no other lane."""

    def release(self) -> None:
        """The closure has settled."""


# Untracked, or the collector would walk a million of these again and again. The fields that
# could close a cycle are cleared when the closure settles.
class Closure(Struct, gc=False, eq=False):
    function: Function
    arguments: Payload
    size: int
    options: Options
    handles: list[Any] | None = None  # those among the arguments, kept alive
    placement: Placement | None = None
    watchers: list[Callable[[], object]] | None = None  # called once it has settled

    number: int = -1  # its place in the order of scheduling, once it has one
    state: int = QUEUED
    generation: int = 0  # in which the current attempt was taken
    worker: int = 0  # its id
    worker_index: int | None = None  # for events, and kept only while someone listens
    attempt: int = 0
    crashes: int = 0  # lost workers that count against `retries`
    excused: int = 0  # those that do not

    is_stopping: bool = False
    value: Payload | None = None
    failure: Failure | None = None  # its own, or the one that had it cancelled
    reports: deque[tuple[int, bytes]] | None = None  # unread, each with its order of arrival

    @property
    def name(self) -> str:
        return self.options.name or self.function.name

    @property
    def is_settled(self) -> bool:
        return self.state >= SUCCEEDED

    def watch(self, watcher: Callable[[], object]) -> None:
        self.watchers = [*(self.watchers or ()), watcher]

    def unwatch(self, watcher: Callable[[], object]) -> None:
        self.watchers = [other for other in self.watchers or () if other is not watcher] or None

    def describe(self) -> dict[str, Any]:
        return {
            "closure": self.number,
            "function": self.name,
            "attempt": self.attempt,
            "worker": self.worker_index,
            "generation": self.generation,
        }

    def __str__(self) -> str:
        return f"closure {self.number} ({self.name!r})"
