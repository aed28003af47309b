"""What lasts from one loop of steps to the next, and the core's part of a checkpoint."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coordinator.core.effects import Pending
from workers.wire.protocol.base import Payload


class Moment(NamedTuple):
    step: int
    seed: int | None
    positions: dict[int, dict[str, Any]]  # The keys are the datasets' handles.
    captures: list[Pending]  # For a save, these are the requests for the objects' state.
    finished: int = 0
    closures: int = 0
    loop: int = 0
    threads: dict[str, int] = {}  # noqa: RUF012
    edits: int = 0  # This and `shared` are not stored. They serve a rollback within the run.
    shared: dict[int, Payload | None] = {}  # noqa: RUF012


@dataclass
class Training:
    seed: int
    seeds_globals: bool
    seeds_steps: bool
    step: int = 0
    has_stepped: bool = False  # Whether this coordinator has applied a step.
    has_partial_step: bool = False  # It stays true until the user saves or restores.
    rounds: int = 0
    calls: Counter[str] = field(default_factory=Counter)  # The script's calls since the last step.

    closures: int = 0  # How many the script has scheduled since the last step.
    # Loops are numbered from 1. One that follows a failed loop is a retry, and keeps its number.
    loop: int = 0
    has_loop_failed: bool = False
    finished: int = 0  # The loops up to this number train no further, as `step.finish()` has asked.
    ended: int = 0  # The latest loop that has reached its end.
    has_gone_back: bool = False  # Whether the script has since restored an earlier step.

    @property
    def is_finished(self) -> bool:
        return self.loop <= self.finished

    def begin_loop(self, needs_restore: bool) -> None:
        if self.has_gone_back:  # By the step alone, a resumed script would run that loop again.
            self.finished, self.has_gone_back = max(self.finished, self.ended), False
        self.loop += not (self.loop and (self.has_loop_failed or needs_restore))
        self.has_loop_failed = False

    def count(self, step: int) -> None:
        self.step, self.has_stepped, self.closures = step, True, 0
        self.calls.clear()

    def resume_from(self, moment: Moment, is_rollback: bool) -> None:
        """After a rollback the bodies run again, and so decide again when their loop finishes."""
        self.has_gone_back |= self.ended == self.loop and moment.step < self.step
        self.step, self.has_partial_step, self.closures = moment.step, False, moment.closures
        self.seed = self.seed if moment.seed is None else moment.seed
        self.finished = max(moment.finished, min(self.finished, self.loop - is_rollback))
        self.calls.clear()

    def seed_for_closure(self, is_in_epoch: bool) -> tuple[int, ...]:
        """A closure's number depends on faults and resumes once there are steps, and this does not.

        How many closures an epoch takes depends on timing. So those are not counted, and their
        seeds are completed from the records that they begin at.
        """
        self.closures += not is_in_epoch
        return self.seed, self.step, self.closures + 1

    def seed_for_call(self, call: str, seed_without_steps: int) -> str | None:
        if not (self.seeds_globals or (self.seeds_steps and self.step)):
            return None
        self.calls[call] += 1
        seed = self.seed if self.step else seed_without_steps
        return f"{seed} {self.step} {call} {self.calls[call]}"
