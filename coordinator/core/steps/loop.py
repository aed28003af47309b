"""A loop of steps: it has each step planned, run and committed, and then counts it.

Only when a step has been applied do the datasets' positions and the count of steps move. So
abandoning a step before its commit only takes cancelling its micro-batches and forgetting them.
"""

from collections import deque
from enum import Enum
from logging import DEBUG, WARNING

from coordinator.core.datasets import DatasetGroup
from coordinator.core.effects import Topic
from coordinator.core.losses import MAX_EXCUSED
from coordinator.core.queue import Phase
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.router import Router
from coordinator.core.steps.commit import Stage, StepCommit
from coordinator.core.steps.plan import Planner, StepPlan
from coordinator.core.steps.rounds import Round
from coordinator.core.steps.running import Running
from coordinator.core.steps.skips import Skips
from coordinator.core.steps.timing import Timing
from coordinator.core.training import Training
from workers.common.errors import ServerLost
from workers.wire.protocol.base import Failure
from workers.wire.protocol.steps import Accept
from workers.wire.protocol.worker import REPLICATED
from workers.wire.serialization import failures

_PARTIAL = "Step {} may have been applied in part. Restore a checkpoint before training on."


class Stopped(Enum):
    """The outcomes of a request, other than a round that has been applied."""

    AT_END = "The loop has reached `stop` or `epochs`, or has been told to finish."
    BY_CANCEL = "An error or a cancel has come first."


