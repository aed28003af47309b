"""One scheduled call, the states that it goes through, and the placement that guides it.

            put            take             mark_finished
    (new) ------> QUEUED -------> RUNNING ----------------> SUCCEEDED
                   |  ^            | | |    mark_failed
                   |  '------------' | '------------------> FAILED
                   |     put_back    |      mark_cancelled
                   '-----------------'--------------------> CANCELLED

A closure in one of the last three states has *settled*, and never changes again.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any, Protocol, cast

from msgspec import Struct

from workers.wire.protocol.base import Failure, Message, Payload
from workers.wire.protocol.worker import BatchResult

# These are plain integers, because looking up an enum's member is a tenth of a closure's cost.
QUEUED, RUNNING, SUCCEEDED, FAILED, CANCELLED = range(5)
STATE_NAMES = ("queued", "running", "succeeded", "failed", "cancelled")


class BatchSize:
    """How many calls of one function make a batch. It is 1 until the calls have been timed."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 1


class Function(Struct, frozen=True):
    key: int
    name: str
    code: bytes
    batch_size: BatchSize


class Options(Struct, frozen=True):
    timeout: float | None = None
    retries: int = 3
    isolate: bool = False
    name: str | None = None
    in_epoch: bool = False  # If so, the end of the data is not an error.
    needs_room: bool = True  # False if the caller is the event loop, which cannot wait for itself.


class Dispatch(Enum):
    """What a placement has done with the closure at the head of its lane."""

    TAKEN = "The closure has left the queue, to run or to fail."
    WAITS = "It cannot start yet, and younger closures may go ahead of it."
    RESERVES = "It cannot start yet, and the idle workers are kept for it."


class Placement(Protocol):
    """Decides where a closure runs, and what becomes of each of its attempts.

    The rest of the core treats all closures alike, and asks the placement wherever they differ.
    `AnyWorker` is the plain one, and the others change parts of it.
    """

    @property
    def lane(self) -> Hashable:
        """Closures that wait for the same thing share a lane, and hold up no other lane."""

    @property
    def is_called_off(self) -> bool:
        """Whether the placement itself wants the running attempt to stop."""

    @property
    def is_repeatable(self) -> bool:
        """Whether a closure that has begun may be run again."""

    @property
    def runs_alone(self) -> bool:
        """Whether an attempt that has raised can be made again with nobody else's help."""

    @property
    def only_contributes(self) -> bool:
        """Whether an attempt changes nothing by itself, so that a lost one need not be fenced."""

    @property
    def awaits_caller(self) -> bool:
        """Whether the running closure is waiting for something that only the user can send."""

    def start(self, head: "Closure") -> Dispatch:
        """Send the closure to a worker if it can go now. At least one worker is idle."""

    def receive(self, message: Message) -> None:
        """The running closure has sent this."""

    def accepts(self, result: BatchResult) -> bool:
        """Take note of a worker's answer. If this is false, the closure is queued again."""

    def note_write_fault(self) -> None:
        """The running closure has ended its worker, perhaps by writing to mapped weights."""

    def finished(self, closures: Sequence["Closure"], values: Sequence[Payload]) -> None: ...

    def failed(self, closure: "Closure", failure: Failure, *, is_final: bool) -> None:
        """`is_final` is false if the closure raised, since a peer's death may be the cause."""

    def ran_out_of_data(self, closure: "Closure", failure: Failure | None) -> None:
        """StopIteration has escaped. There is a `failure` if the dataset had not ended."""

    def stopped(self, closure: "Closure") -> None:
        """The attempt was told to stop, and has."""

    def put_back(self, closures: Sequence["Closure"], *, was_lost: bool) -> None:
        """These attempts never began, or their worker was lost."""

    def cancel(self, closure: "Closure") -> None:
        """The user, or its `timeout`, wants this unsettled closure stopped."""

    def settled(self, closure: "Closure") -> None:
        """Let go of whatever the closure held. This must not change the queue."""


# The garbage collector does not track these, or it would walk a million of them again and again.
# So whatever could make a cycle is cleared when the closure settles.
class Closure(Struct, gc=False, eq=False):
    function: Function
    arguments: Payload
    size: int
    options: Options
    handles: list[Any] | None = None  # The handles among its arguments, which it keeps alive.
    datasets: tuple[int, ...] = ()  # The ids of those handles that are datasets.

    # These three are set when the closure is accepted. Closures are numbered in that order.
    placement: Placement = cast(Placement, None)
    number: int = -1
    seed: tuple[int, ...] = ()  # Without one, its random numbers follow its number.

    state: int = QUEUED
    generation: int = 0  # The generation in which its current attempt was taken.
    worker: int = 0  # The id of that attempt's worker.
    worker_index: int | None = None  # It is kept only while someone listens for events.
    attempt: int = 0
    crashes: int = 0  # Lost workers that count against `retries`.
    excused: int = 0  # Lost workers that do not.
    hosts_lost: int = 0
    device_errors: int = 0
    records: int = 0  # How many it has taken from its datasets.
    has_written: bool = False  # It is kept only for a closure that takes a dataset.

    is_stopping: bool = False
    value: Payload | None = None
    failure: Failure | None = None  # Its own error, or the one that had it cancelled.
    reports: deque[tuple[int, bytes]] | None = None  # Unread reports, with their order of arrival.

    @property
    def name(self) -> str:
        return self.options.name or self.function.name

    @property
    def is_settled(self) -> bool:
        return self.state >= SUCCEEDED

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
