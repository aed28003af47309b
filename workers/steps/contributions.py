"""The contributions to one round that have been left with one server, and their sums.

A contribution waits under the name of its attempt. When the coordinator accepts that attempt, the
contribution is added into the rank tree, in place. So a lost attempt or a beaten backup never
counts. The sums are kept until the step is applied, in case an exchange has to start again.

Among replicas, waiting for that would leave the network idle during the backward pass. So each
micro-batch names a *goal*: the span of ranks around it that this server is meant to get. As soon as
one bucket has come from every rank of a goal, their sum is offered as *provisional*. If those very
writes are then accepted, that sum goes into the tree, and nothing is added or sent twice.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from workers.steps.sums import Sum
from workers.steps.tree import RankTree, Span, add_up
from workers.wire.protocol.steps import Addend, Target

if TYPE_CHECKING:
    from workers.arenas.flats import Flat
    from workers.arenas.slots import Slots

Totals = dict[Target, Sum]


class Node(NamedTuple):
    """What the ranks of one span have contributed to one method."""

    target: Target
    ranks: int  # How many the whole step has.
    span: Span
    total: Sum


class ReadyBuckets(NamedTuple):
    """The buckets of a span's flat that are ready to be sent."""

    target: Target
    ranks: int
    span: Span
    flat: "Flat"
    buckets: Collection[int] | None  # None is all of them.


@dataclass
class _Offer:
    """What one attempt has left for one target. Its `total` is not whole while `buckets` is set."""

    rank: int
    ranks: int
    total: Sum
    buckets: set[int] | None = None


@dataclass
class _Provisional:
    flat: "Flat"
    buckets: set[int] = field(default_factory=set)
    is_whole: bool = False


