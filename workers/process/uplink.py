"""A supervisor's or server's connection to the coordinator, which can be redialled if it breaks."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from workers.process.system import System
from workers.wire.protocol.base import Message
from workers.wire.transport.link import Link
from workers.wire.transport.pairs import ConnectionPair
from workers.wire.transport.poller import Poller

REDIAL_SECONDS = 0.02  # The pause before each try.


class Uplink:
    """Owns the connection. After a break it calls `on_break`, which must `redial` or `close`.

    Messages sent during the break are lost. The coordinator asks again for what it needs.
    """

    def __init__(
        self,
        poller: Poller,
        links: Sequence[Link],
        on_message: Callable[[Message], object],
        on_break: Callable[[], object],
    ) -> None:
        self.is_open = True
        self._poller = poller
        self._on_message = on_message
        self._on_break = on_break
        self.connections = ConnectionPair(poller, links, on_message, on_break)

    def send(self, message: Message) -> None:
        self.connections.send(message)

    def redial(self, system: System, dial: Callable[[], Sequence[Link]]) -> None:
        """Keep dialling until `close`, on another thread because a dial can block for seconds."""

        def keep_trying() -> None:
            while self.is_open:
                time.sleep(REDIAL_SECONDS)
                with suppress(OSError):
                    self._poller.call_soon(partial(self._attach, dial()))
                    return

        system.start_thread(keep_trying)

    def break_if_silent(self, seconds: float) -> None:
        """A new connection works as soon as the network is back, and an old one much later."""
        if self.connections.silence() > seconds:
            self.connections.close()
            self._on_break()

    def close(self) -> None:
        self.is_open = False
        self.connections.close()

    def _attach(self, links: Sequence[Link]) -> None:
        self.connections = ConnectionPair(self._poller, links, self._on_message, self._on_break)
