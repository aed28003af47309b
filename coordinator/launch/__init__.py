"""What `coordinator run` has set for the script that it runs in this process."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from coordinator.launch.places import Places


@dataclass
class Launch:
    say: Callable[[str], object]
    listens: bool
    gpus_per_worker: float | None
    places: "Places | None"  # It is None without --checkpoints.
    threads_per_worker: int | None = None
    trained_in: set[str] = field(default_factory=set)  # The `output_dir` of each finished Trainer.

    def signals(self) -> list[signal.Signals]:
        """Those at which to save. One that the script handles itself is left to it."""
        if threading.current_thread() is not threading.main_thread():
            return []
        plain = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: exit_at_signal}
        return [number for number in plain if signal.getsignal(number) is plain[number]]


def exit_at_signal(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)


launches: list[Launch] = []  # There is at most one.
os.register_at_fork(after_in_child=launches.clear)


def current_launch() -> Launch | None:
    return launches[0] if launches else None
