"""One small panel of bars for each row that has peers."""

from matplotlib.figure import Figure

from tests.benchmarks.contestants import LABELS

COLUMNS = 3
OURS, THEIRS = "#1f6feb", "#adb5bd"


def draw(rows, results, path):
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
