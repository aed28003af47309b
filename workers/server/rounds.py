"""A replica's part in the rounds that are open: it exchanges its sums with the other members."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from workers.common.machine.cores import SpareCores
from workers.server.flows import Flows
from workers.server.peers import Send
from workers.steps.contributions import Totals, goal_of
from workers.steps.exchange import Cutter, Exchange
from workers.steps.reducer import Reducer
from workers.wire.protocol.base import Failure, Reply
from workers.wire.protocol.replicas import Posted, Roster
from workers.wire.protocol.steps import Addend
from workers.wire.serialization import failures


class Rounds:
    """`prepare` is given a round's totals, and makes the reply to `Reduce`."""

    def __init__(
        self,
        reducer: Reducer,
        flows: Flows,
        prepare: Callable[[int, Totals], Reply],
        cores: SpareCores,
    ) -> None:
        self._reducer = reducer
        self._flows = flows
        self._prepare = prepare
        self._cores = cores
        self._place, self._cutter = 0, Cutter([1])
        self._exchanges: dict[int, Exchange] = {}
        self._failures: dict[int, Failure] = {}
        self._asked: tuple[int, Send] | None = None  # A `Reduce` that has no reply yet.

    def send_ahead(self, sent: Addend) -> None:
        """More of its goal may be ready, unless it was refused, as a lost worker's is."""
        contributions = self._reducer.rounds.get(sent.round)
        if contributions and sent.goal and sent.flats and self._has_company:
            with self._exchanging(sent.round) as exchange:
                exchange.offer(contributions.provisional((sent.target, goal_of(sent))))

    def join(self, roster: Roster) -> None:
        self._answer(Reply(0))
        self._place, self._cutter = roster.place, Cutter(roster.shares)
        self._exchanges, self._failures = {}, {}
        self._flows.open(roster, self._on_posted)
        for round, contributions in self._reducer.rounds.items() if self._has_company else ():
            with self._exchanging(round) as exchange:
                exchange.offer(contributions.provisional())

    def reduce(self, round: int, send: Send) -> None:
        self._asked, contributions = (round, send), self._reducer.open(round)
        with self._exchanging(round) as exchange:
            if self._has_company:
                exchange.finish(contributions.nodes())
            else:
                exchange.totals = contributions.totals()

    def discard(self, below: int) -> None:
        self._answer(Reply(0))
        self._flows.discard(below)
        for table in (self._exchanges, self._failures):
            for round in [each for each in table if each < below]:
                del table[round]

    @property
    def _has_company(self) -> bool:
        return self._cutter.members > 1

    def _on_posted(self, sender: int, posted: Posted) -> None:
        if posted.round >= self._reducer.first_open:
            with self._exchanging(posted.round) as exchange:
                exchange.receive(sender, posted.traffic)

    @contextmanager
    def _exchanging(self, round: int) -> Iterator[Exchange]:
        """An error in the block fails the round. Afterwards `Reduce` is answered, if it can be."""
        if round not in self._exchanges:
            post, slots_of = partial(self._flows.post, round), self._reducer.slots_of
            self._exchanges[round] = Exchange(self._place, self._cutter, post, slots_of)
        exchange, reply = self._exchanges[round], None
        is_asked = self._asked is not None and self._asked[0] == round
        try:
            with self._cores.lent():
                yield exchange
            if is_asked and exchange.totals is not None and round not in self._failures:
                reply = self._prepare(round, exchange.totals)
        except BaseException as error:
            self._failures.setdefault(round, failures.capture(error, "Raised on the server."))
        if is_asked and (reply or round in self._failures):
            self._answer(reply or Reply(0, failure=self._failures[round]))

    def _answer(self, reply: Reply) -> None:
        if (asked := self._asked) is not None:
            self._asked = None
            asked[1](reply)
