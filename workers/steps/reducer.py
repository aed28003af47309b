"""A server's part in a step: adding up the contributions, and giving each method its total.

A *round* is one try at a step. The coordinator numbers rounds in order and never reuses a number,
so the contributions of a step that was abandoned cannot get into the next try.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from workers.common.errors import ServerLost
from workers.common.values.generators import seeded
from workers.steps.contributions import Contributions, Totals
from workers.steps.sums import Sum
from workers.wire.protocol.steps import Addend, BucketsReady, Contribution, Target, Written
from workers.wire.serialization.payloads import unpack

if TYPE_CHECKING:
    from workers.arenas.flats import Flat
    from workers.arenas.slots import Slots

Measures = dict[str, list[float]]  # The keys are the objects' names.
Apply = Callable[[list[float]], object]  # It gets the measures of all the object's shards.

_LOST = "a server was lost during the step. Restore a checkpoint."


class TakesFlats(Protocol):
    """One of our own hosted classes, whose shards must agree on something before they apply a step.

    This is how a model's shards learn the norm of its whole gradient.
    """

    __gradient_slots__: "Slots"

    def __measure__(self, total: Sum, is_mean: bool) -> tuple[list[float], Apply]:
        """It changes nothing, and may raise. What it returns stands in for the method."""


def takes_flats(hosted: object) -> bool:
    return hasattr(type(hosted), "__measure__")


class Reducer:
    """Owns every open round. A round is prepared, which can fail, and only then applied."""

    def __init__(self, find: Callable[[int], Any]) -> None:
        self.first_open = 0
        self.rounds: dict[int, Contributions] = {}
        self._find = find
        self._prepared: dict[int, tuple[dict[Target, Apply], Measures]] = {}

    def open(self, round: int) -> Contributions:
        if round not in self.rounds:
            self.rounds[round] = Contributions(self.slots_of)
        return self.rounds[round]

    def slots_of(self, target: Target) -> "Slots":
        hosted: TakesFlats = self._find(target.handle)
        return hosted.__gradient_slots__

    def receive(self, sent: Contribution | BucketsReady) -> bool:
        """False if it names a slot that is not this server's."""
        self._find(sent.target.handle)
        if sent.round in self.rounds and self.rounds[sent.round].has_whole(sent):
            return True  # It has been sent again, over a new connection.
        flats = {each.form: self._flat(sent, each) for each in sent.flats}
        if sent.round < self.first_open:
            return True
        if None in flats.values():
            return False
        if isinstance(sent, BucketsReady):
            self.open(sent.round).offer(sent, Sum(None, 0, flats), sent.buckets)
        else:
            self.open(sent.round).offer(sent, replace(unpack(sent.value), flats=flats), None)
        return True

    def prepare(self, round: int, totals: Totals | None = None) -> Measures:
        """Among replicas, `totals` come from the exchange."""
        if totals is None:
            if round not in self.rounds:
                raise ServerLost(_LOST)
            totals = self.rounds[round].totals()
        applies: dict[Target, Apply] = {}
        measures: Measures = {}
        # Handles are numbered in the order of creation, so that is the order of the methods too.
        for target in sorted(totals):
            hosted, total = self._find(target.handle), totals[target]
            if takes_flats(hosted):
                floats, applies[target] = hosted.__measure__(total, target.is_mean)
                measures.setdefault(target.name, []).extend(floats)
            else:
                method = getattr(hosted, target.method)
                applies[target] = partial(_call, method, total.result(target.is_mean))
        self._prepared[round] = applies, measures
        return measures

    def apply(self, round: int, measures: Sequence[Measures], seed: str | None) -> list[object]:
        """`measures` has every server's. Returns what the methods have returned."""
        if round not in self._prepared:
            raise ServerLost(_LOST)
        applies, _ = self._prepared[round]
        self.discard(below=round + 1)
        results = []
        for target, apply in applies.items():
            with seeded(seed and f"{seed} {target.name} {target.method}"):
                results.append(apply([it for own in measures for it in own.get(target.name, ())]))
        return results

    def discard(self, below: int) -> None:
        self.first_open = max(self.first_open, below)
        self.rounds = {round: each for round, each in self.rounds.items() if round >= below}
        self._prepared.clear()

    def _flat(self, sent: Addend, written: Written) -> "Flat | None":
        from workers.arenas.flats import Flat

        present = int.from_bytes(written.present)
        if written.data is not None:
            return Flat.of(written.form, written.data.view(), present, written.origin)
        lease = sent.stamp.worker, written.form, written.ticket
        flat = self.slots_of(sent.target).written(*lease, is_whole=isinstance(sent, Contribution))
        if flat is not None:
            flat.present, flat.origin = present, written.origin
        return flat


def _call(method: Callable[[Any], object], total: Any, _: list[float]) -> object:
    return method(total)
