"""The commands for what outlasts a closure: hosted objects, datasets and shared values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coordinator.core.barriers import Barrier, Barriers
from coordinator.core.batches import Batches
from coordinator.core.effects import Effects, Pending, Topic
from coordinator.core.queries import Queries
from coordinator.core.servers.directory import Placing
from coordinator.core.servers.router import Router
from coordinator.core.training import Moment
from workers.wire.protocol.base import Payload
from workers.wire.protocol.server import Commit, ObjectRequest
from workers.wire.protocol.worker import Install


class Hosting(Queries):
    """The part of `CoordinatorState` that places, calls, moves, saves and restores such state."""

    effects: Effects
    _router: Router
    _barriers: Barriers
    _batches: Batches

    # What handles stand for

    def install(self, handle: int, description: Payload, objects: Sequence[int] = ()) -> None:
        homes = {each: self._directory.homes[each] for each in objects}
        self._resources.install(Install(handle, description, homes, self.generation))

    def place(self, name: str, recipes: Mapping[int, Payload], how: Placing = "in turn") -> None:
        self._directory.place(name, recipes, how)

    def forget_places(self, objects: Sequence[int]) -> None:
        self._directory.forget(objects)

    def share(self, handle: int, value: Payload) -> int:
        self._servers.edits += 1
        return self._resources.share(handle, value)

    def note_edit(self) -> None:
        self._servers.edits += 1

    def put_back_shared(self, values: dict[int, Payload | None]) -> dict[int, int]:
        return self._resources.put_back(values)

    def add_dataset(self, handle: int, shards: int, seed: int) -> None:
        self._datasets.add(handle, shards, seed)

    def next_epoch(self, handles: Iterable[int], *, is_edit: bool = False) -> None:
        self._servers.edits += is_edit
        for handle in handles:
            self._datasets.by_handle[handle].next_epoch()

    def rewind(self, positions: dict[int, dict[str, Any]]) -> None:
        for handle in positions.keys() & self._datasets.by_handle.keys():
            self._datasets.by_handle[handle].load(positions[handle])

    def forget(self, handle: int) -> None:
        self._resources.forget(handle)
        self._datasets.forget(handle)

    def seed_for_call(self, name: str) -> str | None:
        """The seed for one of the script's calls of a hosted method, the same after a resume."""
        return self._training.seed_for_call(f"{name} {self._steps is not None}", self._batches.seed)

    def ask_servers(self, requests: Sequence[ObjectRequest]) -> list[Pending]:
        return [self._router.ask(self._directory.homes[each.handle], each) for each in requests]

    def notify_servers(self, requests: Sequence[ObjectRequest]) -> None:
        for each in requests:
            self._router.notify(self._directory.homes.get(each.handle), each)

    def should_move_servers(self) -> bool:
        return not self._open_runs and self._moves.are_due()

    def move_servers(self, owner: object) -> None:
        """The moves take over the caller's turn, and keep closures back until they have ended."""
        assert self._checkpointer is owner
        if not self.is_applying:
            if self._steps is not None:
                self._steps.abandon()
            self._checkpointer = self._moves
            self._moves.start()

    # Checkpoints

    def add_barrier(self) -> Barrier:
        unsettled = self._backlog.count + self._queue.inflight + self._queue.draining
        return self._barriers.add(self._queue.totals.scheduled, unsettled)

    def hold(self, owner: object) -> Barrier | None:
        """Keep later closures from starting, and return a barrier for the earlier ones.

        Returns None if another save or restore has its turn.
        """
        if self._checkpointer is not None:
            return None
        self._checkpointer = owner
        self._backlog.hold_from(self._queue.totals.scheduled)
        return self.add_barrier()

    def release_hold(self, owner: object, *, keeps_turn: bool = False) -> None:
        if self._checkpointer is owner:
            self._checkpointer = owner if keeps_turn else None
            self._backlog.hold_from(math.inf)
            self.effects.changed.append(Topic.HOLD)

    def pass_turn(self, owner: object, successor: object) -> None:
        assert self._checkpointer is owner
        self._checkpointer, self._training.has_partial_step = successor, False

    def capture(self, asks: Sequence[ObjectRequest] = ()) -> Moment:
        """Note the core's part of the state as it is now, and ask the servers for theirs."""
        # Only a loop of steps puts shared values back, and old ones may be large.
        shared = {} if self._steps is None else self._resources.shared_values()
        step, seed, positions = self.global_step, self._training.seed, self.positions()
        counts = self._training.finished, self._training.closures, self.loop
        captures, threads = self.ask_servers(asks), self.save_threads()
        return Moment(step, seed, positions, captures, *counts, threads, self.edits, shared)

    def save_threads(self) -> dict[str, int]:
        return self._batches.threads.save()

    def load_threads(self, saved: dict[str, int]) -> None:
        self._batches.threads.load(saved, self._staffing.hosts.values())
        self._servers.ping(self._servers.by_id.values())  # It tells them their threads.

    def restore(
        self,
        checkpoint: int | None,
        moment: Moment,
        job: int,
        objects: list[int],
        is_rollback: bool,
    ) -> list[Pending]:
        """With no `checkpoint`, only some things are restored, and the run itself is left alone.

        This is one command, so that a Ctrl-C cannot leave the data behind the objects.
        """
        self.rewind(moment.positions)
        self._servers.edits += 1
        if checkpoint is not None:
            self._batches.resume_from(checkpoint)
            self._training.resume_from(moment, is_rollback)
            self.load_threads(moment.threads)
        by_server = self._directory.by_server(objects).items()
        return [self._router.ask(index, Commit(0, job, staged)) for index, staged in by_server]

    def end_job(self, job: int, objects: list[int]) -> None:
        """Have the servers of these objects drop what they keep for a save or a restore."""
        for index in self._directory.by_server(objects):
            self._router.notify(index, Commit(0, job, []))

    def fail_over(self, job: int) -> bool:
        """Whether a save has lost the replica that was writing it, and another has taken over."""
        return self._replicas.jobs.fail_over(job)
