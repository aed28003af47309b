"""Sharing out a step's ranks, so that all workers finish together and few sums cross the network.

The workers of one replica form a group. That replica can add up only whole spans of the rank tree.
So a group with 5 ranks gets a span of 4 and a span of 1, and sends two sums. Laying out all spans
from the widest down keeps each one aligned. Workers run their ranks from the highest down, so a
group's narrow spans travel while it is still computing its widest.
"""

import heapq
from collections.abc import Callable

from workers.steps.tree import Span


class Shares:
    """Owns one round's plan. `workers` has the worker that each rank is meant for."""

    def __init__(self, groups: list[list[int]], pace: Callable[[int], float], ranks: int) -> None:
        self._replica_of = {worker: at for at, group in enumerate(groups) for worker in group}
        turns = _take_turns(groups, pace, ranks)
        spans = [
            (1 << bit, group)
            for group, own in enumerate(turns)
            for bit in range(len(own).bit_length())
            if len(own) >> bit & 1
        ]
        spans.sort(key=lambda span: -span[0])
        planned = [group for width, group in spans for _ in range(width)]
        self.workers = [turns[group].pop() for group in planned]
        self._groups: list[int | None] = [*planned]
        self._started: set[int] = set()

    def give(self, rank: int, worker: int) -> None:
        """The rank goes to this worker, whether or not that was the plan."""
        self._groups[rank] = self._replica_of.get(worker)

    def start(self, rank: int, worker: int) -> bool:
        """Returns whether it is the worker's last for that goal, and so worth streaming."""
        self.give(rank, worker)
        self._started.add(rank)
        ranks = Span.around(rank, self.goal(rank)).within(len(self.workers))
        return all(each in self._started or self.workers[each] != worker for each in ranks)

    def goal(self, rank: int) -> int:
        """The width of the widest span around the rank that goes to one group."""
        width, group = 1, self._groups[rank]
        while group is not None and width < len(self._groups):
            first = Span.around(rank, 2 * width).first
            groups = self._groups[first : first + 2 * width]
            if groups.count(group) < len(groups):
                break
            width *= 2
        return width


def _take_turns(
    groups: list[list[int]], pace: Callable[[int], float], ranks: int
) -> list[list[int]]:
    """Each rank goes to the worker that would finish it first. Ties go round the groups."""
    turns: list[list[int]] = [[] for _ in groups]
    ends = [
        (pace(worker), 1, seat, at, worker)
        for at, group in enumerate(groups)
        for seat, worker in enumerate(group)
    ]
    heapq.heapify(ends)
    for _ in range(ranks):
        _, count, seat, at, worker = ends[0]
        turns[at].append(worker)
        heapq.heapreplace(ends, ((count + 1) * pace(worker), count + 1, seat, at, worker))
    return turns
