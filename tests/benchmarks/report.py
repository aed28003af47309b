"""Results as tables, for the terminal and for the docs."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

from tests.benchmarks.contestants import LABELS, NEEDS, PEERS

VERDICTS = {True: "met", False: "**short**", None: "not judged"}
HEADLINES = ("tiny", "round-trip", "array", "server-1m", "error-looping", "sigkill")


def figures(rows, results, peers=PEERS):
    table = [["Workload", LABELS["ours"], *(LABELS[peer] for peer in peers)]]
    for row in rows:
        if row.has_peers:
            theirs = [row.absent.get(p) or _figure(row, results, (p, row.name)) for p in peers]
            table.append([row.title, _figure(row, results, row.ours), *theirs])
    return table


def targets(rows, results):
    table = [["Workload", "Against the best peer", "Target", "Measured", "Verdict"]]
    for row in rows:
        if row.has_peers:
            is_ratio = row.limit is None
            measured = _ratio(row, results, row.rivals) if is_ratio else _ours(row, results)
            verdict = VERDICTS[row.holds(results)]
            table.append([row.title, _ratio(row, results), row.target, measured, verdict])
    return table


def own(rows, results):
    table = [["Workload", "Figure", "Baseline", "Ratio", "Target", "Verdict"]]
    for row in rows:
        if not row.has_peers:
            baseline = ratio = ""
            if row.pair:
                baseline, (ours, base) = (
                    _figure(row, results, row.pair[1]),
                    map(results.median, row.pair),
                )
                ratio = f"{ours / base:.2f}x" if ours and base else ""
            verdict = VERDICTS[row.holds(results)]
            table.append([row.title, _ours(row, results), baseline, ratio, row.target, verdict])
    return table


def headlines(rows, results):
    table = [["Workload", LABELS["ours"], "Best peer"]]
    for row in rows:
        if row.name in HEADLINES and (best := row.advantage(results)):
            theirs = _figure(row, results, (best[1], row.name))
            table.append([row.title, _ours(row, results), f"{theirs} ({LABELS[best[1]]})"])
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
    """Replace what stands between `<!-- bench: NAME -->` and `<!-- /bench -->`."""
    page.write_text(
        re.sub(
            r"(<!-- bench: (\w+) -->).*?(<!-- /bench -->)",
            lambda found: f"{found[1]}\n{sections[found[2]]}\n{found[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        ),
        encoding="utf-8",
    )


def _ours(row, results):
    return _figure(row, results, row.ours)


def _figure(row, results, cell):
    return "failed" if cell in results.failures else row.unit.show(results.median(cell))


def _ratio(row, results, peers=PEERS):
    if (advantage := row.advantage(results, peers)) is None:
        return ""
    ratio, peer = advantage
    return f"{ratio:.2f}x {LABELS[peer]}"
