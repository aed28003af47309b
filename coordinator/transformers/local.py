"""The workers of a trainer that was given no coordinator: this machine's, or `coordinator run`'s.

They outlast a call, so that `evaluate` after `train` finds them running. They stop when their
trainer is dropped, when another trainer starts its own, or when the program ends.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from coordinator import Coordinator
from coordinator.launch import current_launch
from coordinator.transformers.pickling import is_installed

CPU_WORKERS = 4


class _Idle(NamedTuple):
    owner: "weakref.ref[Any]"
    options: dict[str, Any]
    c: Coordinator


_idle: list[_Idle] = []  # There is at most one.


@contextmanager
def coordinator_of(trainer: Any, threads: int | None = None) -> Iterator[Coordinator]:
    """`threads` is how many each worker had in the run that is being resumed."""
    if trainer.coordinator is not None:
        yield trainer.coordinator
        return
    options = _options(trainer.args, threads)
    if _idle and _idle[0].owner() is trainer and _idle[0].options == options:
        c = _idle.pop().c
    else:
        stop_idle()
        c = Coordinator(**options, preload=_modules(trainer))
    try:
        yield c
    except BaseException:
        c.close()
        raise
    stop_idle()
    _idle.append(_Idle(weakref.ref(trainer, lambda _: _close_soon(c)), options, c))


def stop_idle() -> None:
    while _idle:
        _idle.pop().c.close()


def _close_soon(c: Coordinator) -> None:
    """The collector may run in a thread that holds the coordinator's lock."""
    if threading.main_thread().is_alive():  # At the program's end, a coordinator closes itself.
        threading.Thread(target=c.close).start()


def is_on_hosts(trainer: Any) -> bool:
    launch = current_launch()
    return trainer.coordinator is not None or bool(launch and launch.listens)


def _options(args: Any, threads: int | None) -> dict[str, Any]:
    launch = current_launch()
    if launch and (launch.listens or launch.gpus_per_worker is not None):
        return {"gpus_per_worker": 0 if args.use_cpu else None, "seed": args.seed}
    threads = (launch and launch.threads_per_worker) or threads
    cores, gpus = len(os.sched_getaffinity(0)), 0 if args.use_cpu else torch.cuda.device_count()
    workers = gpus or min(CPU_WORKERS, cores, args.gradient_accumulation_steps)
    return {
        "workers": workers,
        "gpus_per_worker": 1 if gpus else None,
        "threads_per_worker": threads or max(cores // workers, 1),
        "seed": args.seed,
    }


def _modules(trainer: Any) -> list[str]:
    classes = *type(trainer).__mro__, *map(type, trainer.model.modules())
    return [
        __name__,
        *sorted({each.__module__ for each in classes if is_installed(each.__module__)}),
    ]
