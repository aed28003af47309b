"""The one or two connections between the coordinator and a supervisor or server."""

from collections.abc import Callable, Sequence

from workers.wire.protocol.base import Forget, Message, Reply, Request
from workers.wire.protocol.server import Received
from workers.wire.protocol.supervisor import Flushed, Output, ShareValue
from workers.wire.transport.link import Link
from workers.wire.transport.poller import Poller

# These messages may be large, or must stay in order with large ones. Between machines they have
# their own connection, so that urgent messages, such as a cancel, never wait behind them.
BULK = (ShareValue, Forget, Request, Reply, Received, Output, Flushed)


class ConnectionPair:
    """With two links, the first is for control and the second for `BULK`. They end together."""

    def __init__(
        self,
        poller: Poller,
        links: Sequence[Link],
        on_message: Callable[[Message], object],
        on_close: Callable[[], object],
    ) -> None:
        self._on_close = on_close
        self._control = self._bulk = poller.attach(links[0], on_message, self._ended)
        if len(links) > 1:
            # A peer that has gone may still have control messages on their way. So the end of
            # the bulk connection only tells the peer to close the control connection too.
            self._bulk = poller.attach(links[1], on_message, links[0].hang_up)

    @property
    def backlog_bytes(self) -> int:
        return self._bulk.link.backlog_bytes

    def silence(self) -> float:
        return max(self._control.link.silence(), self._bulk.link.silence())

    def send(self, message: Message) -> None:
        (self._bulk if isinstance(message, BULK) else self._control).send(message)

    def read_to_end(self) -> None:
        """Deliver all that has already arrived."""
        self._bulk.read_to_end()
        self._control.read_to_end()

    def close(self) -> None:
        self._control.close()
        self._bulk.close()

    def disown(self) -> None:
        """Close the sockets in a forked child, leaving alone the selector its parent shares."""
        self._control.link.close()
        self._bulk.link.close()

    def _ended(self) -> None:
        self._bulk.read_to_end()
        self.close()
        self._on_close()
