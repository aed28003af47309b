"""What a supervisor hands to a new worker or server."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from workers.slate import Slate
from workers.system import REAL, System
from workers.wire.link import Link
from workers.wire.network import Network


@dataclass(frozen=True)
class Birth:
    id: int
    is_server: bool
    host: str
    slate: Slate
    scratch: str  # a directory of its own, not made until it is needed
    network: Network
    to_supervisor: socket.socket
    to_coordinator: socket.socket | None
    system: System = REAL

    def coordinator_links(self) -> Sequence[Link]:
        if self.to_coordinator is not None:
            return [Link(self.to_coordinator)]
        if self.is_server:
            return self.network.dial_twice(self.id)
        return [self.network.dial_coordinator(self.id)]

    def close(self) -> None:
        self.to_supervisor.close()
        if self.to_coordinator is not None:
            self.to_coordinator.close()
