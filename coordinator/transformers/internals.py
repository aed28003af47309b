"""The Trainer saves by itself, so it must tell the core what `checkpoints=` would have told it."""

from coordinator import Coordinator
from coordinator.api.base import session_of


def note_checkpoint(c: Coordinator, has_one: bool) -> None:
    """With a checkpoint to go back to, the run waits less long for replicas that have vanished."""
    runtime = session_of(c).runtime
    runtime.call_soon(runtime.core.note_callers_checkpoint, has_one)


def gives_gpus(c: Coordinator) -> bool:
    """Whether a GPU that a worker sees was given to it, and is not merely in its environment."""
    session = session_of(c)
    return session.hosts.assigns_gpus or bool(session.runtime.connections.configure.gpus_per_worker)


def threads_of(c: Coordinator) -> dict[str, int]:
    runtime = session_of(c).runtime
    return runtime.read(runtime.core.save_threads)


def keep_threads(c: Coordinator, saved: dict[str, int]) -> None:
    runtime = session_of(c).runtime
    runtime.call(runtime.core.load_threads, saved)