class StepLoop:
    """Owns the rounds that are under way. `request` asks for an `outcome`, and `take` clears it."""

    def __init__(
        self,
        scheduler: Scheduler,
        router: Router,
        training: Training,
        timing: Timing,
        plan: StepPlan,
        group: DatasetGroup | None,
    ) -> None:
        self.outcome: Round | Stopped | None = None
        self.is_closed = False
        self._scheduler, self._queue, self._effects = scheduler, scheduler.queue, scheduler.effects
        self._router = router
        self._training = training
        self._timing = timing
        self._plan = plan
        self._group = group
        self._rounds: deque[Round] = deque()
        self._commit: StepCommit | None = None  # The first round's, while that is with the servers.
        self._is_requested = False
        self._last_step = 0  # No later step may be started yet.
        self._origin: tuple[int, ...] | None = None  # What the plan was made from.
        self._epoch_has_step = False
        self._skips = Skips()
        self._running = Running(scheduler, plan.backups, bool(router.replicas.objects))
        self._running.maps_weights = not plan.max_staleness
        self._plan_afresh()

    @property
    def is_applying(self) -> bool:
        return self._commit is not None

    # Commands

    def request(self, *, is_cancelled: bool = False) -> None:
        if self.outcome is not None or self.is_closed:
            return
        if not self.is_applying and self._origin != self._present():
            self.abandon()  # The loop's body has restored, or has used a dataset.
            self._plan_afresh()
        self._is_requested = True
        self._last_step = self._training.step + 1 + self._plan.max_staleness
        if is_cancelled and not self.is_applying:
            self._conclude(Stopped.BY_CANCEL)

    def take(self) -> Round | Stopped | None:
        """Only the caller's thread uses this, so it may be run as a query."""
        outcome, self.outcome = self.outcome, None
        return outcome

    def abandon(self) -> None:
        """Drop all unapplied work. A step that the servers are already applying is finished."""
        if self._commit is not None:
            self._commit.abandon()
            self._commit = self._commit if self._commit.is_with_servers else None
        kept = [self._rounds.popleft()] if self._commit else []
        dropped, self._rounds = self._rounds, deque(kept)
        self._is_requested, self._last_step, self._origin = False, 0, None
        self._effects.changed.append(Topic.STEP)
        for closure in [each for round in dropped for each in round.unsettled]:
            if not closure.is_settled:
                closure.placement.cancel(closure)
        if dropped and not kept:
            self._router.discard_steps(self._training.rounds)

    def close(self) -> None:
        self.abandon()
        self._running.close()
        self.is_closed = True

    # Consequences

    def advance(self) -> None:
        self._running.advance()
        while True:
            is_committed = self._commit is not None and self._commit.stage is Stage.APPLYING
            if not is_committed and (self._is_requested or self._rounds) and self._is_cancelled():
                self._conclude(Stopped.BY_CANCEL)
            for round in list(self._rounds)[self.is_applying :]:
                self._accept(round)
                if self._router.replicas.is_in_use:
                    self._run_missing_again(round)
            if self._is_requested and not self.is_applying:
                self._replace_misplanned()
            if self._commit is None and (self._is_requested or self._rounds):
                if not any(round.failure for round in self._rounds):
                    self._planner.extend(self._rounds, self._last_step)
                if self._is_requested:
                    self._begin_commit()
            if self._commit is None:
                return
            if self._commit.stage is Stage.PREPARING:
                self._rounds[0].applying_at = self._scheduler.timers.now
            self._commit.advance()
            if self._commit.is_with_servers:
                return
            self._end_commit(self._commit, self._rounds[0])

    def _accept(self, round: Round) -> None:
        """Tell the servers which attempts count."""
        for rank, servers in round.unaccepted.items():
            closure = round.closures[rank]
            for index in servers:
                accept = Accept(0, round.id, closure.worker, closure.number)
                if index == REPLICATED:
                    self._router.replicas.exchanges.accept(accept, rank, round.held[rank].holder)
                else:
                    self._router.notify(index, accept)
        round.unaccepted.clear()

    def _run_missing_again(self, round: Round) -> None:
        # With a cancel under way the queue takes nothing, and the round is about to go.
        exchanges = self._router.replicas.exchanges
        for rank in () if self._is_cancelled() else exchanges.take_missing(round.id):
            if round.closures[rank].excused < MAX_EXCUSED:
                self._planner.run_again(round, rank)
            else:
                problem = f"rank {rank} lost the replica that held it {MAX_EXCUSED} times"
                round.failure = failures.capture(ServerLost(f"{problem} in step {round.step}"))

    def _replace_misplanned(self) -> None:
        if (round := next((each for each in self._rounds if each.is_misplanned), None)) is None:
            return
        if (failure := self._skips.doubt(round)) is not None:
            self._fail(failure)
        else:
            self.abandon()
            self.request()

    def _is_cancelled(self) -> bool:
        return (
            self._plan.micro_batch.is_stopping
            or any(each.is_cancelled for each in self._rounds)
            or self._queue.phase is not Phase.ACCEPTING
            or self._generation != self._queue.generation
        )

    def _begin_commit(self) -> None:
        """Commit the first round, if its micro-batches are done. Or else end the request."""
        if not self._rounds:
            self._training.ended = self._training.loop
            self._conclude(Stopped.AT_END)
        elif (round := self._rounds[0]).failure is not None:
            self._fail(round.failure)
        elif round.unsettled or not round.is_planned:
            return
        elif (failure := self._skips.check(round)) is not None:
            self._fail(failure)
        elif self._group and round.closures and not (round.skipped or round.has_records):
            problem = f"{self._plan.micro_batch.name!r} took no record from its dataset"
            self._fail(
                ValueError(f"{problem} in step {round.step}. Call `next` on the dataset in it.")
            )
        elif not all(map(self._router.has_started, round.servers)):
            self._fail(ServerLost("a server was lost during the step. Restore a checkpoint."))
        else:
            seed = f"{self._training.seed} {round.step}" if self._training.seeds_steps else None
            round.computed_at = round.applying_at = self._scheduler.timers.now
            self._commit = StepCommit(round.id, seed, self._router.ask)
            self._commit.begin(round.servers)

    def _end_commit(self, commit: StepCommit, round: Round) -> None:
        self._commit = None
        self._effects.changed.append(Topic.STEP)
        if commit.stage is Stage.INCOMPLETE:
            if self._origin is None:  # The step was abandoned, but it was too late to stop it.
                self.abandon()
            return
        if (failure := commit.failure) is None:
            self._count(self._rounds.popleft())
            return
        if commit.stage is Stage.TORN:
            self._training.has_partial_step = True
            failure.origin = f"{failure.origin} {_PARTIAL.format(round.step)}".strip()
        self._fail(failure)

    def _count(self, round: Round) -> None:
        """The round is applied. Move the datasets and the count of steps past it."""
        has_values = any(each.value is not None for each in round.closures)
        is_step = bool(round.servers or round.skipped or has_values)
        self._skips.count(round)
        self._epoch_has_step |= is_step
        if self._group is not None and not self._move_datasets(self._group, round):
            return
        if is_step:
            self._training.count(round.step)
            if round.servers or not round.skipped:
                self._running.uses_replicas = REPLICATED in round.servers
            self._router.servers.edits += 1
            for rank, failure in sorted(round.skipped.items()):
                fields = {"step": round.step, "rank": rank, "cause": failures.summary(failure)}
                self._effects.log("micro_batch_skipped", WARNING, **fields)
            if not round.skipped:
                self._warn_of_idle_closures(round)
            self._effects.log("step_applied", DEBUG, step=round.step, epoch=round.epoch)
            if not self._plan.max_staleness:  # Otherwise the parts of several steps overlap.
                self._timing.note_step(round)
            self.outcome, self._is_requested = round, False
        self._origin = self._origin and self._present()
        if round.closures and not is_step:  # Later rounds were numbered as if it would count.
            self.abandon()
            self.request()

    def _move_datasets(self, group: DatasetGroup, round: Round) -> bool:
        if round.epoch != group.datasets[0].epoch:  # The step before has already ended the epoch.
            return True
        for dataset in group.datasets:
            dataset.turn = dataset.turn if round.turn is None else round.turn % group.count
        for index, positions in round.positions.items():
            group.set_positions(index, positions)
        if group.has_ended:
            if not self._epoch_has_step:
                problem = f"the dataset has too few records for a step in epoch {round.epoch}"
                self._fail(ValueError(f"{problem}. Check what `make` gives for each shard."))
                return False
            self._epoch_has_step = False
            for dataset in group.datasets:
                dataset.next_epoch()
        return True

    def _warn_of_idle_closures(self, round: Round) -> None:
        name = self._plan.micro_batch.name
        if not round.servers:
            self._effects.warn(
                f"a step of {name!r} made no contribution, so it changed nothing. Call a method "
                "that is marked @coordinator.accumulated in it, or use `model.step()`."
            )
        if self._group and not all(closure.records for closure in round.closures):
            self._effects.warn(f"a micro-batch of {name!r} took no record from its dataset.")

    def _fail(self, error: Failure | Exception) -> None:
        self._queue.cancel_all(error if isinstance(error, Failure) else failures.capture(error))
        self._conclude(Stopped.BY_CANCEL)

    def _conclude(self, outcome: Stopped) -> None:
        if self._is_requested:
            self.outcome = outcome
        self.abandon()

    def _present(self) -> tuple[int, ...]:
        """The plan assumes all this. If a restore or another closure changes it, we plan again."""
        changes = [each.changes for each in self._group.datasets] if self._group else []
        training = self._training
        return self._queue.generation, training.step, training.seed, training.finished, *changes

    def _plan_afresh(self) -> None:
        self._origin = self._present()
        self._generation = self._queue.generation
        self._planner = Planner(
            self._scheduler,
            self._training,
            self._plan,
            self._group,
            self._router.replicas,
            self._running,
        )
        datasets = self._group.datasets if self._group else ()
        self._epoch_has_step = any(at.taken for each in datasets for at in each.positions)
