"""The rows of the table: what is compared with what, and the target."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.benchmarks.contestants import LABELS, PEERS

Cell = tuple[str, str]  # a contestant and a workload


def _digits(value):
    return f"{float(f'{value:.3g}'):,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _seconds(value):
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{_digits(value * scale)} {unit}"


class Unit(NamedTuple):
    show: Callable[[float], str]
    more_is_better: bool


RATE = Unit(lambda value: f"{_digits(value)}/s", True)
BANDWIDTH = Unit(lambda value: f"{_digits(value / 1e9)} GB/s", True)
SHARE = Unit("{:.3f}".format, True)
OVER_IDEAL = Unit("{:.3f}".format, False)
TIME = Unit(_seconds, False)
MEMORY = Unit(lambda value: f"{_digits(value / 2**20)} MiB", False)
BYTES = Unit("{:.0f} B".format, False)


class Results:
    def __init__(self):
        self.samples: dict[Cell, list[float]] = {}
        self.failures: dict[Cell, str] = {}

    def median(self, cell):
        is_sound = cell in self.samples and cell not in self.failures
        return statistics.median(self.samples[cell]) if is_sound else None


@dataclass(frozen=True)
class Row:
    """One of the three targets is given. A ratio is to the best of the `rivals`."""

    name: str
    title: str
    unit: Unit
    times: float | None = None  # at least this many times as good
    within: float | None = None  # at most this many times as bad
    limit: float | None = None  # a figure of our own
    rivals: tuple[str, ...] = PEERS
    absent: dict[str, str] = field(default_factory=dict)  # peers that sit it out, and why
    pair: tuple[Cell, Cell] | None = None  # for a row without peers: ours, and its baseline
    own: Cell | None = None  # for one with neither

    @property
    def has_peers(self):
        return self.pair is None and self.own is None

    @property
    def ours(self):
        return self.pair[0] if self.pair else self.own or ("ours", self.name)

    def others(self, peers=PEERS):
        if not self.has_peers:
            return [self.pair[1]] if self.pair else []
        return [(peer, self.name) for peer in peers if peer not in self.absent]

    def advantage(self, results, peers=PEERS):
        """How many times as good we are as the best of those measured, and which that is."""
        ours = results.median(self.ours)
        ratios = [
            (ours / theirs if self.unit.more_is_better else theirs / ours, cell[0])
            for cell in self.others(peers)
            if ours is not None and (theirs := results.median(cell)) is not None
        ]
        return min(ratios, default=None)

    def holds(self, results):
        """None if that cannot be told: a rival that did not run might have been the best."""
        if (ours := results.median(self.ours)) is None:
            return None
        if self.limit is not None:
            return ours >= self.limit if self.unit.more_is_better else ours <= self.limit
        if (advantage := self.advantage(results, self.rivals)) is None:
            return None
        if advantage[0] < (self.times or 1 / self.within):
            return False
        return all(results.median(cell) for cell in self.others(self.rivals)) or None

    @property
    def target(self):
        if self.limit is not None:
            return f"{'≥' if self.unit.more_is_better else '≤'} {self.unit.show(self.limit)}"
        ratio = f"≥ {self.times:g}x" if self.times else f"within {self.within:g}x"
        if not self.has_peers:
            return ratio
        names = dict.fromkeys(LABELS[peer].split()[0] for peer in self.rivals)
        rivals = "every peer" if self.rivals == PEERS else " and ".join(names)
        return f"{ratio} {'of ' if self.within else ''}{rivals}"


RAY = ("ray", "actors")
_NO_SERVER = {"loky": "has no server"}
_AS_TASKS = {"actors": "starts as Ray tasks do"}


def _server(size, floats, times):
    title = f"Server steps, {floats} floats"
    return Row(f"server-{size}", title, RATE, times, rivals=RAY, absent=_NO_SERVER)


def _error(how):
    title = f"Error to new work, other worker {how}"
    return Row(f"error-{how}", title, TIME, times=5, rivals=("dask", *RAY))


def _rate(name, title):
    return Row(name, title, RATE, times=0.5, pair=((name, "tiny"), ("ours", "tiny")))


def _growth(name, title, large, small):
    pair = ("deep", f"{name}-{large}"), ("deep", f"{name}-{small}")
    return Row(f"growth-{name}", title, TIME, within=1.5, pair=pair)


ROWS = [
    Row("tiny", "Tiny closures", RATE, times=5, rivals=("pool",)),
    Row("lambda", "Lambdas that capture a number", RATE, 5, absent={"pool": "cannot send one"}),
    Row("round-trip", "Schedule, then fetch", TIME, times=1, rivals=("pool",)),
    Row("ideal-100us", "Share of ideal, 100 µs closures", SHARE, limit=0.80),
    Row("ideal-1ms", "Share of ideal, 1 ms closures", SHARE, limit=0.95),
    Row("array", "64 MiB out and back", BANDWIDTH, times=1.2, rivals=RAY),
    Row("shared", "32 MiB shared by 100 closures", TIME, times=2, rivals=RAY),
    Row("straggler-other", "Straggler, time over ideal", OVER_IDEAL, limit=1.05),
    Row("straggler-same", "Straggler of the same function", OVER_IDEAL, limit=1.05),
    _server("10k", "10 k", 5),
    _server("1m", "1 M", 4),
    _server("10m", "10 M", 1.5),
    _error("looping"),
    _error("asleep"),
    Row("sigkill", "SIGKILL to a replacement's result", TIME, 5, absent={"pool": "loses the work"}),
    Row(
        "start",
        "Interpreter start to first result",
        TIME,
        within=1.5,
        rivals=("loky",),
        absent=_AS_TASKS,
    ),
    Row("memory", "Idle memory (PSS)", MEMORY, within=1.5, rivals=("loky",), absent=_AS_TASKS),
    _rate("trio", "Tiny closures on trio, against the sync API"),
    _rate("asyncio", "Tiny closures on asyncio, against the sync API"),
    _rate("tcp", "Tiny closures over TCP, against local"),
    _growth("queue", "A closure with 1,000,000 queued, against 10,000", "1m", "10k"),
    _growth("join", "`join(timeout=0)` with 1,000,000 queued, against 10,000", "1m", "10k"),
    _growth("done", "`done()` with 1,000,000 queued, against 10,000", "1m", "10k"),
    _growth("fleet-short", "The core, for a 1 µs closure: 1,000 workers against 2", 1000, 2),
    _growth("fleet-long", "The core, for a 10 ms closure: 1,000 workers against 2", 1000, 2),
    Row(
        "growth-bytes",
        "A queued closure and its handle",
        BYTES,
        limit=500,
        own=("deep", "queued-bytes"),
    ),
]
