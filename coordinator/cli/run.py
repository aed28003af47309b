"""`coordinator run SCRIPT`: the user's script, with a cluster and a place for its checkpoints."""

import os
import shlex
import signal
import socket
import sys
from functools import partial
from typing import TYPE_CHECKING

import click

from coordinator.api import arguments as checked
from coordinator.cli import options
from coordinator.cli.options import say
from coordinator.cli.scripts import run_script, script_argument, script_arguments
from coordinator.clusters.base import stand_ins
from coordinator.launch import Launch, exit_at_signal, launches
from workers.common.errors import CheckpointError
from workers.wire.transport.tcp import Address

if TYPE_CHECKING:
    from coordinator.clusters.lobby import Lobby
    from coordinator.launch.places import Places


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--listen",
    metavar="[HOST]:PORT",
    help="Train on the hosts that connect here. By default the workers are on this machine.",
)
@click.option("--checkpoints", metavar="URL", help="A bucket or a folder that outlasts this disk.")
@click.option(
    "--gpus-per-worker",
    type=float,
    metavar="N",
    help="Turn away hosts without GPUs, or with 0 train on CPUs. By default the first host to "
    "join decides.",
)
@click.option(
    "--threads-per-worker",
    type=click.IntRange(1),
    metavar="N",
    help="On CPUs the last bits follow this, so give it to two runs that must agree. By default "
    "a run keeps the share of the cores that it first has.",
)
@options.token_option
@options.tls_option
@script_argument
@script_arguments
def run(
    listen: str | None,
    checkpoints: str | None,
    gpus_per_worker: float | None,
    threads_per_worker: int | None,
    token_file: str | None,
    tls: str | None,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run SCRIPT as Python would, and resume its training from the newest whole checkpoint.

    A Trainer or a Coordinator that names no cluster uses this one. At Ctrl-C or SIGTERM it saves.
    Exits as the script does, or with 1 if the last checkpoint could not be uploaded.
    """
    # A container's first process would ignore a SIGTERM that it did not handle.
    signal.signal(signal.SIGTERM, exit_at_signal)
    os.register_at_fork(after_in_child=_leave_to_default)
    if listen is None and (token_file or tls):
        raise click.UsageError("--token-file and --tls are for hosts, so they need --listen")
    try:
        gpus = checked.gpus(gpus_per_worker)
        address = None if listen is None else Address.parse(listen)
        places = None if checkpoints is None else _places(checkpoints)
        lobby = address and _open_lobby(address, token_file, tls)
    except (ValueError, CheckpointError) as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(str(error).partition("] ")[2] or str(error)) from None
    launches.append(Launch(say, lobby is not None, gpus, places, threads_per_worker))
    status = run_script(script, arguments)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher may send it twice.
    if places is not None and not places.wait():
        say(f"the last checkpoint is only on this machine, and not in {places.location}")
        status = 1
    elif places is not None and not (places.taken or status):
        say(f"nothing was saved in {places.location}: the script ran no Trainer and no `steps`")
    elif status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        say("stopped by a signal. The same command resumes from the newest checkpoint, if any.")
    signal.signal(signal.SIGTERM, exit_at_signal)
    if lobby is not None:
        lobby.finish(has_failed=bool(status))
    sys.exit(status)


def _leave_to_default() -> None:
    """A fork of the script, such as a data loader's process, must still die of SIGTERM."""
    stand_ins.clear()
    if signal.getsignal(signal.SIGTERM) is exit_at_signal:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _places(url: str) -> "Places":
    from coordinator.launch.places import Places

    (places := Places(url, say)).check()
    return places


def _open_lobby(address: Address, token_file: str | None, tls: str | None) -> "Lobby":
    from coordinator.clusters.lobby import Lobby, LobbyHosts

    if own := options.own_token_file(token_file):
        options.make_token(own)
    lobby = Lobby(address, options.credentials_of(token_file, tls))
    stand_ins.append(partial(LobbyHosts, lobby))
    name = socket.gethostname() if address.is_everywhere else address.host
    command = ["coordinator", "worker", "--connect", str(Address(name, lobby.address.port))]
    command += ["--tls", tls] if tls else []
    give = f"copy {own} to its ~/.config/coordinator/token" if own else "give it the same token"
    say(f"listening on {lobby.address}. To add a machine, {give}, and there run:")
    click.echo(f"    {shlex.join(command)}", err=True)
    return lobby
