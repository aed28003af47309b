"""`coordinator chaos SCRIPT`: the user's own script, on real workers that are killed and frozen."""

import math
import os
import random
import sys
from functools import partial

import click

from coordinator.cli.scripts import run_script, script_argument, script_arguments


def _seconds(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not 0 < value < math.inf:
        raise click.BadParameter("give a number of seconds above 0")
    return value


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option("--every", default=2.0, callback=_seconds, help="Mean seconds between faults.")
@click.option("--freeze-for", default=2.0, callback=_seconds, help="The longest freeze.")
@click.option("--only", type=click.Choice(["kill", "freeze"]), help="One kind of fault.")
@click.option(
    "--hosts",
    type=click.IntRange(2),
    help="Spread the workers over this many hosts on this machine, and hurt whole hosts.",
)
@click.option("--seed", type=int, help="Repeats the pauses and the choices, though not the run.")
@click.option(
    "--compare",
    is_flag=True,
    help="Run it calmly and then under faults, each in an empty folder, and compare the weights.",
)
# These two are how --compare starts each of its runs.
@click.option("--journal", hidden=True)
@click.option("--calm", is_flag=True, hidden=True)
@script_argument
@script_arguments
def chaos(
    every: float,
    freeze_for: float,
    only: str | None,
    hosts: int | None,
    seed: int | None,
    compare: bool,
    journal: str | None,
    calm: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run SCRIPT as Python would, while killing and freezing its workers on this machine.

    With --hosts, a killed host soon joins again, empty. Hosts that have the only copy of some
    object are spared, and a script that names its own cluster keeps it.

    Exits as the script does, or with 3 if it succeeded and nothing was hurt. With --compare, it
    exits with 4 if the weights differ.
    """
    from coordinator.api.witnesses import witnesses
    from coordinator.cli import comparison
    from coordinator.cli.saboteur import Saboteur, log

    if compare:
        given = {
            "every": every,
            "freeze-for": freeze_for,
            "only": only,
            "hosts": hosts,
            "seed": seed,
        }
        options = [f"--{name}={value}" for name, value in given.items() if value is not None]
        sys.exit(comparison.compare(options, [os.path.abspath(script), *arguments]))
    if journal is not None:
        witnesses.append(partial(comparison.write, journal))
    seed = random.SystemRandom().randrange(10**6) if seed is None else seed
    saboteur = Saboteur(
        math.inf if calm else every, freeze_for, [only] if only else ["kill", "freeze"], seed, hosts
    )
    with saboteur:
        status = run_script(script, arguments)
    done = saboteur.done
    if not calm:
        log(f"{done['kill']} killed and {done['freeze']} frozen, with --seed {seed}")
    if status:
        sys.exit(status)
    if not (done or calm):
        victim = "host" if hosts else "worker"
        log(f"no {victim} was hurt, so this shows nothing. Try a smaller --every, or a longer run.")
        sys.exit(3)
