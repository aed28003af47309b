"""The `coordinator` command. Each command imports what it needs when it runs."""

import click

from coordinator.cli.chaos import chaos
from coordinator.cli.checkpoints import checkpoints
from coordinator.cli.doctor import doctor
from coordinator.cli.hosts import server, worker
from coordinator.cli.run import run
from coordinator.cli.timeline import timeline
from coordinator.cli.top import top


@click.group(
    commands=[chaos, checkpoints, doctor, run, server, timeline, top, worker],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="closure-coordinator")
def main() -> None:
    """Run a training loop's steps on unreliable workers."""
