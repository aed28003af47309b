"""The benchmark's own workings. Nothing here depends on how long anything takes."""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.benchmarks import closures, heat, report, runner
from tests.benchmarks.contestants.ours import Ours
from tests.benchmarks.machines import traces
from tests.benchmarks.rows import PUBLISHED, ROWS, TABLE_CELLS, Results
from tests.benchmarks.stage import WrongResult

ROW = {row.name: row for row in ROWS}


def bench(*options):
    command = [sys.executable, "-m", "tests.benchmarks", *options]
    return subprocess.run(command, cwd=runner.ROOT, capture_output=True, text=True)


def results(workload, **medians):
    results = Results()
    results.samples = {(name, workload): [median] for name, median in medians.items()}
    return results


@pytest.mark.slow
def test_a_run_prints_the_rows_that_were_asked_for():
    names = ["tiny", "error-asleep", "memory", "trio", "growth-long"]
    run = bench("--quick", "--peers", "pool", "--only", ",".join(names))
    assert run.returncode == 0, run.stderr
    assert [
        name for name, row in ROW.items() if f"| {row.title}  " in run.stdout.replace(" |", "  ")
    ] == names


@pytest.mark.slow
def test_the_rows_for_a_gpu_run_in_small_form():
    pytest.importorskip("peft")
    run = bench("--gpu", "--quick")
    assert run.returncode == 0, run.stderr
    assert all(row.title in run.stdout for row in ROWS if row.table == "gpu")


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["tiny", "round-trip", "array", "server-10k"])
def test_a_wrong_result_is_caught(workload):
    wrong = {closures.increment: lambda value: value + 2, closures.step: lambda server: 0.0}

    class Cheat(Ours):
        def submitter(self, fn):
            return super().submitter(wrong.get(fn, fn))

    with closing(Cheat()) as cheat, pytest.raises(WrongResult):
        heat.measure(cheat, workload, "quick")


@pytest.mark.slow
def test_a_failed_workload_is_reported_and_the_next_still_runs():
    outcomes = dict(runner.run("pool", ["lambda", "round-trip"], "quick"))
    assert isinstance(outcomes["lambda"], runner.Failed)
    assert "local object" in str(outcomes["lambda"])
    assert len(outcomes["round-trip"]) == 1


def test_a_target_is_judged_against_the_best_rival():
    row = ROW["array"]
    assert row.holds(results("array", ours=13, ray=10, actors=5)) is True
    assert row.holds(results("array", ours=13, ray=10, actors=12)) is False
    assert row.holds(results("array", ours=13, ray=10)) is None


def test_every_published_row_exists_and_has_its_place_in_the_manual():
    page = (runner.ROOT / "docs/performance.md").read_text(encoding="utf-8")
    assert all(
        f"| {ROW[name].title} " in page for name in PUBLISHED if ROW[name].table not in TABLE_CELLS
    )
    assert all(f"<!-- bench: {ROW[name].table} -->" in page for name in PUBLISHED)


def test_less_is_better_for_times():
    assert ROW["start"].holds(results("start", ours=1.4, loky=1)) is True
    assert ROW["start"].holds(results("start", ours=1.6, loky=1)) is False


def test_figures_replace_only_what_is_between_the_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- bench: own -->\nold\n<!-- /bench -->\nafter\n")
    report.fill_in(page, {"own": r"new \1"})
    assert page.read_text() == "before\n<!-- bench: own -->\nnew \\1\n<!-- /bench -->\nafter\n"


@pytest.mark.parametrize(
    "text",
    [
        "0,add,a\r\n0,add,b\r\n1000,add,c\r\n1000,add,d\r\n3000,remove,a\r\n3000,remove,b\r\n"
        "5000,remove,c\r\n",
        "\ufeff2022-01-01, 23:59:59, 2\n2022-01-02, 00:00:00, 4\n\n2022-01-02, 00:00:02, 2\n"
        "2022-01-02, 00:00:04, 0",
    ],
    ids=["events", "counts"],
)
def test_a_trace_is_scaled_from_its_first_peak_on(tmp_path, text):
    (path := tmp_path / "trace").write_bytes(text.encode())
    assert traces.scale(traces.read(path), machines=2, seconds=100) == ((0, 2), (50, 1))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--only", "tinny"], "choose from tiny"),
        (["--write", "--quick"], "whole tables"),
        (["--write", "--only", "links-4"], "whole tables"),
        (["--only", "trace"], "name it with --trace"),
        (["--trace", "Makefile"], "line 1 of Makefile is neither"),
    ],
)
def test_bad_options_are_refused(options, remedy):
    run = bench(*options)
    assert run.returncode == 2 and remedy in run.stderr


def test_the_readmes_table_needs_every_figure_and_names_each_peer():
    measured = Results()
    for _, _, workload, *names in report.HEADLINES:
        assert report.headlines(measured) is None
        measured.samples |= {(name, workload): [at + 1] for at, name in enumerate(names)}
    assert report.headlines(measured)[1][1:] == ["1.00 s", "2.00 s (A plain loop)"]
    cells = {cell for row in ROW.values() for cell in [row.ours, *row.others()]}
    assert measured.samples.keys() <= cells.union(*TABLE_CELLS.values())
