"""`coordinator chaos SCRIPT`: the user's own script, on real workers that are killed and frozen."""

import math
import os
import random
import runpy
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    import psutil


def _seconds(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not 0 < value < math.inf:
        raise click.BadParameter("give a number of seconds above 0")
    return value


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option("--every", default=2.0, callback=_seconds, help="Mean seconds between faults.")
@click.option("--freeze-for", default=2.0, callback=_seconds, help="The longest freeze.")
@click.option("--only", type=click.Choice(["kill", "freeze"]), help="One kind of fault.")
@click.option("--seed", type=int, help="Repeats the pauses and the choices, though not the run.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def chaos(
    every: float,
    freeze_for: float,
    only: str | None,
    seed: int | None,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run SCRIPT as Python would, while killing and freezing its workers on this machine.

    Exits as the script does, or with 3 if it succeeded and no worker was hurt.
    """
    # In this process, so that its coordinators can say exactly which processes are their workers.
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    seed = random.SystemRandom().randrange(10**6) if seed is None else seed
    saboteur = _Saboteur(every, freeze_for, [only] if only else ["kill", "freeze"], seed)
    try:
        with saboteur:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (
            __name__,
            "runpy",
        ):
            frames = frames.tb_next
        # Click would reword some errors, so the traceback is printed here.
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    finally:
        done = saboteur.done
        _log(f"{done['kill']} killed and {done['freeze']} frozen, with --seed {seed}")
    if not done:
        _log("no worker was hurt, so this shows nothing. Try a smaller --every, or a longer run.")
        sys.exit(3)


class _Saboteur:
    """A thread that hurts the ready workers of every coordinator in this process."""

    def __init__(self, every: float, freeze_for: float, faults: list[str], seed: int) -> None:
        self.done: Counter[str] = Counter()
        self._every = every
        self._freeze_for = freeze_for
        self._faults = faults
        self._random = random.Random(seed)
        self._frozen: dict[psutil.Process, float] = {}  # The values say when each is to be resumed.
        self._must_stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="coordinator-chaos", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._must_stop.set()
        self._thread.join()

    def _run(self) -> None:
        strike_at = time.monotonic() + self._pause()
        while not self._must_stop.wait(min([strike_at, *self._frozen.values()]) - time.monotonic()):
            self._thaw(time.monotonic())
            if time.monotonic() >= strike_at:
                self._strike()
                strike_at = time.monotonic() + self._pause()
        self._thaw(math.inf)

    def _pause(self) -> float:
        # Not exponential, whose bursts would use up a closure's retries by chance.
        return min(self._every * self._random.uniform(0.5, 1.5), threading.TIMEOUT_MAX)

    def _strike(self) -> None:
        import psutil

        fault, seconds = self._random.choice(self._faults), self._random.random() * self._freeze_for
        victims = [each for each in _ready_workers() if each[1] not in self._frozen]
        if not victims:
            return
        index, process = victims[int(self._random.random() * len(victims))]
        with suppress(psutil.NoSuchProcess):
            if fault == "kill":
                process.kill()
                _log(f"killed worker {index} (pid {process.pid})")
            else:
                process.suspend()
                self._frozen[process] = time.monotonic() + seconds
                _log(f"froze worker {index} (pid {process.pid}) for {seconds:.2f} s")
            self.done[fault] += 1

    def _thaw(self, now: float) -> None:
        import psutil

        for process in [each for each, until in self._frozen.items() if until <= now]:
            del self._frozen[process]
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _ready_workers() -> "list[tuple[int, psutil.Process]]":
    """Only our descendants: the pid of a worker elsewhere may be a stranger's here."""
    import psutil

    from coordinator.runtime.loop import runtimes

    ours = {each.pid: each for each in psutil.Process().children(recursive=True)}
    try:
        workers = [w for each in list(runtimes) for w in each.read(each.core.statistics).workers]
    except RuntimeError:  # Another thread has opened a coordinator just now.
        return []
    here = socket.gethostname()
    ready = [each for each in workers if each.host == here and each.state in ("idle", "busy")]
    return [(each.index, ours[each.pid]) for each in ready if each.pid in ours]


def _log(text: str) -> None:
    click.echo(f"[chaos] {text}", err=True)
