"""The `coordinator` command. Each command imports what it needs when it runs."""

import click

from coordinator.cli.checkpoints import checkpoints


@click.group(commands=[checkpoints])
@click.version_option(package_name="closure-coordinator")
def main() -> None:
    """Run a training loop's steps on unreliable workers."""
