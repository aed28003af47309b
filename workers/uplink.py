"""A supervisor's or server's connection to the coordinator, which outlasts a reset."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from workers.system import System
from workers.wire.lines import Lines
from workers.wire.link import Link
from workers.wire.messages import Message
from workers.wire.switchboard import Switchboard

REDIAL_SECONDS = 0.02  # before each try


class Uplink:
    """After a break it calls `on_break`, which must either `redial` or `close`.

    What is sent meanwhile is lost. The coordinator asks again for what it needs.
    """

    def __init__(
        self,
        board: Switchboard,
        links: Sequence[Link],
        on_message: Callable[[Message], object],
        on_break: Callable[[], object],
    ) -> None:
        self.is_open = True
        self._board = board
        self._on_message = on_message
        self._on_break = on_break
        self.lines = Lines(board, links, on_message, on_break)

    def send(self, message: Message) -> None:
        self.lines.send(message)

    def redial(self, system: System, dial: Callable[[], Sequence[Link]]) -> None:
        """Keep trying until `close`. It takes a thread, as a dial can wait for seconds."""

        def keep_trying() -> None:
            while self.is_open:
                time.sleep(REDIAL_SECONDS)
                with suppress(OSError):
                    self._board.post(partial(self._attach, dial()))
                    return

        system.start_thread(keep_trying)

    def close(self) -> None:
        self.is_open = False
        self.lines.close()

    def _attach(self, links: Sequence[Link]) -> None:
        self.lines = Lines(self._board, links, self._on_message, self._on_break)
