import gc
import os
import signal

from tests.support import ready_workers, wait_until


def test_a_supervisor_keeps_nothing_of_the_workers_that_it_has_lost(start):
    c = start(1)

    def objects_after(kills):
        for _ in range(kills):
            lost = c.statistics().workers_lost
            os.kill(ready_workers(c, 1)[0].pid, signal.SIGKILL)
            wait_until(lambda lost=lost: c.statistics().workers_lost > lost)
        # A worker starts with all its supervisor's objects frozen.
        return c.schedule(gc.get_freeze_count).fetch()

    early = objects_after(3)
    assert objects_after(20) - early < 20