class Contributions:
    def __init__(self, slots_of: Callable[[Target], "Slots"]) -> None:
        self._slots_of = slots_of
        # An attempt is known by its worker and its closure.
        self._offers: dict[tuple[int, int | None], dict[Target, _Offer]] = {}
        self._trees: dict[Target, RankTree[Sum]] = {}
        self._goals: dict[tuple[Target, Span], int] = {}  # Each has its step's number of ranks.
        self._provisional: dict[tuple[Target, Span], _Provisional] = {}
        self._error: Exception | None = None

    def has_whole(self, sent: Addend) -> bool:
        offer = self._offers.get((sent.stamp.worker, sent.stamp.closure), {}).get(sent.target)
        return offer is not None and offer.buckets is None

    def offer(self, sent: Addend, total: Sum, buckets: list[int] | None) -> None:
        its_own = self._offers.setdefault((sent.stamp.worker, sent.stamp.closure), {})
        offer = _Offer(sent.rank, sent.ranks, total, None if buckets is None else set(buckets))
        before, its_own[sent.target] = its_own.get(sent.target), offer
        if offer.buckets is not None and before and _origin([before]) == _origin([offer]):
            offer.buckets |= before.buckets or set()
        if sent.goal:
            self._goals[sent.target, goal_of(sent)] = sent.ranks

    def accept(self, worker: int, closure: int) -> None:
        for target, offer in self._offers.pop((worker, closure), {}).items():
            tree = self._trees.setdefault(target, RankTree(offer.ranks))
            # Its block may have raised. Or the rank has run again for another server's sake.
            if offer.buckets is not None or tree.has(offer.rank):
                continue
            try:
                self._use_provisional(target, tree, offer)
                for flat in offer.total.flats.values():
                    flat.is_accepted = True
                forms = [*offer.total.flats]
                tree.add(Span(offer.rank), offer.total)
                del offer  # It would keep a slot that the sum has freed.
                if sum(len(span.within(tree.ranks)) for span in tree.sums) < tree.ranks:
                    for form in forms:
                        self._slots_of(target).make_room(worker, form)
            except Exception as error:  # It fails the step, when that comes to be added up.
                self._error = error

    def forfeit(self) -> None:
        self._trees, self._provisional, self._error = {}, {}, None

    def nodes(self) -> list[Node]:
        """All that has been accepted."""
        if self._error is not None:
            raise self._error
        trees = self._trees.items()
        return [Node(at, tree.ranks, *each) for at, tree in trees for each in tree.sums.items()]

    def totals(self) -> Totals:
        """For a server that has every rank."""
        return {each.target: self._trees[each.target].finish() for each in self.nodes()}

    # Provisional sums

    def provisional(self, goal: tuple[Target, Span] | None = None) -> list[ReadyBuckets]:
        """For one goal, or for all. A goal that no offer has named has nothing."""
        parts = (self._part(*at) for at in (self._goals.keys() & {goal} if goal else self._goals))
        return [each for each in parts if each is not None]

    def _part(self, target: Target, goal: Span) -> ReadyBuckets | None:
        tree = self._trees.get(target) or RankTree(self._goals[target, goal])
        waiting = (each[target] for each in self._offers.values() if target in each)
        offers = _covering(goal, tree, waiting)
        flats = {at: flat for at, each in offers.items() for flat in each.total.flats.values()}
        forms = {form for each in offers.values() for form in each.total.flats}
        if len(forms) != 1:
            return None
        from workers.arenas.flats import buckets  # Only flats need PyTorch.
        from workers.arenas.memory import HOST, brought

        unfinished = [each.buckets for each in offers.values() if each.buckets is not None]
        ready = set.intersection(*unfinished) if unfinished else None
        if len(flats) == 1:
            return ReadyBuckets(target, tree.ranks, goal, flats.popitem()[1], ready)
        form, origin = forms.pop(), _origin(offers.values())
        if (early := self._provisional.get((target, goal))) is None or early.flat.origin != origin:
            early = _Provisional(self._slots_of(target).take(form, HOST))
            self._provisional[target, goal], early.flat.origin = early, origin
        nearest = min(flats.values(), key=lambda each: each.distance).memory.device
        for at in (set(range(len(buckets(form)))) if ready is None else ready) - early.buckets:
            extent = buckets(form)[at]
            addends = ((span, brought(flat[extent], nearest)) for span, flat in flats.items())
            early.flat[extent].copy_(add_up(tree.ranks, addends))
            early.buckets.add(at)
        early.is_whole = len(early.buckets) == len(buckets(form))
        return ReadyBuckets(target, tree.ranks, goal, early.flat, early.buckets)

    def _use_provisional(self, target: Target, tree: RankTree[Sum], last: _Offer) -> None:
        """If this offer completes a goal whose sum is there already, put that in place of all."""
        for (its_target, goal), early in self._provisional.items():
            offers = _covering(goal, tree, [last]) if its_target == target else {}
            if Span(last.rank) in offers and early.is_whole:
                if early.flat.origin != _origin(offers.values()):
                    continue
                for offer in offers.values():
                    while offer.total.flats:
                        early.flat.present |= offer.total.flats.popitem()[1].present
                last.total = replace(last.total, flats={early.flat.form: early.flat})
                del self._provisional[target, goal]
                return


def goal_of(sent: Addend) -> Span:
    return Span.around(sent.rank, sent.goal).lifted(sent.ranks)


def _covering(goal: Span, tree: RankTree[Sum], waiting: Iterable[_Offer]) -> dict[Span, _Offer]:
    """The accepted sums and the latest other offers in a span. It is empty if a rank lacks both."""
    ranks = goal.within(tree.ranks)
    found = {
        at: _Offer(at.first, tree.ranks, it) for at, it in tree.sums.items() if at.first in ranks
    }
    found |= {Span(it.rank): it for it in waiting if it.rank in ranks and not tree.has(it.rank)}
    return found if sum(len(at.within(tree.ranks)) for at in found) == len(ranks) else {}


def _origin(offers: Collection[_Offer]) -> int:
    origins = (flat.origin for each in offers for flat in each.total.flats.values())
    return functools.reduce(operator.xor, origins, 0)
