"""The order in which a step's contributions are added.

Floating-point addition depends on its order. So contributions are added in a binary tree over the
ranks, whose shape is fixed. With six ranks that is ((0 + 1) + (2 + 3)) + (4 + 5).

A node of the tree is a *span* of ranks. Two sibling spans are added as soon as both are complete,
which keeps few sums in memory even while one rank is late.
"""

from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar


class _Adds(Protocol):
    def __add__(self, other: Any, /) -> Self: ...


T = TypeVar("T", bound=_Adds)


class Span(NamedTuple):
    """Its `width` is a power of two, and `first` is a multiple of that."""

    first: int
    width: int = 1

    @classmethod
    def around(cls, rank: int, width: int) -> "Span":
        return cls(rank - rank % width, width)

    def within(self, ranks: int) -> range:
        """Its ranks in a step that has that many."""
        return range(self.first, min(self.first + self.width, ranks))

    def lifted(self, ranks: int) -> "Span":
        """The widest span of the tree that has just the same ranks."""
        first, width = self.first, min(self.width, 1 << (ranks - 1).bit_length())
        while width < ranks <= first ^ width:
            width *= 2
        return Span(first, width)


class RankTree(Generic[T]):
    """Owns the partial sums of one method's contributions to one step."""

    def __init__(self, ranks: int) -> None:
        self.sums: dict[Span, T] = {}
        self.ranks = ranks
        self._root = Span(0, 1 << (ranks - 1).bit_length())

    def has(self, rank: int) -> bool:
        widths = (1 << level for level in range(self._root.width.bit_length()))
        return any(Span.around(rank, width) in self.sums for width in widths)

    def add(self, span: Span, total: T) -> None:
        first, width = span
        while width < self.ranks:
            if (sibling := first ^ width) < self.ranks:
                if (other := self.sums.get(Span(sibling, width))) is None:
                    break
                total = total + other if first < sibling else other + total
                del self.sums[Span(sibling, width)]
            first, width = min(first, sibling), 2 * width
        self.sums[Span(first, width)] = total

    def finish(self) -> T:
        """Complete the same tree where some ranks have contributed nothing. One at least has."""
        total = self._take(self._root)
        assert total is not None
        self.sums = {self._root: total}
        return total

    def _take(self, span: Span) -> T | None:
        first, width = span
        if span in self.sums or width == 1 or first >= self.ranks:
            return self.sums.pop(span, None)
        left, right = (self._take(Span(each, width // 2)) for each in (first, first + width // 2))
        return right if left is None else left if right is None else left + right


def add_up(ranks: int, addends: Iterable[tuple[Span, T]]) -> T:
    tree: RankTree[T] = RankTree(ranks)
    for span, each in addends:
        tree.add(span, each)
    return tree.finish()
