"""The signals that warn of shutdown. A scheduler or terminal often sends them to a whole job.

The script may respond with a last save. So servers must survive these signals, and so must their
parent processes. Workers hold nothing to save, and keep the default of ending at once.
"""

import os
import signal
from collections.abc import Callable, Iterable
from types import FrameType

from workers.common.machine import process_tree

LEAVE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)  # A remote host then leaves.
ALL = (*LEAVE, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_ALWAYS_HEARD = (signal.SIGTERM, signal.SIGINT)


def handle(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], object] | signal.Handlers
) -> None:
    """Set a handler. What the user has chosen to ignore, as with `nohup`, stays ignored."""
    for number in numbers:
        if number in _ALWAYS_HEARD or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def outlive() -> None:
    """Survive these signals. Use a handler, since programs we start would inherit `SIG_IGN`."""
    handle(ALL, _ignore)


def restore_defaults() -> None:
    """Undo `outlive` in a fork. A handler that the user's own code has set since then is kept."""
    handle([number for number in ALL if signal.getsignal(number) is _ignore], signal.SIG_DFL)


def fork_deaf(work: Callable[[], object]) -> None:
    """Do the work in a child that hears none of these signals, and dies with this process.

    A host cannot use a thread instead, since it must go on forking safely.
    """
    parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, ALL)
    if os.fork() == 0:
        try:
            process_tree.die_with(parent)
            work()
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ignore(*_: object) -> None:
    pass
