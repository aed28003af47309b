"""A dataset's shards: how far each has been read, where it is open, and who has leased it."""

import zlib
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from workers.wire.messages import Lease, Reading


@dataclass(eq=False, slots=True)
class Shard:
    index: int
    position: int = 0
    has_ended: bool = False
    is_leased: bool = False
    home: int | None = None  # the worker that has it open


class Shards:
    def __init__(self, handle: int, count: int, seed: int) -> None:
        self.handle = handle
        self.seed = seed
        self.epoch = 0
        self.all = [Shard(index) for index in range(count)]

    def lease(self, shard: Shard) -> Lease:
        # 32 bits, since that is what numpy.random.seed takes.
        seed = zlib.crc32(f"{self.seed} {self.epoch} {shard.index}".encode())
        return Lease(self.handle, shard.index, self.epoch, seed, shard.position)

    def next_epoch(self) -> None:
        # New objects, so that a closure which still holds an old one moves nothing.
        self.epoch += 1
        self.all = [Shard(shard.index, home=shard.home) for shard in self.all]

    def state(self) -> dict[str, Any]:
        return {
            "shards": len(self.all),
            "seed": self.seed,
            "epoch": self.epoch,
            "positions": [shard.position for shard in self.all],
            "ended": [shard.has_ended for shard in self.all],
        }

    def load(self, state: dict[str, Any]) -> None:
        self.seed, self.epoch = state["seed"], state["epoch"]
        rows = zip(self.all, state["positions"], state["ended"], strict=True)
        self.all = [Shard(old.index, at, ended, home=old.home) for old, at, ended in rows]


class Loan:
    """One closure's need for a shard, which it keeps over retries.

    Of several datasets it gets the shards of one index, which end together as in `zip`.
    """

    def __init__(self, datasets: tuple[Shards, ...]) -> None:
        self.datasets = datasets
        self.leases: list[Lease] = []
        self.taken = 0
        self._shards: tuple[Shard, ...] = ()

    @property
    def lane(self) -> Hashable:
        # A retry must not wait behind a closure that is waiting for the retry's shard.
        return None if self._shards else self.datasets

    @property
    def is_hopeless(self) -> bool:
        by_index = zip(*(dataset.all for dataset in self.datasets), strict=True)
        return not self._shards and all(any(each.has_ended for each in row) for row in by_index)

    def choose(self, idle: Collection[int]) -> int | None:
        """The worker to run on, or None if there is no shard to be had now."""
        if not (free := self._shards[:1] or self._free()):
            return None
        homes = (shard.home for shard in free if shard.home is not None and shard.home in idle)
        return next(homes, next(iter(idle)))

    def take(self, worker: int) -> None:
        def effort(shard: Shard) -> tuple[bool, bool, int]:
            # Moving a shard means making it again and skipping forward.
            return shard.home != worker, shard.home is not None, shard.position

        if not self._shards:
            index = min(self._free(), key=effort).index
            self._shards = tuple(dataset.all[index] for dataset in self.datasets)
            self.leases = [dataset.lease(dataset.all[index]) for dataset in self.datasets]
        for shard in self._shards:
            shard.is_leased, shard.home = True, worker

    def advance(self, readings: list[Reading]) -> bool:
        """Record what an attempt read. False if a shard was empty, so that it never began."""
        for shard, reading in zip(self._shards, readings, strict=False):
            shard.position += reading.taken
            shard.has_ended = reading.exhausted
            self.taken += reading.taken
        return self.taken > 0 or not any(reading.exhausted for reading in readings)

    def release(self) -> None:
        for shard in self._shards:
            shard.is_leased = False
        self._shards, self.leases = (), []

    def _free(self) -> list[Shard]:
        """The first dataset's shards whose index is to be had in all of them."""
        shards = (each for dataset in self.datasets for each in dataset.all)
        unfit = {each.index for each in shards if each.has_ended or each.is_leased}
        return [each for each in self.datasets[0].all if each.index not in unfit]
