"""`coordinator worker` and `coordinator server`: this machine joins a run as a host."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from coordinator.cli.options import credentials_of, say, tls_option, token_option
from workers.common.machine.hashing import HASH_SEED, with_hash_seed
from workers.wire.transport.tcp import Address

_OPTIONS = [
    click.option(
        "--connect",
        metavar="HOST:PORT",
        help="The coordinator. By default COORDINATOR_ADDRESS, TF_CONFIG or Slurm says where.",
    ),
    click.option("--spec", metavar="FILE", help="A file in TF_CONFIG's form, to go by instead."),
    token_option,
    tls_option,
    click.option(
        "--port",
        type=click.IntRange(1, 65535),
        help="The one port at which other hosts reach this one. By default its servers each take "
        "a free one.",
    ),
    click.option(
        "--advertise",
        metavar="HOST[:PORT]",
        help="Where other hosts reach this one. By default that is the address from which it "
        "reaches the coordinator.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0),
        default=600,
        show_default=True,
        metavar="SECONDS",
        help="How long to keep calling a coordinator that cannot be reached.",
    ),
    click.option(
        "--ready-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Exists while this host is part of a run, for a readiness probe.",
    ),
    click.option(
        "--until-success",
        is_flag=True,
        help="For a launcher that takes exit code 0 as finished: call again if the script fails, "
        "and exit with 143 after SIGTERM.",
    ),
    click.option(
        "--stay",
        is_flag=True,
        help="Call again whenever a run ends, as between the trials of a sweep. Exit with 0 once "
        "no run has come for --timeout.",
    ),
    click.option(
        "--cloud-notice",
        type=click.Choice(["aws", "gcp", "azure"], case_sensitive=False),
        help="Ask this cloud's metadata service for its warning of a preemption, and treat that "
        "as SIGTERM.",
    ),
    # For a launcher: its names for this host and its machine, and its own pid, to die with.
    click.option("--label", default="", hidden=True),
    click.option("--machine", hidden=True),
    click.option("--parent", type=int, hidden=True),
]


def _host_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.option(
    "--workers",
    type=click.IntRange(1),
    show_default="one for each GPU, or with none one for each usable core",
    help="How many workers this host can hold.",
)
@click.option(
    "--servers/--no-servers",
    default=None,
    help="Whether servers may run here too. They may, unless the spec has a `ps` job.",
)
@_host_options
def worker(workers: int | None, servers: bool | None, **options: Any) -> None:
    """Run closures for a coordinator until its run ends. SIGTERM drains this host."""
    _serve("worker", workers, servers, **options)


@click.command()
@_host_options
def server(**options: Any) -> None:
    """Keep a coordinator's hosted objects and variables until its run ends."""
    _serve("ps", 0, True, **options)


def _serve(
    job: str,
    workers: int | None,
    takes_servers: bool | None,
    *,
    connect: str | None,
    spec: str | None,
    token_file: str | None,
    tls: str | None,
    parent: int | None,
    cloud_notice: str | None,
    port: int | None,
    advertise: str | None,
    **options: Any,
) -> None:
    is_the_command = sys.argv[1:2] in (["worker"], ["server"])  # And not a call from a program.
    if is_the_command and not os.environ.get(HASH_SEED):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], with_hash_seed(os.environ))

    from coordinator.clusters.spec import Spec, find_spec
    from workers.common.machine import process_tree
    from workers.supervisor.doorway import Doorway
    from workers.supervisor.remote import CannotServe, Host
    from workers.wire.transport.credentials import TOKEN

    if parent is not None:
        process_tree.die_with(parent)
    try:
        found = Spec(Address.parse(connect), "--connect") if connect else find_spec(spec)
        found.check_task(job)
        credentials = credentials_of(token_file, tls)
        advertised = None if advertise is None else _advertised(advertise, port)
        if cloud_notice:
            from workers.supervisor import clouds

            options["watch_cloud"] = partial(clouds.watch, clouds.reach(cloud_notice), say)
    except (TypeError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if not found.coordinator.host:
        remedy = "Start it with `srun`" if found.source == "Slurm" else "Write HOST:PORT"
        raise click.ClickException(f"{found.source} does not name a host to call. {remedy}.")
    os.environ.pop(TOKEN, None)  # Closures may log their environment, or pass it on.
    if takes_servers is None:
        takes_servers = "ps" not in found.jobs
    if port or advertised:
        try:
            options["doorway"] = Doorway(port or 0, advertised)
        except OSError as error:
            problem = f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
            raise click.ClickException(f"{problem}. Give each host a free --port.") from None
    try:
        Host(found.coordinator, credentials, workers, takes_servers, log=say, **options).serve()
    except CannotServe as error:
        raise click.ClickException(str(error)) from None


def _advertised(text: str, port: int | None) -> Address:
    """Its port is 0 unless the text names one."""
    for whole in (text, f"{text.strip()}:0", f"[{text.strip()}]:0"):
        with suppress(ValueError):
            address = Address.parse(whole)
            break
    else:
        raise ValueError(f"--advertise takes HOST or HOST:PORT, as in 203.0.113.5, not {text!r}")
    if address.is_everywhere:
        raise ValueError(f"--advertise needs an address that other hosts can dial, not {text!r}")
    if address.port and not port:
        raise ValueError(f"--advertise names port {address.port}. Say with --port where it leads.")
    return address
