"""Everything that will happen in a simulated cluster, in the order of trio's virtual clock."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio
import trio.testing
from trio._core import _run as trio_scheduler

MAX_BUSY_TURNS = 64  # After this many turns of trio, time passes even though a task keeps polling.
# The timeline rests now and then, or `wait_all_tasks_blocked` would never return.
REST_EVERY_SECONDS, REST_SECONDS = 0.25, 1e-6

_is_in_use = trio.lowlevel.RunVar("is_in_use", False)


class Timeline:
    """Events run only while no trio task can, so a test that is awake sees a still world.

    Sleeping in trio from each event to the next would be most of a run's cost. So the timeline
    moves the clock itself, as far as the next deadline of any task.
    """

    def __init__(self, seed: int) -> None:
        clock = trio.lowlevel.current_clock() if trio.lowlevel.in_trio_run() else None
        is_virtual = isinstance(clock, trio.testing.MockClock) and not clock.rate
        if not (is_virtual and getattr(clock, "autojump_threshold", None) == 0):
            raise RuntimeError(
                "a simulated cluster needs `open_coordinator` and trio's virtual clock. Have the "
                "test take `autojump_clock`, or give trio.run a MockClock(autojump_threshold=0)."
            )
        assert isinstance(clock, trio.testing.MockClock)
        self.random = random.Random(seed)
        self._clock = clock
        self._now = clock.current_time()
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._tasks = _Tasks()
        self._is_running = False
        self._rest_at = self._now + REST_EVERY_SECONDS

    def now(self) -> float:
        if not self._is_running:
            self._now = max(self._now, self._clock.current_time())
        return self._now

    def at(self, when: float, event: Callable[[], object]) -> None:
        if when != math.inf:
            heapq.heappush(self._events, (when, next(self._order), event))

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        self.at(self.now() + seconds, event)

    async def run_until(self, is_ready: Callable[[], object], deadline: float) -> None:
        tasks, busy_turns = self._tasks, 0
        while True:
            if self.now() >= self._rest_at:
                await trio.sleep(REST_SECONDS)
                self._rest_at = self.now() + REST_EVERY_SECONDS
            horizon = tasks.next_deadline()
            if not tasks.runnable:
                self._run(min(horizon, deadline), lambda: tasks.runnable or is_ready())
            elif (busy_turns := busy_turns + 1) > MAX_BUSY_TURNS:
                self._run(min(horizon, deadline), is_ready)
            if tasks.runnable or self._now >= horizon:
                await trio.lowlevel.checkpoint()
            if is_ready() or self.now() >= deadline:
                return

    def run_for(self, seconds: float) -> None:
        """Let time pass while no trio task runs."""
        self._run(self.now() + seconds, lambda: False)

    def clear(self) -> None:
        self._events.clear()

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Take over the clock, and have the seed decide which runnable task goes first.

        Trio has no public way to do the second; pytest-trio sets the same two for Hypothesis.
        """
        if _is_in_use.get():
            raise RuntimeError("a simulated cluster is in use already; close its coordinator first")
        _is_in_use.set(True)
        scheduler = vars(trio_scheduler)
        before = {name: scheduler[name] for name in ("_r", "_ALLOW_DETERMINISTIC_SCHEDULING")}
        seeded = random.Random(self.random.getrandbits(64))
        scheduler.update(_r=seeded, _ALLOW_DETERMINISTIC_SCHEDULING=True)
        trio.lowlevel.add_instrument(self._tasks)
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(self._tasks)
            self._tasks = _Tasks()
            scheduler.update(before)
            _is_in_use.set(False)

    def _run(self, horizon: float, must_stop: Callable[[], object]) -> None:
        events = self._events
        self._is_running = True
        try:
            while not must_stop():
                if not events or events[0][0] >= horizon:
                    self._move_to(horizon)
                    return
                when, _, event = heapq.heappop(events)
                if when > self._now:
                    self._move_to(when)
                event()
        finally:
            self._is_running = False

    def _move_to(self, when: float) -> None:
        self._now = max(self._now, when)
        self._clock.jump(max(self._now - self._clock.current_time(), 0))


class _Tasks(trio.abc.Instrument):
    """Trio's statistics leave out the runnable tasks of the batch that it is in the middle of."""

    def __init__(self) -> None:
        self.runnable: set[trio.lowlevel.Task] = set()
        self._next_deadline: float | None = None

    def next_deadline(self) -> float:
        if self._next_deadline is None:
            seconds = trio.lowlevel.current_statistics().seconds_to_next_deadline
            self._next_deadline = trio.current_time() + seconds
        return self._next_deadline

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        self.runnable.add(task)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self.runnable.discard(task)
        self._next_deadline = None
