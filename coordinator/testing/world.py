"""What the simulated hosts have in common: time, the network between them, and a history."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from coordinator.testing.timeline import Timeline

LATENCY = 0.0002  # The mean, in seconds.
SLOW_LATENCY = 0.005  # Such a message is overtaken by whole round trips on other connections.
SLOW_SHARES = (0.02, 0.1, 0.3)  # The seed picks one of these as the share of slow messages.
BYTES_A_SECOND = 1.25e9  # Each host's link carries 10 Gbit/s each way.
MIN_TIMED_BYTES = 65_536
MAX_LATENCY = 2 * SLOW_LATENCY


class Faults:
    """What is wrong with one process or host. Each fault lasts until the moment that it holds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.delay = 0.0
        self.sending_until = self.receiving_until = -math.inf  # Only a host's are used.
        # A fault may still be felt after its end, while the messages that it delayed arrive.
        self.felt_until = -math.inf
        self.heal()

    @property
    def last_end(self) -> float:
        ends = self.frozen_until, self.cut_off_until, self.delayed_until, self.resetting_until
        return max(*ends, self.failing_starts_until)

    def heal(self) -> None:
        self.frozen_until = self.cut_off_until = self.delayed_until = -math.inf
        self.resetting_until = self.failing_starts_until = -math.inf


class Member(Protocol):
    """A process, as the world sees it."""

    @property
    def faults(self) -> Faults: ...
    @property
    def host_faults(self) -> Faults: ...
    def stir(self) -> None: ...
    def end(self, cause: str) -> None: ...
    def unwind(self) -> None: ...
    def reset_connections(self, target: Faults) -> None: ...


class World(Timeline):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.history: list[str] = []
        self.processes: dict[Member, None] = {}  # Only the living ones.
        self.dead: list[Member] = []
        self.is_unwinding = False
        self.held: list[Callable[[], object]] = []  # Deliveries that a cut has stopped.
        # From when until when the packets from one host to another are dropped.
        self.drops: dict[tuple[Faults, Faults], tuple[float, float]] = {}
        self.first_retry = 0.2  # TCP's first pause before it sends again. Each later one doubles.
        self.points: dict[str, list[Callable[[Any], object]]] = {}
        self.points_seen: set[str] = set()
        self._slow_share = self.random.choice(SLOW_SHARES)
        self._began = self.now()

    def record(self, text: str) -> None:
        self.history.append(f"{self.now() - self._began:.6f} {text}")

    def latency(self) -> float:
        mean = SLOW_LATENCY if self.random.random() < self._slow_share else LATENCY
        return 2 * mean * self.random.random()

    def transmit(self, sender: Faults, receiver: Faults, size: int) -> float:
        """The time at which this many bytes have passed the links of both hosts."""
        # A small message's size depends on ids and paths, which must not change a seed's run.
        if sender is receiver or size < MIN_TIMED_BYTES:
            return self.now()
        seconds = size / BYTES_A_SECOND
        sender.sending_until = max(sender.sending_until, self.now()) + seconds
        receiver.receiving_until = max(receiver.receiving_until, self.now()) + seconds
        return max(sender.sending_until, receiver.receiving_until)

    def delay(self, path: Iterable[Faults]) -> float:
        now = self.now()
        slow = [each for each in path if now < each.delayed_until]
        seconds = self.latency() + sum([each.delay for each in slow])
        for each in slow:
            each.felt_until = max(each.felt_until, now + seconds)
        return seconds

    def is_cut(self, path: Iterable[Faults]) -> bool:
        now = self.now()
        return any(now < each.cut_off_until for each in path)

    def drop(self, sender: Faults, receiver: Faults, seconds: float) -> None:
        now = self.now()
        began, until = self.drops.get((sender, receiver), (now, now))
        self.drops[sender, receiver] = began if now < until else now, max(until, now + seconds)

    def is_dropping(self, sender: Faults, receiver: Faults) -> bool:
        return (sender, receiver) in self.drops and self.now() < self.drops[sender, receiver][1]

    def parted_since(self, one: Faults, other: Faults) -> float:
        """Since when no round trip has been possible between the two hosts, or else infinity."""
        ways = [way for way in ((one, other), (other, one)) if self.is_dropping(*way)]
        return min((self.drops[way][0] for way in ways), default=math.inf)

    def is_resetting(self, path: Iterable[Faults]) -> bool:
        return any(self.now() < each.resetting_until for each in path)

    def resume(self) -> None:
        """A fault has ended."""
        held, self.held = self.held, []
        for delivery in held:
            self.after(self.latency(), delivery)
        for process in self.processes:
            process.stir()

    def end(self) -> None:
        while self.processes:
            next(iter(self.processes)).end("was killed with its cluster")
        self.is_unwinding = True
        try:
            while self.dead:
                self.dead.pop().unwind()
        finally:
            self.is_unwinding = False
            self.held.clear()
            self.points.clear()  # A fault that never struck would keep its test's objects alive.
            self.clear()


def path_between(one: Member, other: Member) -> tuple[Faults, ...]:
    """Everything whose faults affect a connection between the two."""
    ends = one.faults, other.faults
    return (
        ends
        if one.host_faults is other.host_faults
        else (*ends, one.host_faults, other.host_faults)
    )
