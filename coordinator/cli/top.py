"""`coordinator top [PID]`."""

import json
import shlex
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from coordinator.observing.text import printable, printable_lines

if TYPE_CHECKING:
    from coordinator.observing.admin_socket import Found

ANSWER_SECONDS = 15.0
MAX_ANSWER_BYTES = 2**26


@click.command()
@click.argument("pid", type=click.IntRange(1), required=False)
@click.option("--stack", type=click.IntRange(0, 10**9), metavar="N", help="Print worker N's stack.")
@click.option("--once", is_flag=True, help="Print one screen and end, as when not in a terminal.")
@click.option("--interval", type=click.FloatRange(0.05, 3600), default=1.0, help="In seconds (1).")
@click.option("--nth", type=click.IntRange(1), help="Which of PID's coordinators; else the newest.")
def top(pid: int | None, stack: int | None, once: bool, interval: float, nth: int | None) -> None:
    """Watch a running coordinator. PID is needed only if you have several on this machine."""
    with attached(pid, nth) as (pid, ask):
        if stack is None:
            _watch(ask, _title(pid), once, interval)
        else:
            _print_stack(ask, stack)


@contextmanager
def attached(
    pid: int | None, nth: int | None = None, extra_seconds: float = 0
) -> Iterator[tuple[int, Callable[[str], Any]]]:
    """Yields the process's id, and a function that asks its coordinator a question."""
    if sys.platform != "linux":
        raise click.ClickException("attaching to a coordinator works only on Linux")
    found = _choose(pid, nth)
    try:
        with found.connect() as sock:
            sock.settimeout(ANSWER_SECONDS + extra_seconds)
            yield found.pid, partial(_ask, sock)
    except BrokenPipeError:
        raise  # Our own output was closed, which click deals with.
    except TimeoutError:
        raise click.ClickException(
            f"process {found.pid} does not answer: it is paused, or its event loop is blocked"
        ) from None
    except OSError as error:
        raise click.ClickException(f"cannot attach to process {found.pid}: {error}") from None


def _choose(pid: int | None, nth: int | None) -> "Found":
    import psutil

    from coordinator.observing.admin_socket import find

    runs = {each: found for each in ([pid] if pid else psutil.pids()) if (found := find(each))}
    if not runs:
        raise click.ClickException(
            f"no coordinator is open {f'in process {pid}' if pid else 'on this machine'}. "
            "It must be your own, and not have `top=False`."
        )
    if len(runs) > 1:
        choices = "".join(f"\n  {printable(_title(each))}" for each in runs)
        raise click.ClickException(f"several are running; give one's PID:{choices}")
    [found] = runs.values()
    if nth is not None and nth > len(found):
        raise click.ClickException(f"process {found[0].pid} has only {len(found)} open")
    return found[-1 if nth is None else nth - 1]


def _title(pid: int) -> str:
    import psutil

    with suppress(psutil.Error):
        return f"{pid}: {shlex.join(psutil.Process(pid).cmdline())}"
    return str(pid)


def _ask(sock: socket.socket, request: str) -> Any:
    with suppress(BrokenPipeError):  # The missing answer is reported below.
        sock.sendall(f"{request}\n".encode())
    with sock.makefile("rb") as answers:
        answer = answers.readline(MAX_ANSWER_BYTES)
    if not answer.endswith(b"\n"):
        raise ConnectionResetError("it has closed, or has too many viewers")
    return json.loads(answer)


def _watch(ask: Callable[[str], Any], title: str, once: bool, interval: float) -> None:
    import msgspec
    from rich.console import Console
    from rich.live import Live

    from coordinator.observing.screen import Screen
    from coordinator.observing.top import Status

    def update(after: float) -> None:
        time.sleep(after)
        screen.update(msgspec.convert(ask("status"), Status))

    console, screen = Console(), Screen(title)
    update(0)
    has_closed = False
    try:
        if once or not console.is_interactive:
            update(interval)  # A rate needs two samples.
        else:
            with Live(screen, console=console, auto_refresh=False, screen=True) as live:
                while True:
                    live.refresh()
                    update(interval)
    except ConnectionError:
        has_closed = True
    except KeyboardInterrupt:
        pass
    console.print(screen)
    if has_closed:
        click.echo("The coordinator has closed.")


def _print_stack(ask: Callable[[str], Any], index: int) -> None:
    workers = {worker["index"]: worker for worker in ask("status")["statistics"]["workers"]}
    if (worker := workers.get(index)) is None:
        known = ", ".join(map(str, workers)) or "none"
        raise click.ClickException(f"there is no worker {index}. The workers are: {known}")
    who = printable(f"worker {index} (pid {worker['pid']} on {worker['host']})")
    if not (stack := ask(f"stack {index}")):
        raise click.ClickException(f"{who} did not answer: it is frozen, or has just ended")
    doing = worker["state"] if worker["closure"] is None else f"running {worker['closure']!r}"
    click.echo(printable_lines(f"{who} is {doing}\n{stack.rstrip()}"))
