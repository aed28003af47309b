"""`coordinator doctor [PID]`."""

from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import click

from coordinator.cli.top import attached
from coordinator.observing.text import printable, printable_lines
from workers.common.errors import CoordinatorError

if TYPE_CHECKING:
    from workers.diagnostics.report import HostReport

NOTABLE = {
    *("closure-coordinator", "anyio", "cloudpickle", "msgspec", "trio"),
    *("fsspec", "jax", "jaxlib", "numpy", "ray", "safetensors", "tensorflow", "torch"),
}


@click.command()
@click.argument("pid", type=click.IntRange(1), required=False)
@click.option(
    "--probe",
    "probes",
    multiple=True,
    metavar="MODULE[:FUNCTION]",
    help="Import a module, or call a function, in a throw-away process. May be repeated.",
)
@click.option("--timeout", type=click.IntRange(1, 3600), default=30, help="Seconds a probe (30).")
@click.option("--all", "show_all", is_flag=True, help="List every package.")
@click.option("--json", "as_json", is_flag=True, help="Print all of it as JSON.")
def doctor(
    pid: int | None, probes: tuple[str, ...], timeout: int, show_all: bool, as_json: bool
) -> None:
    """Describe this machine, or every host of the coordinator that is running in process PID."""
    import json

    import msgspec

    if pid is not None and probes:
        raise click.UsageError(
            "--probe cannot send code to a running coordinator; call `c.diagnostics(probes)` there"
        )
    reports = _of_this_machine(probes, timeout) if pid is None else _of_run(pid, timeout)
    if not reports:
        raise click.ClickException("the coordinator has no host yet")
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(reports), indent=2))
        return
    # Where hosts differ is what a reader is looking for.
    versions = {pair for report in reports for pair in report.packages.items()}
    differing = {
        name
        for each in reports
        for name, _ in versions - each.packages.items()
        if name in each.packages
    }
    shown = {name for name, _ in versions} if show_all else NOTABLE | differing
    click.echo("\n\n".join(_describe(report, shown) for report in reports))


def _of_this_machine(probes: tuple[str, ...], timeout: int) -> "list[HostReport]":
    from coordinator import Coordinator

    calls = {printable(name): partial(_probe, name) for name in probes}
    try:
        with Coordinator(1, top=False) as c:
            c.schedule(int).fetch()
            return c.diagnostics(calls, timeout=timeout)
    except (CoordinatorError, ValueError) as error:
        problem = f"a coordinator does not work here: {type(error).__name__}: {error}"
        raise click.ClickException(printable_lines(problem)) from None


def _of_run(pid: int, timeout: int) -> "list[HostReport]":
    import msgspec

    from workers.diagnostics.report import HostReport
    from workers.supervisor.probes import SPARE_SECONDS

    with attached(pid, extra_seconds=timeout + SPARE_SECONDS) as (_, ask):
        return msgspec.convert(ask(f"examine {timeout}"), list[HostReport])


def _probe(name: str) -> object:
    import sys

    sys.path.insert(0, "")  # Modules are found in the current folder, as with `python -m`.
    if ":" in name:
        return resolve_name(name)()
    return f"imports {getattr(import_module(name), '__version__', '')}".strip()


def _describe(report: "HostReport", packages: set[str]) -> str:
    facts = ("python", "system", "cores", "memory", "disk", "devices")
    listed = [f"{name} {version}" for name, version in report.packages.items() if name in packages]
    if rest := len(report.packages) - len(listed):
        listed.append(f"and {rest} more (--all)")
    rows = [(name, getattr(report, name)) for name in facts]
    rows += [("packages", "\n".join(listed))] * bool(listed)
    rows += report.probes.items()
    width = max(len(name) for name, _ in rows)
    lines = [f"host {printable(report.host)}"]
    for name, finding in rows:
        text = printable_lines(str(finding)).replace("\n", "\n" + " " * (width + 4))
        lines.append(f"  {name:{width}}  {text}")
    return "\n".join(lines)
