"""The workers that exist: which of them are idle, and how each gets ready, retires or is killed."""

from collections import OrderedDict
from functools import partial
from logging import WARNING

from coordinator.core.effects import Effects, Topic
from coordinator.core.records import Worker
from coordinator.core.settings import Settings
from coordinator.core.timers import Timers
from workers.wire.protocol.base import Failure, Message, Stop
from workers.wire.protocol.supervisor import Kill
from workers.wire.protocol.worker import Start

DYING_SECONDS = 0.5  # A worker whose connection has broken gets this long to die by itself.


class Fleet:
    """Owns the live workers. Which workers should exist, and where, is for `Staffing` to decide.

    A *retiring* worker finishes its batch and is then told to stop. A *doomed* one is stopping,
    killed or disconnected, and is sent nothing more.
    """

    def __init__(self, effects: Effects, timers: Timers, settings: Settings) -> None:
        self.workers: dict[int, Worker] = {}
        self.idle: OrderedDict[int, Worker] = OrderedDict()  # The last one finished most recently.
        self.suspects: list[
            Worker
        ] = []  # Their hosts have come under suspicion since the last turn.
        self.planned = 0  # How many workers there should be, as `Staffing` last found.
        self._effects = effects
        self._timers = timers
        self._settings = settings

    @property
    def usable(self) -> int:
        """How many workers are not benched."""
        return sum(not each.is_benched for each in self.workers.values())

    def connected(self, worker: Worker) -> None:
        settings, seat = self._settings, worker.seat
        worker.is_connected = True
        start = Start(
            settings.run_id,
            seat.index,
            seat.restarts,
            settings.setup,
            settings.async_backend,
            settings.server_timeout,
            is_traced=settings.is_traced,
            seed=str(settings.seed) if settings.seeds_globals else None,
            cut_seconds=settings.cut_seconds,
        )
        self._effects.send(worker.id, start)

    def send(self, worker: Worker, message: Message, *, prepares: bool = False) -> None:
        """With `prepares`, the worker gets no closure until it has answered with `Prepared`."""
        if worker.is_connected and not worker.is_doomed:
            self._effects.send(worker.id, message)
            if prepares:
                worker.preparing += 1
                self.idle.pop(worker.id, None)

    def broadcast(self, message: Message, *, prepares: bool = False) -> None:
        for worker in self.workers.values():
            self.send(worker, message, prepares=prepares)

    def prepared(self, worker: Worker, failure: Failure | None) -> None:
        self._effects.changed.append(Topic.FLEET)
        if failure is not None:  # Only `setup` fails here. A handle's error waits for a closure.
            worker.start_failure = failure
            self.kill(worker, "failed in `setup`")
        if worker.start_failure is not None:
            return
        worker.preparing -= 1
        if not worker.preparing:
            worker.seat.failed_starts, worker.seat.has_given_up = 0, False
            if not worker.was_ready:
                worker.was_ready = True
                self._effects.log(
                    "worker_ready", **worker.describe(), restarts=worker.seat.restarts
                )
            self.release(worker)

    def release(self, worker: Worker) -> None:
        """If the worker has nothing left to do, make it idle or let it go."""
        if worker.is_busy or worker.is_doomed:
            return
        if worker.is_retiring:
            self.send(worker, Stop())
            worker.is_doomed = True
            self.kill_after(worker, self._settings.grace)
        elif not (worker.preparing or worker.is_benched or worker.host.is_suspected):
            self.idle[worker.id] = worker

    def retire(self, worker: Worker) -> None:
        worker.is_retiring = True
        self.idle.pop(worker.id, None)
        if worker.was_ready:
            self.release(worker)
        else:
            self.kill(worker, "was no longer needed")

    def disconnected(self, worker: Worker) -> None:
        """Most likely the worker is dying, and killing it at once would hide the cause."""
        if not (worker.is_retiring and worker.is_doomed):  # One that is stopping keeps its grace.
            self.kill_after(worker, DYING_SECONDS)
        worker.is_doomed, worker.is_connected = True, False
        self.idle.pop(worker.id, None)

    def kill(self, worker: Worker, cause: str) -> None:
        worker.is_doomed = True
        worker.kill_timer.stop()
        self.idle.pop(worker.id, None)
        self._effects.send(worker.host.id, Kill(worker.id, cause))

    def kill_after(self, worker: Worker, seconds: float) -> None:
        worker.kill_timer.stop()
        worker.kill_timer = self._timers.after(seconds, partial(self._kill_overdue, worker))

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        self.idle.pop(worker.id, None)
        worker.kill_timer.stop()
        worker.timeout_timer.stop()
        self._effects.hang_up(worker.id)

    def _kill_overdue(self, worker: Worker) -> None:
        if worker.is_connected or worker.is_retiring:
            worker.outstayed_grace = True
            self._effects.log("worker_killed", WARNING, **worker.describe())
            self.kill(worker, f"was killed for not stopping in {self._settings.grace:g} s")
        else:
            self.kill(worker, "was killed because its connection broke")
