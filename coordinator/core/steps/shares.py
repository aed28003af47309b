"""Sharing out a step's ranks, so that all workers finish together and few sums cross the network.

A *team* is the workers that leave their contributions with one replica. That can add up only whole
spans of the rank tree. So a team with 5 ranks gets a span of 4 and a span of 1, and sends two sums.
Laying out all spans from the widest down keeps each one aligned. Workers run their ranks from the
highest down, so a team's narrow spans travel while it is still computing its widest.
"""

import heapq
from collections.abc import Callable

from workers.steps.tree import Span


class Shares:
    """Owns one round's plan. `workers` has the worker that each rank is meant for."""

    def __init__(self, teams: list[list[int]], pace: Callable[[int], float], ranks: int) -> None:
        self._team_of = {worker: at for at, team in enumerate(teams) for worker in team}
        turns = _take_turns(teams, pace, ranks)
        spans = [
            (1 << bit, team)
            for team, own in enumerate(turns)
            for bit in range(len(own).bit_length())
            if len(own) >> bit & 1
        ]
        spans.sort(key=lambda span: -span[0])
        planned = [team for width, team in spans for _ in range(width)]
        self.workers = [turns[team].pop() for team in planned]
        self._teams: list[int | None] = [*planned]
        self._started: set[int] = set()

    def give(self, rank: int, worker: int) -> None:
        """The rank goes to this worker, whether or not that was the plan."""
        self._teams[rank] = self._team_of.get(worker)

    def start(self, rank: int, worker: int) -> bool:
        """Returns whether it is the worker's last for that goal, and so worth streaming."""
        self.give(rank, worker)
        self._started.add(rank)
        ranks = Span.around(rank, self.goal(rank)).within(len(self.workers))
        return all(each in self._started or self.workers[each] != worker for each in ranks)

    def goal(self, rank: int) -> int:
        """The width of the widest span around the rank that goes to one team."""
        width, team = 1, self._teams[rank]
        while team is not None and width < len(self._teams):
            first = Span.around(rank, 2 * width).first
            teams = self._teams[first : first + 2 * width]
            if teams.count(team) < len(teams):
                break
            width *= 2
        return width


def _take_turns(
    teams: list[list[int]], pace: Callable[[int], float], ranks: int
) -> list[list[int]]:
    """Each rank goes to the worker that would finish it first. Ties go round the teams."""
    turns: list[list[int]] = [[] for _ in teams]
    ends = [
        (pace(worker), 1, seat, at, worker)
        for at, team in enumerate(teams)
        for seat, worker in enumerate(team)
    ]
    heapq.heapify(ends)
    for _ in range(ranks):
        _, count, seat, at, worker = ends[0]
        turns[at].append(worker)
        heapq.heapreplace(ends, ((count + 1) * pace(worker), count + 1, seat, at, worker))
    return turns
