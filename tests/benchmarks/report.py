"""Results as tables, for the terminal and for the docs."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

from tests.benchmarks.contestants import LABELS, NEEDS, PEERS
from tests.benchmarks.rows import ON_MACHINES, PERIODS, SHARE, TIME, TRAINERS

VERDICTS = {True: "met", False: "**short**", None: "not judged"}
STALLED = 0.05  # A job with a lower share has hardly taken a step since the first kill.
STORMS = {"replace": "One replaced every 15 s", "trace": "Preempted"}
# The README's table: a title, a unit, a workload, and then our contestant and its peers.
HEADLINES = [
    ("A step of 100 M parameters", TIME, "wide/4/step", "hosted-loop", "loop"),
    ("A step of 300 tiny tensors", TIME, "deep/4/step", "hosted-loop", "loop"),
    ("A step on 4 machines at 400 Mbit/s", TIME, "4/step", "replicas", "ddp-hosts"),
    ("A step of 100 M parameters on 2 hosts", TIME, "wide/4/hosts", "hosted-loop", "ddp-loop"),
    (
        "Share of useful work, with a worker killed every 5 s",
        SHARE._replace(show="{:.2f}".format),
        "kills-5-share",
        *("steps", "torchft", "torchrun"),
    ),
    (
        "Longest stall, with a machine replaced every 15 s",
        TIME._replace(show="{:.1f} s".format),
        "replace/stall",
        *ON_MACHINES,
    ),
]


def tables(rows, results, peers=PEERS):
    """The tables that these rows are in, by name."""
    made = {}
    for name in dict.fromkeys(row.table for row in rows):
        own = [row for row in rows if row.table == name]
        if name == "figures":
            made[name] = figures(own, results, peers)
        elif name == "kills":
            made[name] = kills(results)
        else:
            made[name] = storm(name, results) if name in STORMS else pairs(own, results)
    return made


def figures(rows, results, peers):
    table = [["Workload", LABELS["ours"], *(LABELS[peer] for peer in peers)]]
    for row in rows:
        theirs = [row.absent.get(p) or _figure(row, results, (p, row.name)) for p in peers]
        table.append([row.title, _figure(row, results, row.ours), *theirs])
    return table


def targets(rows, results):
    table = [["Workload", "Target", "Measured", "Verdict"]]
    for row in rows:
        if row.limit is not None:
            measured = _ours(row, results)
        else:
            measured = _ratio(row, results, row.rivals) if row.has_peers else _share(row, results)
        if row.target:
            table.append([row.title, row.target, measured, VERDICTS[row.holds(results)]])
    return table


def pairs(rows, results):
    table = [["Workload", "Figure", "Baseline", "Ratio"]]
    for row in rows:
        baseline = _figure(row, results, row.pair[1]) if row.pair else ""
        table.append([row.title, _ours(row, results), baseline, _share(row, results)])
    return table


def kills(results):
    table = [["", *map(period_title, PERIODS)]]
    for trainer in TRAINERS:
        table.append([LABELS[trainer], *(_fate(results, trainer, each) for each in PERIODS)])
    return table


def storm(case, results):
    shown = {
        "calm": "{:.2f}".format,
        "share": "{:.2f}".format,
        "stall": "{:.1f} s".format,
        "lost": "{:.0f}".format,
        "equal": lambda is_equal: "the same" if is_equal else "other",
    }
    table = [["", "Calm", STORMS[case], "Longest stall", "Records lost", "Weights"]]
    for trainer in ON_MACHINES:
        found = ((results.median((trainer, f"{case}/{name}")), shown[name]) for name in shown)
        table.append(
            [LABELS[trainer], *("failed" if at is None else show(at) for at, show in found)]
        )
    return table


def period_title(period):
    return f"A kill every {period} s" if period else "No kill"


def headlines(results):
    """None unless this run has measured every figure."""
    table = [["", LABELS["ours"], "Peers"]]
    for title, unit, workload, *names in HEADLINES:
        medians = [results.median((name, workload)) for name in names]
        if None in medians:
            return None
        ours, *theirs = map(unit.show, medians)
        peers = (f"{each} ({LABELS[name]})" for each, name in zip(theirs, names[1:], strict=True))
        table.append([title, ours, "; ".join(peers)])
    return table


def markdown(table):
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def hardware(load):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = dict.fromkeys(["numpy", *NEEDS.values()])
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"with a load average of {load:.1f} before the run. Python {platform.python_version()}, "
        f"{', '.join(f'{name} {metadata.version(name)}' for name in packages)}."
    )


def fill_in(page, sections):
    """Replace what stands between `<!-- bench: NAME -->` and `<!-- /bench -->`, for these names."""
    page.write_text(
        re.sub(
            rf"(<!-- bench: ({'|'.join(sections)}) -->).*?(<!-- /bench -->)",
            lambda found: f"{found[1]}\n{sections[found[2]]}\n{found[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        ),
        encoding="utf-8",
    )


def _ours(row, results):
    return _figure(row, results, row.ours)


def _share(row, results):
    """Our figure over its baseline."""
    ours, base = map(results.median, row.pair) if row.pair else (None, None)
    return f"{ours / base:.2f}x" if ours and base else ""


def _fate(results, trainer, period):
    names = "share", "skipped", "lost", "equal"
    share, skipped, lost, equal = (results.median((trainer, f"kills-{period}-{n}")) for n in names)
    if share is None:
        return "failed"
    if lost or share < STALLED:
        return f"{share:.2f}, {'lost the weights' if lost else 'stalled'}"
    notes = [f"{skipped:.0f} records skipped"] * bool(skipped)
    notes += ["same weights" if equal else "other weights"] * bool(period)
    return ", ".join([f"{share:.2f}", *notes])


def _figure(row, results, cell):
    return "failed" if cell in results.failures else row.unit.show(results.median(cell))


def _ratio(row, results, peers=PEERS):
    if (advantage := row.advantage(results, peers)) is None:
        return ""
    ratio, peer = advantage
    return f"{ratio:.2f}x {LABELS[peer]}"
