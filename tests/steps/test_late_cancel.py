"""A cancel that comes while a step is being applied does not lose that step's results."""

import threading

import coordinator


class Gated:
    def __init__(self, applying, may_end):
        self.applying, self.may_end = applying, may_end

    @coordinator.accumulated
    def add(self, _):
        self.applying.set()
        self.may_end.wait()


def micro_batch(gated):
    gated.add(1.0)
    return "result"


def test_a_wait_that_is_cancelled_too_late_gives_the_step(c, flag):
    applying, may_end, manager = flag(), flag(), coordinator.CancellationManager()

    def cancel():
        applying.wait()
        manager.start_cancel()
        may_end.set()

    loop = c.steps(micro_batch, c.host(Gated, applying, may_end))
    (thread := threading.Thread(target=cancel)).start()
    assert manager.get_cancelable_function(next)(loop).values == ["result"]
    thread.join()
    assert next(loop).number == 2
