"""Which micro-batches make up each step, and which shard each of them reads.

Ranks take the unfinished shards in turn, as a serial loop would. A planner runs ahead of the
datasets' own positions, which move only when a step is applied. So discarding a planner undoes
the reads of the steps that were not applied.
"""

import itertools
from collections import deque
from typing import NamedTuple

from coordinator.core.closure import Closure
from coordinator.core.datasets import DatasetGroup, Position, have_ended
from coordinator.core.scheduler import Scheduler
from coordinator.core.servers.replicas.group import Replicas
from coordinator.core.steps.micro_batches import MicroBatch
from coordinator.core.steps.rounds import Round, RunningShard, Work
from coordinator.core.steps.running import Running
from coordinator.core.steps.shares import Shares
from coordinator.core.steps.waiting import Waiting
from coordinator.core.training import Training
from workers.wire.protocol.worker import StepRank

# A shard follows the plan if moving it takes at most this share of a micro-batch's time.
CHEAP_MOVE = 0.1


class StepPlan(NamedTuple):
    micro_batch: Closure  # Each micro-batch is a copy of this, which is never queued itself.
    look_ahead: Closure  # A copy of this finds out whether a shard has another record.
    accumulate: int
    stop: float
    epochs: float
    max_staleness: int
    backups: bool | None = None
    skip: frozenset[str] = frozenset()


class Planner:
    """Owns the running positions of a loop's shards, from the moment at which it was made."""

    def __init__(
        self,
        scheduler: Scheduler,
        training: Training,
        plan: StepPlan,
        group: DatasetGroup | None,
        replicas: Replicas,
        running: Running,
    ) -> None:
        self._scheduler = scheduler
        self._training = training
        self._plan = plan
        self._group = group
        self._replicas = replicas
        self._running, self._paces = running, running.paces
        self._waiting = Waiting(scheduler, running, training.seed, replicas.awaits_replica)
        self._new: list[MicroBatch] = []  # They are queued, and have yet to be given a home.
        self._next_step = training.step + 1
        self._epochs = [dataset.epoch for dataset in group.datasets] if group else [0]
        self._order: deque[RunningShard] = deque()  # Those that may have records, the next first.
        if group is not None:
            self._order += (
                RunningShard(group, at, group.positions(at)) for at in range(group.count)
            )
            self._order.rotate(-group.datasets[0].turn)

    def extend(self, rounds: deque[Round], last_step: int) -> None:
        """Plan as far as the shards are known, and as far as `last_step`."""
        plan = self._plan
        while True:
            if not rounds or rounds[-1].is_planned:
                is_past_end = self._next_step > min(plan.stop, last_step)
                is_past_end |= self._training.is_finished
                # Rounds with no micro-batch end epochs, and an empty dataset has no end of those.
                has_enough = len(rounds) > 2 * plan.max_staleness + 1
                if is_past_end or self._epochs[0] >= plan.epochs or has_enough:
                    return
                rounds.append(
                    Round(self._training.rounds, self._next_step, self._epochs[0], plan.skip)
                )
                rounds[-1].planned_at = self._scheduler.timers.now
                self._training.rounds += 1
                self._share_out(rounds[-1])
            is_full = self._fill(round := rounds[-1])
            for batch in self._new[:: -1 if round.shares else 1]:
                self._waiting.add(batch)
            self._new = []
            if not is_full:
                return
            round.is_planned = True
            self._next_step += bool(round.closures)

    def run_again(self, round: Round, rank: int) -> None:
        """The rank's contributions have been lost. It reads the same records once more."""
        held, before = round.held[rank], round.closures[rank]
        work = Work(self._plan.micro_batch, round, held.place, held.start, held.leases)
        batch = MicroBatch(self._scheduler, self._waiting, self._running, work, before)
        batch.closure.excused += 1
        batch.closure.hosts_lost += 1
        round.closures[rank] = batch.closure
        self._waiting.add(batch)

    def _share_out(self, round: Round) -> None:
        if self._running.uses_replicas or self._plan.backups:
            self._paces.review(self._scheduler.fleet.workers)
        if self._running.uses_replicas and (groups := self._replicas.groups()):
            round.shares = Shares(groups, self._paces.of, self._plan.accumulate)

    def _fill(self, round: Round) -> bool:
        """Add the micro-batches whose shards are known. Returns whether the round has them all."""
        plan, order = self._plan, self._order
        while len(round.closures) < plan.accumulate:
            if self._group is not None:
                while order and have_ended(order[0].positions):
                    ended = order.popleft()
                    round.positions[ended.index] = ended.positions
                if not order:
                    self._start_next_epoch(self._group)
                    return True
                if order[0].needs_a_look:
                    for ahead, each in enumerate(itertools.islice(order, plan.accumulate)):
                        if each.needs_a_look:
                            rank = (len(round.closures) + ahead) % plan.accumulate
                            self._queue(plan.look_ahead, round, None, each, rank)
                if order[0].is_busy:
                    return False
                round.turn = order[0].index + 1
            place = StepRank(round.id, round.step, len(round.closures), plan.accumulate)
            place.may_be_skipped = bool(plan.skip)
            shard = order[0] if order else None
            round.closures.append(self._queue(plan.micro_batch, round, place, shard, place.rank))
            order.rotate(-1)
        return True

    def _start_next_epoch(self, group: DatasetGroup) -> None:
        self._epochs = [epoch + 1 for epoch in self._epochs]
        start = (Position(),) * len(group.datasets)
        self._order += (RunningShard(group, index, start) for index in range(group.count))

    def _queue(
        self,
        template: Closure,
        round: Round,
        place: StepRank | None,
        shard: RunningShard | None,
        rank: int,
    ) -> Closure:
        """A look ahead goes to the worker of the `rank` that is likely to read its shard."""
        leases, may_move = [], True
        if shard is not None:
            shard.is_busy = True
            leases = shard.group.leases(shard.index, shard.positions, self._epochs)
            is_open = shard.group.home(shard.index) in self._scheduler.fleet.workers
            may_move = not is_open or shard.move_seconds <= CHEAP_MOVE * self._paces.typical
        batch = MicroBatch(
            self._scheduler,
            self._waiting,
            self._running,
            Work(template, round, place, shard, leases),
        )
        if round.shares is not None and may_move:
            batch.planned = round.shares.workers[rank]
        elif round.shares is not None and batch.home and place is not None:
            round.shares.give(rank, batch.home)
        self._new.append(batch)
        return batch.closure
