"""One seed's faults: some at chosen points, and a spell of others at random times."""

import trio

from coordinator.testing.faults import ALL_FAULTS

POINTS = ("start", "write", "written", "finish")


class Storm:
    def __init__(self, referee, random, longest):
        self._referee = referee
        self._random = random
        self._longest = longest
        self._is_over = False

    async def blow(self):
        random, referee = self._random, self._referee
        faults = random.sample(ALL_FAULTS, random.randint(1, len(ALL_FAULTS)))
        referee.may_lose_servers = servers = random.random() < 0.15
        for _ in range(random.randint(0, 3)):
            referee.at(random.choice(POINTS), self._strike, nth=random.randint(1, 6))
        if servers:
            referee.at("fence", self._strike, nth=random.randint(1, 6))
        elif random.random() < 0.3:
            referee.resets_servers = True
            referee.at(random.choice(POINTS), self._reset_a_server, nth=random.randint(1, 6))
        try:
            with referee.chaos(random.choice([0.005, 0.02, 0.1]), faults=faults, servers=servers):
                await trio.sleep(random.uniform(0.02, 0.3))
        finally:
            self._is_over = True

    def _reset_a_server(self, _):
        """It is back well within `heartbeat_timeout`, so it must not be lost."""
        server = self._referee.server(0)
        self._random.choice([server, server.host]).reset(self._random.uniform(0, self._longest / 8))

    def _strike(self, process):
        if self._is_over:
            return
        seconds = self._random.uniform(0, self._longest)
        match self._random.randrange(6):
            case 0:
                process.freeze(seconds)
            case 1:
                process.host.cut_off(seconds)
            case 2:
                process.cut_off(seconds)
                process.kill()  # what it has sent arrives long after its death
            case 3:
                process.reset()
            case _:
                process.kill()
