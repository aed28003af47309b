"""Adding up one round among replicas, so that each of them ends with the whole total. No I/O.

Each bucket is cut into a *chunk* for each member. In the *reduce-scatter*, everyone sends each
chunk to its member, which finishes the rank tree for it. In the *all-gather*, that member sends the
total to all. So each link carries about twice the gradient, however many members there are.

Both begin with provisional sums, during the backward pass. Each chunk has a *tag*, which names the
writes and spans that are in it. When every rank has been accepted, each member sends what is still
missing, and then a summary of what counts. From the summaries everyone knows the right tag. A
member whose total had another adds it up again, and the rest wait for that.

Whatever is in no flat travels whole in the summaries, and each member adds it up for itself.
"""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from workers.steps.contributions import Node, ReadyBuckets, Totals
from workers.steps.tree import Span, add_up
from workers.wire.protocol.replicas import Chunk, Reduced, Scattered, Summary, Traffic
from workers.wire.protocol.steps import Form, Target
from workers.wire.serialization.payloads import Buffers, pack, unpack

if TYPE_CHECKING:
    from workers.arenas.flats import Extent, Flat
    from workers.arenas.slots import Slots

MIN_CHUNK_BYTES = 32 * 1024  # A smaller chunk would cost more to handle than to send.

Post = Callable[[int, Traffic], object]  # Messages to one member must keep their order.


class Cutter:
    """Every member cuts alike. `shares` say how much of the adding each of them does."""

    def __init__(self, shares: Sequence[float]) -> None:
        *edges, whole = itertools.accumulate(shares, initial=0.0)
        self.members = len(shares)
        self._edges = [*(each / whole for each in edges), 1.0]
        self._cuts: dict[Form, list[dict[int, Extent]]] = {}

    def cut(self, form: Form) -> "list[dict[int, Extent]]":
        """For each bucket, its chunks by their members' places."""
        from workers.arenas.flats import buckets

        if form not in self._cuts:
            every = buckets(form)
            self._cuts[form] = [
                self._cut(it, (at + 0.5) / len(every)) for at, it in enumerate(every)
            ]
        return self._cuts[form]

    def _cut(self, bucket: "Extent", position: float) -> "dict[int, Extent]":
        from workers.arenas.flats import Extent, aligned

        dtype, start, end = bucket
        if end - start < MIN_CHUNK_BYTES * self.members:
            return {bisect.bisect(self._edges, position) - 1: bucket}
        ends = itertools.pairwise(start + aligned(int(it * (end - start))) for it in self._edges)
        return {at: Extent(dtype, *each) for at, each in enumerate(ends) if each[0] < each[1]}


@dataclass(frozen=True)
class _Outline:
    """A placeholder for a flat in a summary."""

    present: int
    tag: int

    def __add__(self, other: "_Outline") -> "_Outline":
        return _Outline(self.present | other.present, self.tag ^ other.tag)


class _Addend(NamedTuple):
    span: Span
    tag: int
    values: Any


