"""What the simulated hosts have in common: time, the network between them, and a history."""

from collections.abc import Callable

from coordinator.testing.processes import Process, Target
from coordinator.testing.timeline import Timeline

LATENCY = 0.0002  # seconds, on average
SLOW_LATENCY = 0.005  # such a message is overtaken by whole round trips on other links
SLOW_SHARES = (0.02, 0.1, 0.3)  # of the messages; the seed picks one
MAX_LATENCY = 2 * SLOW_LATENCY


class World(Timeline):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.history: list[str] = []
        self.processes: dict[Process, None] = {}  # the living
        self.dead: list[Process] = []
        self.is_unwinding = False
        self.held: list[Callable[[], object]] = []  # deliveries that a cut has stopped
        self.points: dict[str, list[Callable[[Process], object]]] = {}
        self.points_seen: set[str] = set()
        self._slow_share = self.random.choice(SLOW_SHARES)
        self._began = self.now()

    def record(self, text: str) -> None:
        self.history.append(f"{self.now() - self._began:.6f} {text}")

    def latency(self) -> float:
        mean = SLOW_LATENCY if self.random.random() < self._slow_share else LATENCY
        return 2 * mean * self.random.random()

    def delay(self, one: Process, other: Process) -> float:
        now = self.now()
        ends = _ends(one, other)
        return self.latency() + sum([end._delay for end in ends if now < end._delayed_until])

    def is_cut(self, one: Process, other: Process) -> bool:
        now = self.now()
        if now < one._cut_off_until or now < other._cut_off_until:
            return True
        hosts_until = max(one.host._cut_off_until, other.host._cut_off_until)
        return now < hosts_until and one.host is not other.host

    def is_resetting(self, one: Process, other: Process) -> bool:
        return any(self.now() < end._resetting_until for end in _ends(one, other))

    def reset(self, target: Target) -> None:
        for process in self.processes:
            for socket in process._sockets:
                if not socket.is_local and target in _ends(process, socket.peer.owner):
                    socket.reset()

    def resume(self) -> None:
        """A fault has ended."""
        held, self.held = self.held, []
        for delivery in held:
            self.after(self.latency(), delivery)
        for process in self.processes:
            process._stir()

    def end(self) -> None:
        while self.processes:
            next(iter(self.processes))._end("was killed with its cluster")
        self.is_unwinding = True
        try:
            while self.dead:
                self.dead.pop()._unwind()
        finally:
            self.is_unwinding = False
            self.held.clear()
            self.clear()


def _ends(one: Process, other: Process) -> tuple[Target, ...]:
    """Those whose faults affect a connection between the two."""
    return (one, other) if one.host is other.host else (one, other, one.host, other.host)
