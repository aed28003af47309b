"""`python -m tests.benchmarks`, which `make bench` runs."""

import os
import signal
import sys
import time
from importlib.util import find_spec

import click

from tests.benchmarks import report, runner
from tests.benchmarks.contestants import LABELS, NEEDS, PEERS
from tests.benchmarks.machines import traces, trial
from tests.benchmarks.rows import PUBLISHED, ROWS, TABLE_CELLS, Results

PAGES = [runner.ROOT / "docs/performance.md", runner.ROOT / "README.md"]


def _choose(option, text, names):
    """The names that a comma-separated list picks. `server` picks every `server-...`."""
    chosen = set()
    for word in text.replace(",", " ").split():
        if not (found := {name for name in names if f"{name}-".startswith(f"{word}-")}):
            problem = f"there is no {word!r}; choose from {', '.join(names)}"
            raise click.BadParameter(problem, param_hint=option)
        chosen |= found
    return [name for name in names if name in chosen]


@click.command(epilog=f"Rows: {', '.join(row.name for row in ROWS)}.")
@click.option("--only", metavar="ROWS", help="Rows, or their first words, separated by commas.")
@click.option("--peers", metavar="PEERS", help=f"Any of {', '.join(PEERS)}; or none.")
@click.option("--rounds", type=click.IntRange(1), default=1, help="Turns for each contestant.")
@click.option("--quick", is_flag=True, help="One sample each: shows that a row works, no more.")
@click.option(
    "--trace", type=click.Path(exists=True, dir_okay=False), help="Preemptions to replay."
)
@click.option("--gpu", is_flag=True, help="The rows for a GPU, which shrink where there is none.")
@click.option("--write", is_flag=True, help="Run the manual's rows, and put their tables there.")
def main(only, peers, rounds, quick, trace, gpu, write):
    """Time this library and its peers in turn, and say whether each target is met.

    The exit status is 1 if a contestant failed or gave a wrong result.
    """
    rows = _rows(only or ("gpu" if gpu else None), trace)
    rows = [row for row in rows if only or gpu or row.table != "gpu"]
    if write:
        rows = [row for row in rows if row.name in PUBLISHED]
    tables = {row.table for row in rows}
    is_partial = rows != [row for row in ROWS if row.table in tables and row.name in PUBLISHED]
    if write and (is_partial or not rows or peers or quick):
        raise click.UsageError("--write needs whole tables: leave out --only, --peers and --quick")
    peers = [] if peers == "none" else _choose("--peers", peers, PEERS) if peers else PEERS
    cells = dict.fromkeys(cell for row in rows for cell in [*row.others(peers), row.ours])
    cells |= dict.fromkeys(cell for row in rows for cell in TABLE_CELLS.get(row.table, ()))
    needs = {NEEDS.get(name, "numpy") for name, _ in cells}
    if missing := sorted(name for name in needs if not find_spec(name)):
        raise click.UsageError(f"run `pip install {' '.join(missing)}`, or pass `--peers pool`")

    # A shell's background job ignores SIGINT, and so would the peers. Ray cancels with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    load = os.getloadavg()[0]
    results = _measure(cells, rounds, "quick" if quick else "full")
    for table in [*report.tables(rows, results, peers).values(), report.targets(rows, results)]:
        if len(table) > 1:
            click.echo(f"\n{report.markdown(table)}")
    if write:
        publish(rows, results, load)
    sys.exit(bool(results.failures))


def _rows(only, trace):
    names = [row.name for row in ROWS]
    rows = [row for row in ROWS if not only or row.name in _choose("--only", only, names)]
    if trace is None:
        if only and any(row.table == "trace" for row in rows):
            raise click.UsageError("these rows replay a file of preemptions: name it with --trace")
        return [row for row in rows if row.table != "trace"]
    try:
        traces.read(trace)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--trace") from None
    os.environ[trial.TRACE] = os.path.abspath(trace)
    return rows


def _measure(cells, rounds, effort):
    results, began = Results(), time.monotonic()
    for name in [*LABELS] * rounds:
        workloads = [workload for contestant, workload in cells if contestant == name]
        for workload, outcome in runner.run(name, workloads, effort):
            if isinstance(outcome, runner.Failed):
                results.failures[name, workload] = said = f"FAILED: {outcome}"
            else:
                results.samples.setdefault((name, workload), []).extend(outcome)
                said = f"{len(outcome)} from {min(outcome):.4g} to {max(outcome):.4g}"
            click.echo(f"{time.monotonic() - began:4.0f} s  {name} {workload}: {said}", err=True)
    return results


def publish(rows, results, load):
    tables = report.tables(rows, results)
    if headlines := report.headlines(results):
        tables["headlines"] = headlines
    sections = {name: report.markdown(table) for name, table in tables.items()}
    for page in PAGES:
        report.fill_in(page, sections | {"hardware": report.hardware(load)})


if __name__ == "__main__":
    main()
