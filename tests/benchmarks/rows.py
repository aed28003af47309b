"""The rows of the table: what is compared with what, and the target."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.benchmarks.contestants import LABELS, PEERS

Cell = tuple[str, str]  # a contestant and a workload

OWN_TABLES = ("kills", "links", "replica", "replace", "step", "trace", "trainer", "gpu")

# The manual has the rows that a user would choose by. The others watch the project's own targets.
PUBLISHED = """
    step-wide step-deep step-stall step-hosts trainer-lora trainer-whole trainer-wide trainer-deep
    trainer-memory links-4 links-8 links-fast links-tls links-fast-tls links-8x3 links-narrow
    links-slow kills-calm replace-replicas trace-replicas save-blocking save-pause save-restore
    tiny round-trip array error-looping sigkill start
""".split()  # noqa: SIM905


def _digits(value):
    return f"{float(f'{value:.3g}'):,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _seconds(value):
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{_digits(value * scale)} {unit}"


def _divide(a, b):
    return a / b if b else math.inf


class Unit(NamedTuple):
    show: Callable[[float], str]
    more_is_better: bool


RATE = Unit(lambda value: f"{_digits(value)}/s", True)
BANDWIDTH = Unit(lambda value: f"{_digits(value / 1e9)} GB/s", True)
SHARE = Unit("{:.3f}".format, True)
OVER_IDEAL = Unit("{:.3f}".format, False)
TIME = Unit(_seconds, False)
MEMORY = Unit(lambda value: f"{_digits(value / 2**20)} MiB", False)
BYTES = Unit("{:,.0f} B".format, False)
COUNT = Unit("{:.0f}".format, False)
STATES = Unit("{:.2f} states".format, False)
GRADIENTS = Unit("{:.2f} gradients".format, False)


class Results:
    def __init__(self):
        self.samples: dict[Cell, list[float]] = {}
        self.failures: dict[Cell, str] = {}

    def median(self, cell):
        is_sound = cell in self.samples and cell not in self.failures
        return statistics.median(self.samples[cell]) if is_sound else None


@dataclass(frozen=True)
class Row:
    """At most one of the three targets is given. A ratio is to the best of the `rivals`."""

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
    def table(self):
        """The name of the table in the manual that has its figures."""
        kind = self.name.partition("-")[0]
        return kind if kind in OWN_TABLES else "figures" if self.has_peers else "pairs"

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
            (_divide(ours, theirs) if self.unit.more_is_better else _divide(theirs, ours), cell[0])
            for cell in self.others(peers)
            if ours is not None and (theirs := results.median(cell)) is not None
        ]
        return min(ratios, default=None)

    def holds(self, results):
        """None if that cannot be told: a rival that did not run might have been the best."""
        if (ours := results.median(self.ours)) is None or not self.target:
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
        if not (self.times or self.within):
            return ""
        ratio = f"≥ {self.times:g}x" if self.times else f"within {self.within:g}x"
        if not self.has_peers:
            return ratio
        names = dict.fromkeys(LABELS[peer].split()[0] for peer in self.rivals)
        rivals = "every peer" if self.rivals == PEERS else " and ".join(names)
        return f"{ratio} {'of ' if self.within else ''}{rivals}"


RAY = ("ray", "actors")
_NO_SERVER = {"loky": "has no server"}
_AS_TASKS = {"actors": "starts as Ray tasks do"}


def _server(size, floats, times, rivals=RAY):
    title = f"Server steps, {floats} floats"
    return Row(f"server-{size}", title, RATE, times, rivals=rivals, absent=_NO_SERVER)


def _error(how):
    title = f"Error to new work, other worker {how}"
    return Row(f"error-{how}", title, TIME, times=5, rivals=("dask", *RAY))


def _rate(name, title):
    return Row(name, title, RATE, times=0.5, pair=((name, "tiny"), ("ours", "tiny")))


def _growth(name, title, large, small):
    pair = ("deep", f"{name}-{large}"), ("deep", f"{name}-{small}")
    return Row(f"growth-{name}", title, TIME, within=1.5, pair=pair)


def _count(kind, title, large, small, within=1.5):
    pair = ("counts", f"{kind}-{large}"), ("counts", f"{kind}-{small}")
    title = title.format(f"{large:,}", f"{small:,}")
    return Row(f"growth-{kind}", title, TIME, within=within, pair=pair)


def _versus(name, title, unit, ours, peer, **target):
    title = title if "against" in title else f"{title}, against {LABELS[peer]}"
    return Row(f"versus-{name}", title, unit, pair=(ours, (peer, ours[1])), **target)


def _saving(name, title, ours, theirs, within):
    pair = ("saves", f"{ours}-256"), ("torch", f"{theirs}-256")
    return Row(f"save-{name}", title, TIME, within=within, pair=pair)


def _memory(call, mib, limit):
    title, own = f"Memory that a {call} adds, {mib} MiB model", ("saves", f"{call}-memory-{mib}")
    return Row(f"save-memory-{call}-{mib}", title, STATES, limit=limit, own=own)


def _kills(peer, period, title, times):
    pair = ("steps", f"kills-{period}-share"), (peer, f"kills-{period}-share")
    return Row(f"kills-{peer}-{period}", title, SHARE, times, pair=pair)


def _links(name, title, within, ours=None, theirs=None, unit=TIME):
    ours = ours or f"{name}/step"
    pair = ("replicas", ours), ("ddp-hosts", theirs or ours)
    return Row(f"links-{name}", title, unit, within=within, pair=pair)


def _loop(name, title, workload, within, baseline="loop", unit=TIME):
    return Row(
        name, title, unit, within=within, pair=(("hosted-loop", workload), (baseline, workload))
    )


def _own(name, title, workload, unit, limit):
    return Row(name, title, unit, limit=limit, own=("hosted-loop", workload))


def _storm(case, title, times, baseline="replicas"):
    figure = "calm" if baseline == "replicas" else "share"
    pair = ("replicas", f"{case}/share"), (baseline, f"{case}/{figure}")
    return Row(f"{case}-{baseline}", title, SHARE, times, pair=pair)


GPU_JOBS = {
    "gpt2": "GPT-2",
    "llama": "Llama, 1.1 B",
    "lora": "Llama with LoRA",
    "resnet": "ResNet-50",
}
TRAINERS, PERIODS = ("steps", "cold", "torchft", "torchrun"), (0, 5, 1)
ON_MACHINES = "replicas", "torchft-hosts", "torchrun-hosts"

# These tables have a line for each contestant, and so need more than their rows' cells.
TABLE_CELLS = {
    "kills": [
        (trainer, f"kills-{period}-{figure}")
        for trainer in TRAINERS
        for period in PERIODS
        for figure in ("share", "skipped", "lost", "equal")
    ]
} | {
    case: [
        (trainer, f"{case}/{figure}")
        for trainer in ON_MACHINES
        for figure in ("calm", "share", "stall", "lost", "equal")
    ]
    for case in ("replace", "trace")
}

ROWS = [
    Row("tiny", "Tiny closures", RATE, times=8, rivals=("pool",)),
    Row("lambda", "Lambdas that capture a number", RATE, 5, absent={"pool": "cannot send one"}),
    Row("round-trip", "Schedule, then fetch", TIME, times=2, rivals=("pool",)),
    Row("ideal-100us", "Share of ideal, 100 µs closures", SHARE, limit=0.80),
    Row("ideal-1ms", "Share of ideal, 1 ms closures", SHARE, limit=0.95),
    Row("array", "64 MiB out and back", BANDWIDTH, times=1.2, rivals=RAY),
    Row("shared", "32 MiB shared by 100 closures", TIME, times=2, rivals=RAY),
    Row("straggler-other", "Straggler, time over ideal", OVER_IDEAL, limit=1.05),
    Row("straggler-same", "Straggler of the same function", OVER_IDEAL, limit=1.05),
    _server("10k", "10 k", 1.2, rivals=("pool",)),
    _server("1m", "1 M", 5),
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
    _count("short", "The core, for a 1 µs closure: {} workers against {}", 1000, 2),
    _count("long", "The core, for a 10 ms closure: {} workers against {}", 1000, 2),
    _count("steps", "The core, for a micro-batch: {} workers against {}", 10_000, 10, within=2),
    _count("hosts", "The core, for a host that joins: {} against {}", 1250, 125),
    _count("servers", "The core, for a server in a step: {} against {}", 160, 16),
    _count("micro-batches", "The core, for a micro-batch: {} in a step against {}", 1000, 100),
    _count("reports", "A handle in `reports`: {} against {}", 5000, 500),
    _count("completions", "A handle in `as_completed`: {} against {}", 50_000, 5000),
    _count("shards", "A shard in an epoch: {} against {}", 4000, 400),
    _count("gangs", "A queued gang: {} against {}", 2000, 200),
    _count("objects", "A hosted object: {} against {}", 1000, 100),
    _count("tasks", "A waiting task: {} against {}", 5000, 500),
    _count("threads", "A waiting thread: {} against {}", 1000, 100),
    _count("scatters", "A `scatter_add`: {} in a micro-batch against {}", 1000, 100),
    _count("tensors", "A tensor in a step: {} in the module against {}", 6000, 600),
    _count("checkpoints", "A save, with {} kept against {}", 3000, 300),
    Row(
        "growth-bytes",
        "A queued closure and its handle",
        BYTES,
        limit=500,
        own=("deep", "queued-bytes"),
    ),
    _versus("graph", "Schedule, then fetch", TIME, ("ours", "round-trip"), "graph"),
    _versus("map", "`c.map`, against a chunked `Pool.map`", RATE, ("ours", "map"), "pool"),
    _versus("empty", "Steps of an empty model", RATE, ("hosted", "empty"), "ddp", within=1.5),
    _saving("blocking", "A save, against `torch.save` with `fsync`", "save", "save", 1.5),
    _saving("pause", "A background save's pause, against the same", "pause", "save", 0.25),
    _saving("restore", "A restore, against `torch.load` and loading", "restore", "restore", 3),
    *(_memory("save", mib, 1.2) for mib in (256, 26)),
    *(_memory("restore", mib, 2.2) for mib in (256, 26)),
    Row(
        "model-shards",
        "A step's traffic at the busiest of 4 servers, against 1",
        BYTES,
        within=0.3,
        pair=(("hosted", "shards-4"), ("hosted", "shards-1")),
    ),
    Row(
        "model-table",
        "A step's traffic for 700 rows of 2,000,000, against 200,000",
        BYTES,
        within=1.1,
        pair=(("hosted", "table-2000000"), ("hosted", "table-200000")),
    ),
    Row(
        "model-frozen",
        "A step beside 256 MiB of frozen weights, against 1 MiB",
        TIME,
        within=1.2,
        pair=(("hosted", "frozen-256"), ("hosted", "frozen-1")),
    ),
    _kills("torchft", 0, "No kill, against torchft", 1),
    _kills("torchrun", 0, "No kill, against torchrun", 1),
    _kills("torchft", 5, "A kill every 5 s, against torchft", 1.5),
    Row(
        "kills-calm",
        "A kill every 1 s, against no kill",
        SHARE,
        times=0.9,
        pair=(("steps", "kills-1-share"), ("steps", "kills-0-share")),
    ),
    _loop("step-wide", "`wide`, against a plain loop", "wide/4/step", 1.3),
    _loop("step-deep", "`deep`, against a plain loop", "deep/4/step", 1.3),
    _own("step-stall", "What a killed worker adds to a step of `wide`", "wide/4/stall", TIME, 1),
    _loop("step-hosts", "`wide` on two hosts, against DDP", "wide/4/hosts", 1.2, "ddp-loop"),
    _loop("step-hosts-1", "The same, with one micro-batch each", "wide/2/hosts", 1.2, "ddp-loop"),
    _own(
        "step-reads",
        "A replica's reads from its device in a step of `deep`",
        "deep/4/reads",
        COUNT,
        3,
    ),
    *(
        _loop(f"gpu-{job}", f"{title}, against a plain loop", f"{job}/4/step", 1.05)
        for job, title in GPU_JOBS.items()
    ),
    _loop(
        "gpu-spilling", "Llama with 16 micro-batches, against a plain loop", "llama/16/step", None
    ),
    _own("gpu-stall", "What a killed worker adds to a step of GPT-2", "gpt2/4/stall", TIME, 1.5),
    _loop("gpu-torchrun", "The same, against torchrun", "gpt2/4/stall", None, "ddp-loop"),
    *(
        _own(
            f"gpu-memory-{count}",
            f"Llama's GPU memory beyond a plain loop's and 1 GiB, with {count} micro-batches",
            f"llama/{count}/extra",
            GRADIENTS,
            2,
        )
        for count in (4, 16)
    ),
    _own("gpu-host", "Llama's host memory", "llama/4/host", MEMORY, 8 * 2**30),
    _links("4", "4 machines", 1.05),
    _links("8", "8 machines", 1.05),
    _links("fast", "4 machines at 4,000 Mbit/s", 1.05),
    _links("tls", "4 machines, encrypted, against plain DDP", None, theirs="4/step"),
    _links("fast-tls", "The same at 4,000 Mbit/s", None, theirs="fast/step"),
    _links("workers", "4 machines, each with 2 workers and 4 micro-batches", 1.1),
    _links("bytes", "The bytes sent in that step", 1.1, "workers/bytes", unit=BYTES),
    *(_links(f"{n}x3", f"{n} machines, each with 3 micro-batches", 1.3) for n in range(2, 9)),
    _links("narrow", "4 machines in bfloat16, against plain DDP", 0.85, theirs="4/step"),
    _links("hook", "The same, against DDP's bfloat16 hook", None, "narrow/step"),
    _links("slow", "1 of 4 machines is 3 times slower, at 4,000 Mbit/s", 0.55),
    Row(
        "replica-time",
        "A server's processor time in a step, against bare sums and AdamW",
        TIME,
        within=2,
        pair=(("server", "time"), ("bare", "time")),
    ),
    Row(
        "replica-memory",
        "Its memory beyond the state, with what it shares with the worker",
        GRADIENTS,
        limit=4.2,
        own=("server", "gradients"),
    ),
    Row(
        "replica-exchange",
        "Its processor time beside a second replica, with one micro-batch each",
        TIME,
        own=("server", "exchange"),
    ),
    Row(
        "replica-hosts",
        "The core, for a host in a step: 1,000 replicas against 10",
        TIME,
        within=1.5,
        pair=(("counts", "replicas-1000"), ("counts", "replicas-10")),
    ),
    _storm("replace", "A machine replaced every 15 s, against none", 0.88),
    Row(
        "replace-stall",
        "What a silent machine adds to a step",
        TIME,
        limit=4,
        own=("replicas", "replace/stall"),
    ),
    _storm("trace", "A trace of preemptions, against none", 0.85),
    _storm("trace", "A trace of preemptions, against torchft", 1.5, "torchft-hosts"),
    _storm("trace", "A trace of preemptions, against torchrun", 1.5, "torchrun-hosts"),
    *(
        Row(f"trainer-{kind}", title, TIME, within=1.15, pair=(("trainer", kind), ("stock", kind)))
        for kind, title in {"lora": "distilgpt2 with LoRA", "whole": "All of distilgpt2"}.items()
    ),
    *(
        Row(
            f"trainer-{job}",
            f"`{job}`, with a callback that logs",
            TIME,
            within=1.4,
            pair=(("trainer", job), ("stock", job)),
        )
        for job in ("wide", "deep")
    ),
    Row(
        "trainer-memory",
        "Peak memory of all processes, for `wide`",
        MEMORY,
        within=1.5,
        pair=(("trainer", "wide-memory"), ("stock", "wide-memory")),
    ),
]
