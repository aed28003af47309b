"""What a loop of `steps` has held is let go when the loop ends."""

import gc
import weakref

import pytest

import coordinator
from tests.steps.regression import micro_batch, setting
from tests.support import wait_until


def is_freed(reference):
    gc.collect()
    return reference() is None


@pytest.mark.parametrize("leaves_early", [False, True])
def test_a_loop_that_has_ended_keeps_no_handle_alive(c, leaves_early):
    model, data = setting(c)
    for _ in c.steps(micro_batch, model, data, accumulate=3, stop=2):
        if leaves_early:
            break
    references = weakref.ref(model), weakref.ref(data)
    del model, data
    wait_until(lambda: all(map(is_freed, references)))


@pytest.mark.parametrize("steps_taken", [1, 3], ids=["in the loop", "after the loop"])
def test_a_coordinator_that_has_run_steps_is_freed_once_it_is_closed(steps_taken):
    with coordinator.Coordinator(1) as c:
        loop = c.steps(micro_batch, *setting(c), accumulate=3, stop=2, max_staleness=1)
        for _ in range(steps_taken):
            next(loop, None)
    queue = weakref.ref(c._session.core._queue)
    del c, loop
    wait_until(lambda: is_freed(queue))
