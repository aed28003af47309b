"""One seed's faults: some at chosen points, and a spell of others at random times."""

import trio

from coordinator.testing.faults import FAULTS

POINTS = ("start", "write", "written", "finish")


class Storm:
    def __init__(self, referee, random, longest):
        self._referee = referee
        self._random = random
        self._longest = longest
        self._is_over = False

    async def blow(self):
        random, referee = self._random, self._referee
        faults = random.sample(FAULTS, random.randint(1, len(FAULTS)))
        referee.may_lose_servers = servers = random.random() < 0.15
        for _ in range(random.randint(0, 3)):
            referee.at(random.choice(POINTS), self._strike, nth=random.randint(1, 6))
        if servers:
            referee.at("fence", self._strike, nth=random.randint(1, 6))
        try:
            with referee.chaos(random.choice([0.005, 0.02, 0.1]), faults=faults, servers=servers):
                await trio.sleep(random.uniform(0.02, 0.3))
        finally:
            self._is_over = True

    def _strike(self, process):
        if self._is_over:
            return
        seconds = self._random.uniform(0, self._longest)
        match self._random.randrange(5):
            case 0:
                process.freeze(seconds)
            case 1:
                process.host.cut_off(seconds)
            case 2:
                process.cut_off(seconds)
                process.kill()  # what it has sent arrives long after its death
            case _:
                process.kill()
