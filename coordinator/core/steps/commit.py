"""Applying one step on all of its servers, or on none.

Micro-batches only leave their contributions with the servers. When all have succeeded, each server
*prepares*: it finishes its sums and checks them, which changes nothing and may fail. Only if all
have prepared are they told to *apply* the step. From then on it cannot be abandoned.

A single server is asked to do both at once, since it has nobody to agree with.

The replicas count as one server, which may also answer that it has lost some of the contributions.
The step then goes back to its micro-batches. So they apply it before any other server does.
"""

from collections.abc import Callable, Collection
from enum import Enum

from coordinator.core.effects import Pending
from workers.common.errors import ServerLost
from workers.wire.protocol.base import Failure, Payload, Request
from workers.wire.protocol.steps import ApplyStep, PrepareStep
from workers.wire.protocol.worker import REPLICATED


class Stage(Enum):
    COMPUTING = "Micro-batches are running, or nobody has asked for the step yet."
    PREPARING = "The servers are finishing their sums, and nothing has changed."
    APPLYING = "The servers have been told to run the accumulated methods."
    APPLIED = "Every server has applied the step."
    ABSENT = "No server has applied any of it, and none will."
    INCOMPLETE = "Nothing is applied, and some micro-batches must run again."
    TORN = "Some of it may have been applied, so only a restore gives a sound state again."


# For each stage, the events that can happen in it and the stages that they lead to.
TRANSITIONS = {
    Stage.COMPUTING: {
        "computed for no server": Stage.APPLIED,
        "computed for one server": Stage.APPLYING,
        "computed for several": Stage.PREPARING,
        "abandoned": Stage.ABSENT,
    },
    Stage.PREPARING: {
        "all succeeded": Stage.APPLYING,
        "contributions lost": Stage.INCOMPLETE,
        "refused": Stage.ABSENT,
        "server lost": Stage.ABSENT,
        "abandoned": Stage.ABSENT,
    },
    Stage.APPLYING: {
        "replicas succeeded": Stage.APPLYING,
        "all succeeded": Stage.APPLIED,
        "contributions lost": Stage.INCOMPLETE,
        "refused": Stage.ABSENT,  # A single server has failed to prepare.
        "server lost": Stage.TORN,
        "method raised": Stage.TORN,
        "abandoned": Stage.APPLYING,
    },
    Stage.APPLIED: {"abandoned": Stage.APPLIED},
    Stage.ABSENT: {"abandoned": Stage.ABSENT},
    Stage.INCOMPLETE: {"abandoned": Stage.ABSENT},
    Stage.TORN: {"abandoned": Stage.TORN},
}


class StepCommit:
    """Owns one round's stage. `ask` sends a request to the server that has an index."""

    def __init__(
        self, round: int, seed: str | None, ask: Callable[[int, Request], Pending]
    ) -> None:
        self.stage = Stage.COMPUTING
        self.failure: Failure | None = None
        self._round = round
        self._seed = seed
        self._ask = ask
        self._requests: dict[int, Pending] = {}
        self._measures: list[Payload] = []
        self._after_replicas: list[int] = []

    @property
    def is_with_servers(self) -> bool:
        return self.stage in (Stage.PREPARING, Stage.APPLYING)

    def begin(self, servers: Collection[int]) -> None:
        """Every micro-batch has succeeded or been skipped, and these servers have contributions."""
        is_alone = len(servers) == 1 and REPLICATED not in servers
        self._move(
            f"computed for {'one server' if is_alone else 'several' if servers else 'no server'}"
        )
        for index in sorted(servers):
            self._requests[index] = self._ask(
                index, PrepareStep(0, self._round, is_alone, self._seed)
            )

    def abandon(self) -> None:
        self._move("abandoned")

    def advance(self) -> None:
        """Go on to the next stage, if every server has answered."""
        if not (self.is_with_servers and all(each.reply for each in self._requests.values())):
            return
        replies = [each.reply for each in self._requests.values() if each.reply]
        if failed := next((reply for reply in replies if reply.failure), None):
            assert failed.failure is not None
            self.failure, is_lost = failed.failure, failed.failure.kind == ServerLost.__name__
            self._move(
                "method raised" if failed.is_partial else "server lost" if is_lost else "refused"
            )
        elif any(reply.value is None for reply in replies):
            self._move("contributions lost")
        elif self.stage is Stage.PREPARING:
            self._move("all succeeded")
            self._measures = [reply.value for reply in replies if reply.value is not None]
            servers = [*self._requests]
            first = [REPLICATED] if REPLICATED in servers else servers
            self._after_replicas = [each for each in servers if each not in first]
            self._apply(first)
        elif self._after_replicas:
            self._move("replicas succeeded")
            servers, self._after_replicas = self._after_replicas, []
            self._apply(servers)
        else:
            self._move("all succeeded")

    def _apply(self, servers: list[int]) -> None:
        self._requests = {
            index: self._ask(index, ApplyStep(0, self._round, self._measures, self._seed))
            for index in servers
        }

    def _move(self, event: str) -> None:
        assert event in TRANSITIONS[self.stage], f"{event!r} cannot happen while {self.stage.name}"
        self.stage = TRANSITIONS[self.stage][event]
