"""Ctrl-C may land on any line of any public call, and the coordinator stays usable."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest

import coordinator
from tests.support import PATIENCE, ROOT, Tally, fail

# Python warns when the interrupt lands in a finalizer, or before a coroutine has been started.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)

OUR_CODE = (str(ROOT / "coordinator"), str(ROOT / "workers"))


class CtrlC:
    """Raises KeyboardInterrupt on this thread, at the first line of ours that is not in `done`."""

    def __init__(self, done):
        self.place = None
        self._done = done

    def __enter__(self):
        gc.disable()  # Python ignores an exception in a finalizer.
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(None)
        gc.enable()

    def _on_call(self, frame, event, argument):
        code = frame.f_code
        if code.co_name == "__del__":
            sys.settrace(None)
        return self._on_line if code.co_filename.startswith(OUR_CODE) else None

    def _on_line(self, frame, event, argument):
        # The same line in another caller is another case, but another turn of a loop is not.
        place = frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno
        if event == "line" and place not in self._done:
            self._done.add(place)
            self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt
        return self._on_line


def interrupt(done, call, *args):
    """Run this on a thread for the purpose: raising from a tracer can spoil `sys.exc_info`."""
    with suppress(KeyboardInterrupt), CtrlC(done) as ctrl_c:
        call(*args)
    return ctrl_c.place


def echo():
    me = coordinator.current()
    me.give("y", me.take("x"))


def use_partial_run(c, _):
    with c.partial_run(echo, feeds=["x"], fetches=["y"]) as run:
        run.feed(x=1)
        run.fetch("y")


def use_executor(c, _):
    with c.executor() as executor:
        futures = [executor.submit(abs, -n) for n in range(3)]
        futures[-1].cancel()
        futures[0].running()
        futures[0].result()


def use_manager(c, _):
    manager = coordinator.CancellationManager(c.cancellation_manager)
    manager.deregister(manager.register(int))
    c.schedule(manager.get_cancelable_function(time.sleep), 999)
    manager.start_cancel()


def meet_an_error(report):
    def call(c, _):
        with suppress(ValueError):
            report(c, c.schedule(fail))

    return call


def poll_until_done(c, _):
    while not c.done():
        pass


def take_two_steps(c, kept):
    def micro_batch(total, data):
        total.assign_add(next(data))

    total, data = kept.total, kept.ones
    assert total.read() == 2 * c.global_step
    list(c.steps(micro_batch, total, data, accumulate=2, stop=c.global_step + 2))


CALLS = {
    "schedule": lambda c, _: [c.schedule(abs, -1), c.schedule(lambda a: a, np.zeros(2**16))],
    "fetch": lambda c, _: (c.schedule(abs, -1).fetch(60), c.fetch({0: [c.schedule(int)]})),
    "a full queue": lambda c, _: [c.schedule(time.sleep, 0.001) for _ in range(8)],
    "join": lambda c, _: (c.schedule(time.sleep, 0.001), c.join()),
    "an error in join": meet_an_error(lambda c, _: c.join()),
    "an error in fetch": meet_an_error(lambda _, value: value.fetch()),
    "an error in done": meet_an_error(poll_until_done),
    "map": lambda c, _: (list(c.map(abs, range(3))), list(c.map(abs, range(3), ordered=False))),
    "as_completed": lambda c, _: list(c.as_completed([c.schedule(int), c.schedule(int)])),
    "cancel": lambda c, _: c.schedule(time.sleep, 0.01).cancel(),
    "cancel_all": lambda c, _: (c.cancel_all(), c.cancellation_manager.start_cancel()),
    "a manager": use_manager,
    "resize and statistics": lambda c, _: (c.resize(2), c.statistics(), c.generation),
    "share": lambda c, _: c.share(1).set(2),
    "per_worker": lambda c, _: c.per_worker(id),
    "host": lambda c, _: c.host(Tally).add(),
    "variable": lambda c, _: c.variable(np.zeros(4), shards=2).assign_add(1),
    "dataset": lambda c, _: c.dataset(lambda shard: [0], shards=1).next_epoch(),
    "epoch": lambda c, kept: c.epoch(next, kept.data),
    "gang": lambda c, _: c.fetch(c.gang(2, int)),
    "partial_run": use_partial_run,
    "reports": lambda c, _: list(c.reports([c.schedule(lambda: coordinator.current().report(1))])),
    "executor": use_executor,
    "save": lambda c, kept: (kept.saves.save(), kept.saves.list()),
    "restore": lambda c, kept: kept.saves.restore(),
    "a background save": lambda c, kept: kept.saves.save(background=True).fetch(),
    "steps": take_two_steps,
    "checkpoints": lambda c, kept: c.checkpoints(kept.folder),
    "diagnostics": lambda c, _: c.diagnostics(timeout=1),
}
QUICK = ("schedule", "cancel_all")


def on_another_thread(work):
    """A lock that the interrupted thread has kept would let that thread through."""
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(work()), daemon=True)
    thread.start()
    thread.join(PATIENCE / 2)
    return outcome


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CALLS]
)
def test_a_call_can_be_interrupted_at_each_of_its_lines(name, tmp_path):
    def carry_on():
        if name == "a manager":
            c.cancel_all()  # The manager that would have stopped its closure is out of reach.
        with suppress(ValueError):
            assert c.join()
        return c.schedule(lambda tally: tally.read(), kept.tally).fetch()

    with coordinator.Coordinator(2, max_queued=4) as c, ThreadPoolExecutor(1) as user:
        kept = SimpleNamespace(tally=c.host(Tally), folder=tmp_path, saves=c.checkpoints(tmp_path))
        kept.data = c.dataset(lambda shard: [0], shards=2)
        kept.total, kept.ones = c.variable(0), c.dataset(lambda shard: [1] * 3, shards=2)
        kept.saves.save()
        CALLS[name](c, kept)  # A first call also imports and fills caches.
        done = set()
        while True:
            if (place := user.submit(interrupt, done, CALLS[name], c, kept).result()) is None:
                break
            assert on_another_thread(carry_on) == [0], place
        assert len(done) > 10
        gc.collect()
        kept.saves.save()
        kept.saves.restore()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_leaving_the_block_can_be_interrupted_at_each_of_its_lines():
    done = set()
    while True:
        with closing(coordinator.Coordinator(0)) as c, ThreadPoolExecutor(1) as user:
            place = user.submit(interrupt, done, c.__exit__, None).result()
            assert on_another_thread(c.close) == [None], place
        if place is None:
            break
    assert len(done) > 10
