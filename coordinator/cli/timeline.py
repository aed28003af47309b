"""`coordinator timeline TRACE`."""

from pathlib import Path

import click

from coordinator.extras import require
from coordinator.observing.text import printable


@click.command()
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .png, .svg or .pdf file. By default, a .png beside TRACE.",
)
@click.option("--start", type=float, help="Draw from this many seconds into the run.")
@click.option("--end", type=float, help="Draw up to this many seconds into the run.")
def timeline(trace: Path, output: Path | None, start: float | None, end: float | None) -> None:
    """Draw the TRACE that `Coordinator(trace=...)` wrote."""
    from coordinator.observing.timeline import draw, read

    output = output or trace.with_suffix(".png")
    if output.suffix.lower() not in (".png", ".svg", ".pdf") or output.resolve() == trace.resolve():
        raise click.UsageError("--output must be a .png, .svg or .pdf file other than TRACE")
    try:
        require("timeline", "drawing", "matplotlib")
        draw(read(trace), output, start, end)
    except (ImportError, OSError, ValueError) as error:
        raise click.ClickException(printable(str(error))) from None
    click.echo(printable(f"Wrote {output}"))
