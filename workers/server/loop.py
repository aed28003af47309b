"""A server's life: answer the coordinator and the workers, on one thread."""

from workers.birth import Birth
from workers.server.objects import Objects
from workers.wire.link import Link
from workers.wire.messages import Fence, Fenced, Forget, Listening, Message, Request, Settled
from workers.wire.switchboard import Line


class Server:
    """One thread is what makes a fence sound: when it is confirmed, no method is running."""

    def __init__(self, birth: Birth) -> None:
        self._birth = birth
        self._objects = Objects()
        self._board = birth.system.switchboard()
        self._coordinator = self._board.attach(birth.coordinator_link(), self._obey, lambda: None)
        self._is_listening = False

    def serve(self) -> None:
        while self._coordinator.is_open:
            self._board.serve(None)
        self._board.close()

    def _obey(self, message: Message) -> None:
        match message:
            case Request():
                self._coordinator.send(self._objects.answer(message))
            case Settled(closures):
                self._objects.ledger.release(closures)
            case Forget(handle):
                self._objects.forget(handle)
            case Fence():
                self._objects.ledger.fence(message)
                if not self._is_listening:  # no worker gets in before the first fence
                    self._is_listening = True
                    address = self._birth.network.listen(self._board, self._admit)
                    self._coordinator.send(Listening(address))
                self._coordinator.send(Fenced(message.number))

    def _admit(self, link: Link) -> None:
        def answer(message: Message) -> None:
            if isinstance(message, Request):
                line.send(self._objects.answer(message))

        line: Line = self._board.attach(link, answer, lambda: None)
