"""The traffic between the members of a roster, each message delivered once and in order.

A *flow* is one connection to one member, and a few threads serve all the flows. So bytes keep
moving while the server's main thread adds, and no single connection or cipher caps a link.

Each member *follows* every other, which then sends it messages as they are posted. A message is
kept until its round has ended. So a member whose connection has broken follows again from where
it was.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from workers.process.system import System
from workers.server.peers import Deadlines, Peers, Question, Send
from workers.wire.protocol.base import Message
from workers.wire.protocol.replicas import Follow, Posted, Roster, Traffic
from workers.wire.transport.link import Link
from workers.wire.transport.network import Network
from workers.wire.transport.poller import Connection, Poller

THREADS = 4  # With fewer other members than this, each of them has several flows.


class Flows:
    """The main thread's side. The threads start with the first roster that has company."""

    def __init__(
        self, poller: Poller, network: Network, system: System, deadlines: Deadlines
    ) -> None:
        self._poller = poller
        self._new_lane = partial(_Lane, poller, network, system, deadlines)
        self._lanes: list[_Lane] = []
        self._version = -1
        self._lanes_of: dict[int, list[int]] = {}  # The keys are the members' places.
        self._sent: Counter[int] = Counter()
        self._delivered: Counter[int] = Counter()
        self._early: defaultdict[int, dict[int, Posted]] = defaultdict(dict)

    def open(self, roster: Roster, on_posted: Callable[[int, Posted], object]) -> None:
        """`on_posted` is called with the sender's place."""
        self._version, self._on_posted = roster.version, on_posted
        self._sent, self._delivered, self._early = Counter(), Counter(), defaultdict(dict)
        others = [place for place in range(len(roster.members)) if place != roster.place]
        self._lanes_of = {place: _lanes_between(roster, place) for place in others}
        receive = partial(self._poller.call_soon_with, self._receive, roster.version)
        for at, lane in enumerate(self._started() if others else self._lanes):
            followed = [place for place in others if at in self._lanes_of[place]]
            lane.poller.call_soon_with(lane.open, roster, at, followed, receive)

    def adopt(self, link: Link, follows: list[Follow]) -> None:
        """Take over a connection on which another member has asked to follow this one."""
        lane = self._started()[follows[0].lane]
        lane.poller.call_soon_with(lane.adopt, link, follows)

    def post(self, round: int, place: int, traffic: Traffic) -> None:
        sequence, lanes = self._sent[place], self._lanes_of[place]
        self._sent[place] += 1
        lane = self._lanes[lanes[sequence % len(lanes)]]
        lane.poller.call_soon_with(lane.post, place, Posted(0, sequence, round, traffic))

    def discard(self, below: int) -> None:
        for lane in self._lanes:
            lane.poller.call_soon_with(lane.discard, below)

    def break_silent(self) -> None:
        for lane in self._lanes:
            lane.poller.call_soon(lane.peers.break_silent)

    def _started(self) -> list["_Lane"]:
        self._lanes = self._lanes or [self._new_lane() for _ in range(THREADS)]
        return self._lanes

    def _receive(self, version: int, sender: int, posted: Posted) -> None:
        if version != self._version:
            return
        (early := self._early[sender])[posted.sequence] = posted
        while self._delivered[sender] in early:
            self._delivered[sender] += 1
            self._on_posted(sender, early.pop(self._delivered[sender] - 1))


def _lanes_between(roster: Roster, place: int) -> list[int]:
    """Both ends find the same, and keep their connections from one roster to the next."""
    first = sum(zlib.crc32(roster.members[each].encode()) for each in (place, roster.place))
    count = max(THREADS // (len(roster.members) - 1), 1)
    return [(first + each) % THREADS for each in range(count)]


class _Lane:
    """One thread, and the flows that it serves in both directions. Its methods run on it."""

    def __init__(
        self, main: Poller, network: Network, system: System, deadlines: Deadlines
    ) -> None:
        self.poller = system.poller()
        self.peers = Peers(self.poller, network, system, deadlines)
        self._version = -1
        self._following: list[Question] = []
        # By roster and place. Another member may have heard of a roster before this one has.
        self._followers: dict[tuple[int, int], tuple[int, Send]] = {}
        self._posted: list[tuple[int, Posted]] = []
        system.start_thread(partial(self._serve, main))

    def open(self, roster: Roster, lane: int, places: list[int], receive: Send) -> None:
        self._version, self._posted = roster.version, []
        self._followers = {at: it for at, it in self._followers.items() if at[0] >= self._version}
        former, self._following = self._following, []
        for place in places:
            follow = Follow(0, roster.version, roster.place, lane, 0)
            on_answer = partial(_note_progress, follow, partial(receive, place))
            self._following.append(Question(roster.members[place], follow, on_answer))
            self.peers.ask(self._following[-1])
        for question in former:  # These go last, so that the members who stay are not dialled anew.
            self.peers.withdraw(question)

    def adopt(self, link: Link, follows: list[Follow]) -> None:
        def on_message(follow: Message) -> None:
            assert isinstance(follow, Follow)
            self._add_follower(follow, connection.send)

        connection: Connection = self.poller.attach(link, on_message, lambda: None)
        for follow in follows:
            on_message(follow)

    def post(self, place: int, posted: Posted) -> None:
        self._posted.append((place, posted))
        if (self._version, place) in self._followers:
            _send(*self._followers[self._version, place], posted)

    def discard(self, below: int) -> None:
        self._posted = [each for each in self._posted if each[1].round >= below]

    def _add_follower(self, follow: Follow, send: Send) -> None:
        # It may have come late, over a connection that the follower has given up.
        number, _ = self._followers.get(key := (follow.roster, follow.place), (-1, None))
        if follow.roster >= self._version and follow.number >= number:
            self._followers[key] = follow.number, send
            for place, posted in self._posted if follow.roster == self._version else ():
                if place == follow.place and posted.sequence >= follow.start:
                    _send(follow.number, send, posted)

    def _serve(self, main: Poller) -> None:
        try:
            while True:
                self.poller.serve(None)
        except Exception as error:  # The server must end, or its steps would hang in silence.
            main.call_soon_with(_raise, error)


def _send(number: int, send: Send, posted: Posted) -> None:
    send(Posted(number, posted.sequence, posted.round, posted.traffic))


def _note_progress(follow: Follow, receive: Send, posted: Posted) -> None:
    follow.start = posted.sequence + 1
    receive(posted)


def _raise(error: Exception) -> None:
    raise error
