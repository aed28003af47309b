"""Sending a request to wherever its objects live: one numbered server, or the replicas."""

from coordinator.core.effects import Pending
from coordinator.core.servers.replicas.group import Replicas
from coordinator.core.servers.requests import Servers
from workers.wire.protocol.base import Request
from workers.wire.protocol.steps import DiscardSteps
from workers.wire.protocol.worker import REPLICATED


class Router:
    def __init__(self, servers: Servers, replicas: Replicas) -> None:
        self.servers = servers
        self.replicas = replicas

    def ask(self, index: int, request: Request) -> Pending:
        return (
            self.replicas.ask(request) if index == REPLICATED else self.servers.ask(index, request)
        )

    def notify(self, index: int | None, request: Request) -> None:
        """Send a request whose answer nobody needs."""
        if index == REPLICATED and self.replicas.is_in_use:
            self.replicas.ask(request)
        else:
            self.servers.notify(index, request)

    def has_started(self, index: int) -> bool:
        return (
            bool(self.replicas.objects) if index == REPLICATED else self.servers.has_started(index)
        )

    def discard_steps(self, below: int) -> None:
        self.replicas.discard_steps(below)
        for server in self.servers.numbered:
            self.servers.ask(server.index, DiscardSteps(0, below))
