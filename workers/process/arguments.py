"""What a supervisor hands to a new worker or server."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from workers.process.progress import ProgressBuffer
from workers.process.system import REAL, System
from workers.wire.protocol.base import Payload
from workers.wire.transport.link import Link
from workers.wire.transport.network import Network


@dataclass(frozen=True)
class SpawnArguments:
    id: int
    is_server: bool
    host: str
    progress: ProgressBuffer
    scratch: str  # A directory for this process alone, created on first use.
    network: Network
    to_supervisor: socket.socket
    to_coordinator: socket.socket | None  # With None, the process dials the coordinator.
    system: System = REAL
    server_setup: Payload | None = None
    log_level: int = 0  # The level of the script's root logger, or 0 if that has no handler.
    spare_cores: int = 0  # A server may add up contributions on this many threads.
    is_own_process: bool = False  # If not, a memory fault would end the user's process.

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