class Exchange:
    """One member's side of it. `totals` is set once every chunk has come with the right tag."""

    def __init__(
        self, place: int, cutter: Cutter, post: Post, slots_of: Callable[[Target], "Slots"]
    ) -> None:
        self.totals: Totals | None = None
        self._place, self._cutter, self._post, self._slots_of = place, cutter, post, slots_of
        self._has_finished = False
        self._sent: defaultdict[tuple[Target, Form, Span], dict[int, int]] = defaultdict(dict)
        self._addends: defaultdict[Chunk, dict[tuple[int, Span], _Addend]] = defaultdict(dict)
        self._summaries: dict[int, list[Node]] = {}
        self._flats: dict[tuple[Target, Form], Flat] = {}
        self._tags: dict[tuple[Chunk, int], int] = {}  # Of what each member has put in `_flats`.
        self._sums: Totals | None = None  # The summaries added up, once all have come.
        self._awaited: dict[tuple[Chunk, int], int] = {}

    def offer(self, parts: list[ReadyBuckets]) -> None:
        if self._has_finished or not parts:
            return
        from workers.arenas.flats import as_block  # Only flats need PyTorch.

        for target, ranks, span, flat, buckets in parts:
            cuts, tag = self._cutter.cut(flat.form), _tag(flat, span)
            sent = self._sent[target, flat.form, span]
            for bucket in range(len(cuts)) if buckets is None else sorted(buckets):
                if sent.get(bucket) != tag:
                    sent[bucket], chunk = tag, Chunk(target, flat.form, bucket)
                    for place, extent in self._others_first(cuts[bucket]):
                        data = as_block(flat[extent])
                        self._send(place, Scattered(chunk, tag, data, ranks, *span))

    def finish(self, nodes: list[Node]) -> None:
        """`nodes` are all that this member has accepted."""
        summary = []
        for node in nodes:
            target, ranks, span, total = node
            self.offer(
                [ReadyBuckets(target, ranks, span, each, None) for each in total.flats.values()]
            )
            flats = {at: _Outline(it.present, _tag(it, span)) for at, it in total.flats.items()}
            summary.append(node._replace(total=replace(total, flats=flats)))
        self._has_finished = True
        self._broadcast(Summary(pack(summary, Buffers.KEEP)))

    def receive(self, sender: int, message: Traffic) -> None:
        match message:
            case Scattered():
                self._on_scattered(sender, message)
            case Reduced():
                self._on_reduced(sender, message)
            case Summary(nodes):
                self._summaries[sender] = unpack(nodes)
                if len(self._summaries) == self._cutter.members:
                    self._on_last_summary()
        if self._sums is not None and not self._awaited and self.totals is None:
            self.totals = {
                at: replace(total, flats={form: self._whole(at, form) for form in total.flats})
                for at, total in self._sums.items()
            }

    # The reduce-scatter

    def _on_scattered(self, sender: int, sent: Scattered) -> None:
        addends, span = self._addends[sent.chunk], Span(sent.first, sent.width)
        addends[sender, span] = _Addend(span, sent.tag, self._values(sent, self._place))
        # Attempts that have lost may have left spans that overlap.
        covered = [it.span.within(sent.ranks) for it in addends.values()]
        is_whole = sum(map(len, covered)) == sent.ranks == len({*itertools.chain(*covered)})
        if is_whole and (sent.chunk, self._place) not in self._tags:
            self._reduce(sent.chunk, sent.ranks, [*addends.values()])

    def _reduce(self, chunk: Chunk, ranks: int, addends: list[_Addend]) -> None:
        from workers.arenas.flats import as_block

        total, tag = add_up(ranks, ((each.span, each.values) for each in addends)), 0
        for each in addends:
            tag ^= each.tag
        self._broadcast(Reduced(chunk, tag, as_block(total)))

    def _on_last_summary(self) -> None:
        by_target: defaultdict[Target, list[Node]] = defaultdict(list)
        for node in itertools.chain(*self._summaries.values()):
            by_target[node.target].append(node)
        sums = {
            target: add_up(nodes[0].ranks, ((each.span, each.total) for each in nodes))
            for target, nodes in by_target.items()
        }
        for target, total in sums.items():
            for form, outline in total.flats.items():
                for bucket, places in enumerate(self._cutter.cut(form)):
                    for key in itertools.product([Chunk(target, form, bucket)], places):
                        if self._tags.get(key) != outline.tag:
                            self._awaited[key] = outline.tag
        counted = {
            it.tag for own in by_target.values() for at in own for it in at.total.flats.values()
        }
        addends, self._addends, self._sums = self._addends, defaultdict(dict), sums
        for chunk in [chunk for chunk, place in self._awaited if place == self._place]:
            right = [each for each in addends[chunk].values() if each.tag in counted]
            self._reduce(chunk, by_target[chunk.target][0].ranks, right)

    # The all-gather

    def _on_reduced(self, sender: int, sent: Reduced) -> None:
        target, form, key = sent.chunk.target, sent.chunk.form, (sent.chunk, sender)
        if (target, form) not in self._flats:
            self._flats[target, form] = (slots := self._slots_of(target)).take(form, slots.home)
        extent = self._cutter.cut(form)[sent.chunk.bucket][sender]
        self._flats[target, form][extent].copy_(self._values(sent, sender))
        self._tags[key] = sent.tag
        if self._awaited.get(key) == sent.tag:
            del self._awaited[key]

    def _whole(self, target: Target, form: Form) -> "Flat":
        assert self._sums is not None
        (flat := self._flats[target, form]).present = self._sums[target].flats[form].present
        return flat

    def _values(self, sent: Scattered | Reduced, place: int) -> Any:
        import torch

        dtype = self._cutter.cut(sent.chunk.form)[sent.chunk.bucket][place].dtype
        return torch.frombuffer(sent.data.view(), dtype=dtype)

    def _broadcast(self, message: Traffic) -> None:
        for place, _ in self._others_first(dict.fromkeys(range(self._cutter.members))):
            self._send(place, message)

    def _others_first(self, by_place: dict[int, Any]) -> list[tuple[int, Any]]:
        """Each member begins with the next, so that they do not all send to one at once."""
        members = self._cutter.members
        return sorted(by_place.items(), key=lambda each: (each[0] - self._place - 1) % members)

    def _send(self, place: int, message: Traffic) -> None:
        (self.receive if place == self._place else self._post)(place, message)


def _tag(flat: "Flat", span: Span) -> int:
    """The span is in it too: a flat that was sent may since have had its neighbour added in."""
    return int.from_bytes(
        hashlib.blake2b(repr((flat.origin, *span)).encode(), digest_size=7).digest()
    )
