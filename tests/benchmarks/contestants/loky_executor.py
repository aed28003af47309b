from concurrent.futures import wait
from functools import partial

import loky

from tests.benchmarks import closures
from tests.benchmarks.contestants.base import Contestant
from tests.benchmarks.stage import WORKERS


class Loky(Contestant):
    retries = False

    def __init__(self):
        self._renew()

    def submitter(self, fn):
        return partial(self._executor.submit, fn)

    def lambda_submitter(self):
        return self._executor.submit

    def stop(self, running, pid, asleep, queued):
        self._executor.shutdown(kill_workers=True)
        self._renew()

    def expect_death_of(self, pid):
        self._witness = self._executor.submit(closures.pid)

    def recover(self):
        wait([self._witness])  # one death breaks the executor, and fails all that it holds
        self._renew()

    def close(self):
        self._executor.shutdown(kill_workers=True)

    def _renew(self):
        self._executor = loky.get_reusable_executor(WORKERS)
