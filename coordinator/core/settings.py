"""The limits and worker set-up that the core goes by. Time is in seconds."""

from dataclasses import dataclass

from workers.wire.protocol.base import Payload

CUT_SECONDS = 3.0


@dataclass(frozen=True)
class Settings:
    workers: int | None = None  # With None, there are as many as the hosts offer.
    servers: int = 1
    max_queued: float = 262_144
    max_queued_bytes: float = 2**30
    grace: float = 5.0
    heartbeat_timeout: float = 10.0
    start_timeout: float = 600.0
    host_timeout: float | None = None
    server_timeout: float = 60.0
    setup: Payload | None = None
    has_env_function: bool = False
    run_id: int = 0
    seed: int = 0
    is_seeded: bool = False  # Whether the user has given the seed.
    seeds_globals: bool = False  # Whether `random` and its like follow the seed.
    seeds_steps: bool = False  # Whether they do in a loop of steps, even if we have drawn the seed.
    threads_per_worker: int | None = None
    threads_per_server: int | None = None
    async_backend: str = "asyncio"
    is_one_machine: bool = False
    is_traced: bool = False

    def limit_for(self, has_host: bool) -> tuple[float, str]:
        """How long work may wait for a process to be ready, and how a message says so."""
        if has_host or self.host_timeout is None:
            return self.start_timeout, f"`start_timeout` ({self.start_timeout:g} s)"
        return self.host_timeout, f"{self.host_timeout / 3600:g} hours"

    @property
    def cut_seconds(self) -> float:
        """A connection to or from a server is dialled anew after such a silence."""
        return min(CUT_SECONDS, self.heartbeat_timeout / 3, self.server_timeout / 4)
