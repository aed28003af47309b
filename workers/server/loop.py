"""A server's life: answer the coordinator and the workers, on one thread.

Requests wait in a queue, and the connections are read between any two of them. A fence is acted
on as soon as it is read. So it waits for one method at most, however many callers there are.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from workers.birth import Birth
from workers.server.objects import Objects
from workers.uplink import Uplink
from workers.wire.link import Link
from workers.wire.messages import (
    Fence,
    Fenced,
    Listening,
    Message,
    Received,
    Reply,
    Request,
    Settled,
)
from workers.wire.switchboard import Line

MAX_READS = 64  # rounds between two requests, so that a long transfer cannot starve the queue


class Server:
    """One thread is what makes a fence sound: when it is confirmed, no method is running."""

    def __init__(self, birth: Birth) -> None:
        self._birth = birth
        self._objects = Objects()
        self._board = birth.system.switchboard()
        self._coordinator = Uplink(self._board, birth.coordinator_links(), self._obey, self._broken)
        self._address: str | None = None
        # It holds at most one exchange for each worker, as a worker waits for its replies.
        self._waiting: deque[tuple[Request, Callable[[Reply], object]]] = deque()
        # After a reset, the coordinator sends again each request whose reply it lacks.
        self._last_request = -1
        self._unreceived: dict[int, Reply] = {}

    def serve(self) -> None:
        board, waiting = self._board, self._waiting
        while self._coordinator.is_open:
            if waiting:
                for _ in range(MAX_READS):
                    if not board.serve(0):
                        break
            else:
                board.serve(None)
            if waiting:
                self._answer_next()
        board.close()

    def _answer_next(self) -> None:
        request, send = self._waiting.popleft()
        send(self._objects.answer(request))

    def _obey(self, message: Message) -> None:
        match message:
            case Request(number) if number > self._last_request:
                self._last_request = number
                self._waiting.append((message, self._reply))
            case Request(number) if number in self._unreceived:
                self._coordinator.send(self._unreceived[number])
            case Received(below):
                self._unreceived = {n: each for n, each in self._unreceived.items() if n >= below}
            case Settled(closures):
                self._objects.ledger.release(closures)
            case Fence():
                self._fence(message)

    def _fence(self, fence: Fence) -> None:
        self._objects.ledger.fence(fence)
        if self._address is None:  # No worker gets in before the first fence.
            self._address = self._birth.network.listen(self._board, self._admit)
        if fence.is_greeting:
            self._coordinator.send(Listening(self._address))
        self._coordinator.send(Fenced(fence.number))

    def _reply(self, reply: Reply) -> None:
        if self._birth.network.is_remote:
            self._unreceived[reply.number] = reply
        self._coordinator.send(reply)

    def _broken(self) -> None:
        # There is no limit here: the supervisor kills this process when it is time to give up.
        birth = self._birth
        if birth.network.is_remote:
            self._coordinator.redial(birth.system, partial(birth.network.dial_twice, birth.id))
        else:
            self._coordinator.close()

    def _admit(self, link: Link) -> None:
        def receive(message: Message) -> None:
            if isinstance(message, Request):
                self._waiting.append((message, line.send))

        line: Line = self._board.attach(link, receive, lambda: None)
