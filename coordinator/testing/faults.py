"""Faults by seed."""

from collections.abc import Callable, Collection

from coordinator import checks
from coordinator.testing.targets import Process, Target
from coordinator.testing.world import World

FAULTS = ("kill", "freeze", "cut_off", "delay", "evict")  # These are the default.
ALL_FAULTS = (*FAULTS, "reset", "fail_starts")
HOST_SHARE = 0.3  # This share of the faults hit the victim's whole host.


class Chaos:
    def __init__(
        self,
        world: World,
        victims: Callable[[], list[Process]],
        every: float,
        faults: Collection[str],
        longest: float,
    ) -> None:
        wanted = {faults} if isinstance(faults, str) else set(faults)
        if not wanted or not wanted <= set(ALL_FAULTS):
            raise ValueError(f"`faults` takes one or more of {ALL_FAULTS}, not {faults!r}")
        # The order is fixed, so that a seed repeats.
        self._faults = [fault for fault in ALL_FAULTS if fault in wanted]
        self._every = checks.seconds("every", every, may_be_zero=False)
        self._longest = checks.seconds("longest", longest)
        self._world = world
        self._victims = victims
        self._hurt: dict[Target, None] = {}
        self._has_stopped = False
        self._plan()

    def stop(self) -> None:
        self._has_stopped = True
        for target in self._hurt:
            target.heal()

    def _plan(self) -> None:
        self._world.after(self._every * self._world.random.expovariate(1), self._strike)

    def _strike(self) -> None:
        if self._has_stopped:
            return
        self._plan()
        if not (victims := self._victims()):
            return
        random = self._world.random
        victim = random.choice(victims)
        target = victim.host if random.random() < HOST_SHARE else victim
        self._hurt[target] = None
        # Most faults end before anyone notices them.
        seconds = self._longest * random.random() ** 2
        match random.choice(self._faults):
            case "kill":
                target.kill()
            case "freeze":
                target.freeze(seconds)
            case "cut_off":
                target.cut_off(seconds)
            case "delay":
                target.delay(self._longest * random.random() ** 4, seconds)
            case "evict":
                victim.host.evict()
            case "reset":
                target.reset(seconds)
            case "fail_starts":
                self._hurt[victim.host] = None
                victim.host.fail_starts(seconds)
