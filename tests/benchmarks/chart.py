"""The charts in the manual."""

from matplotlib.figure import Figure

from tests.benchmarks.contestants import LABELS
from tests.benchmarks.report import period_title
from tests.benchmarks.rows import PERIODS, TRAINERS

COLUMNS = 3
OURS, THEIRS = "#1f6feb", "#adb5bd"


def draw_kills(results, path):
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    panels = figure.subplots(1, len(PERIODS), sharey=True)
    for axes, period in zip(panels, PERIODS, strict=True):
        shares = [results.median((each, f"kills-{period}-share")) or 0 for each in TRAINERS]
        labels = [LABELS[each].replace("`", "") for each in TRAINERS]
        bars = axes.barh(labels, shares, color=[OURS, OURS, THEIRS, THEIRS])
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
        axes.set_title(period_title(period), loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.05), ylim=(len(TRAINERS) - 0.5, -0.5))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Useful micro-batches, as a share of the ideal", size=9, color="gray")
    figure.savefig(path, dpi=110)


def draw(rows, results, path):
    """One small panel of bars for each row that has peers."""
    rows = [row for row in rows if row.has_peers]
    lines = -(-len(rows) // COLUMNS)
    figure = Figure(figsize=(4.2 * COLUMNS, 1.9 * lines), layout="constrained")
    for place, row in enumerate(rows, 1):
        medians = {cell[0]: results.median(cell) for cell in [row.ours, *row.others()]}
        medians = {name: value for name, value in medians.items() if value is not None}
        axes = figure.add_subplot(lines, COLUMNS, place)
        bars = axes.barh(
            [LABELS[name] for name in medians],
            medians.values(),
            color=[OURS if name == "ours" else THEIRS for name in medians],
        )
        axes.bar_label(bars, list(map(row.unit.show, medians.values())), padding=3, fontsize=9)
        better = "more" if row.unit.more_is_better else "less"
        axes.set_title(f"{row.title}\n", loc="left", fontsize=10, fontweight="bold")
        axes.text(0, 1.03, f"{better} is better", transform=axes.transAxes, size=8, color="gray")
        axes.set(xticks=[], xlim=(0, 1.35 * max(medians.values(), default=1)), ylim=(5.5, -0.5))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
