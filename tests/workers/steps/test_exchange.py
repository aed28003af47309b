import random
from collections import deque
from functools import partial

import numpy as np
import pytest

from workers.steps.contributions import Contributions, goal_of
from workers.steps.exchange import Cutter, Exchange
from workers.steps.reducer import Reducer
from workers.steps.sums import Sum
from workers.steps.tree import Span, add_up
from workers.wire.protocol.frames import FrameReader, FrameWriter
from workers.wire.protocol.replicas import Posted, Scattered
from workers.wire.protocol.server import Stamp
from workers.wire.protocol.steps import Addend, Contribution, Form, Target, Written

torch = pytest.importorskip("torch")

from workers.arenas.flats import Flat, buckets, regions  # noqa: E402
from workers.arenas.memory import HOST, new_id  # noqa: E402
from workers.arenas.slots import Slots  # noqa: E402

TARGET = Target(1, "apply", "model", True)
FORM = Form(b"", (("float32", 2**20 + 64), ("bfloat16", 4096)))
BUCKETS = [*range(len(buckets(FORM)))]


def contribution(seed, rank):
    """The same again for the same arguments. Some ranks have no flat."""
    flat = Flat(FORM, torch.empty(2**20 + 64 + 4096, dtype=torch.uint8), present=1 << rank)
    for each in regions(FORM):
        flat[each].normal_(generator=torch.Generator().manual_seed(100 * seed + rank))
    rng, flat.origin = np.random.default_rng([seed, rank]), new_id()
    nest = {"array": rng.normal(size=(3, 5)), "sometimes": rng.normal() if rank % 3 else None}
    return Sum(Sum.of(nest).nest, 1, {} if rank == 5 else {FORM: flat})


class Members:
    """Their messages keep their order between each two of them, and otherwise come in any order.

    As on a socket, a message reads its memory only when it leaves.
    """

    def __init__(self, shares, ranks, chance):
        places, slots = range(len(shares)), Slots(HOST)
        self.held = [Contributions(lambda _: slots) for _ in places]
        self.exchanges = [
            Exchange(at, Cutter(shares), partial(self._post, at), lambda _: slots) for at in places
        ]
        self.links = {(at, to): deque() for at in places for to in places}
        self.chunks_sent, self._ranks, self._chance = 0, ranks, chance

    def _post(self, at, to, traffic):
        self.chunks_sent += isinstance(traffic, Scattered)
        self.links[at, to].append(traffic)

    def deliver(self, most=10**9):
        while (most := most - 1) >= 0 and (busy := [at for at, its in self.links.items() if its]):
            at, to = self._chance.choice(busy)
            chunks, _ = FrameWriter(False).frame(Posted(0, 0, 0, self.links[at, to].popleft()))
            (posted,) = FrameReader().feed(b"".join(chunks))
            self.exchanges[to].receive(at, posted.traffic)

    def leave(self, place, worker, rank, goal, streamed, final=None):
        """With no `final`, the contribution is what was streamed."""
        sent = Addend(0, Stamp(0, worker, 0, rank, 0), TARGET, 0, rank, self._ranks, goal, [])
        ahead = Sum(None, 0, dict(streamed.flats))
        for total, ready in (ahead, BUCKETS[:1]), (ahead, BUCKETS[2:]), (final or streamed, None):
            self.held[place].offer(sent, total, ready)
            self.exchanges[place].offer(self.held[place].provisional((TARGET, goal_of(sent))))
            self.deliver(self._chance.randrange(8))

    def totals(self):
        for held, exchange in zip(self.held, self.exchanges, strict=True):
            exchange.finish(held.nodes())
            self.deliver(self._chance.randrange(20))
        self.deliver()
        return [each.totals[TARGET] for each in self.exchanges]


def bits(total):
    found, flat = total.result(True), total.flats[FORM]
    return found["array"].tobytes(), found["sometimes"], flat.present, flat.memory.numpy().tobytes()


@pytest.mark.parametrize("seed", range(30))
def test_any_spread_of_ranks_and_anything_streamed_give_the_bits_of_one_tree(seed):
    chance = random.Random(seed)
    shares = [1, *(chance.choice([0, 1, 1, 2.5]) for _ in range(chance.randint(1, 4)))]
    ranks = chance.randint(1, 9)
    members, homes = Members(shares, ranks, chance), chance.choices(range(len(shares)), k=ranks)
    for rank in chance.sample(range(ranks), ranks):
        place, goal = homes[rank - rank % chance.choice([1, 4])], chance.choice([1, 2, 4])
        leave, right = partial(members.leave, place, 1, rank, goal), contribution(0, rank)
        attempts = [partial(leave, right)]
        if chance.random() < 0.3:  # The block changes its gradient after streaming it.
            attempts = [partial(leave, contribution(1, rank), right)]
        if chance.random() < 0.4:  # Another attempt is lost, or loses.
            where = chance.choice([place, 0])
            attempts.append(partial(members.leave, where, 2, rank, goal, contribution(2, rank)))
        for attempt in chance.sample(attempts, len(attempts)):
            attempt()
        members.held[place].accept(1, rank)
    expected = bits(add_up(ranks, ((Span(at), contribution(0, at)) for at in range(ranks))))
    assert all(bits(each) == expected for each in members.totals())


def test_a_span_is_added_and_sent_once_and_before_it_is_accepted(monkeypatch):
    members = Members([1, 1], 4, random.Random(0))
    for rank in range(4):
        members.leave(rank // 2, 1, rank, 2, contribution(0, rank))
    early = members.chunks_sent
    monkeypatch.setattr(Flat, "__add__", None)
    for rank in range(4):
        members.held[rank // 2].accept(1, rank)
    assert [each.flats[FORM].present for each in members.totals()] == [0b1111] * 2
    # Two buckets are cut in two, and the two small ones go whole to one member.
    assert early == members.chunks_sent == 2 * 2 + 2


def test_a_contribution_in_another_servers_slot_is_refused():
    class Model:
        __gradient_slots__ = Slots(HOST)

    flats = [Written(FORM, origin=1, ticket=new_id())]
    sent = Contribution(0, Stamp(0, 1, 0, 0, 0), TARGET, 0, 0, 1, 1, flats, b"")
    assert Reducer(lambda _: Model()).receive(sent) is False
