"""The rank tree gives one result, however the contributions arrive."""

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.steps.sums import Sum
from workers.steps.tree import RankTree, Span


class Term:
    """An array, as far as a sum can tell, that spells out the order of the additions."""

    dtype, shape = None, ()

    def __init__(self, text):
        self.text = str(text)

    def __add__(self, other):
        return Term(f"({self.text} {other.text})")


def tree_of(ranks, arrivals):
    tree = RankTree(ranks)
    for rank in arrivals:
        tree.add(Span(rank), Sum.of(Term(rank)))
    return tree


def spelt(tree):
    return tree.finish().result(is_mean=False).text


def test_the_shape_is_fixed_by_the_number_of_ranks():
    assert spelt(tree_of(6, [5, 0, 3, 2, 4, 1])) == "(((0 1) (2 3)) (4 5))"
    assert spelt(tree_of(6, [5, 0, 2])) == "((0 2) 5)"


def test_a_late_rank_keeps_few_sums_in_memory():
    tree = tree_of(64, range(1, 64))
    assert sorted(tree.sums) == [Span(2**level, 2**level) for level in range(6)]
    assert [rank for rank in range(64) if not tree.has(rank)] == [0]


@settings(derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 20))
def test_any_order_and_any_early_sums_of_spans_give_the_same_result(data, ranks):
    arrivals = data.draw(st.lists(st.integers(0, ranks - 1), min_size=1, unique=True))
    hosts = {rank: data.draw(st.integers(0, 2)) for rank in arrivals}
    whole = RankTree(ranks)
    for host in range(3):
        for span, total in tree_of(
            ranks, [at for at in arrivals if hosts[at] == host]
        ).sums.items():
            whole.add(span, total)
    assert spelt(whole) == spelt(tree_of(ranks, sorted(arrivals)))
