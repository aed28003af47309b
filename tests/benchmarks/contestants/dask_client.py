import os
import signal
import time
from contextlib import nullcontext
from functools import partial

from distributed import Client, LocalCluster

from tests.benchmarks import closures
from tests.benchmarks.contestants.base import Contestant
from tests.benchmarks.stage import WORKERS


class Dask(Contestant):
    def __init__(self):
        self._cluster = LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",  # or it looks up a route to a public address
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # it serves HTTP all the same
        )
        self._client = Client(self._cluster, direct_to_workers=True)
        self._doomed = None

    def submitter(self, fn):
        return partial(self._client.submit, fn, pure=False)  # no hashing, and no cached results

    def lambda_submitter(self):
        return partial(self._client.submit, pure=False)

    def gather(self, handles):
        return self._client.gather(handles)

    def large(self, array):
        return self._client.scatter(array, hash=False)

    def shared(self, array):
        return nullcontext(self._client.scatter(array, hash=False, broadcast=True))

    def server(self, floats):
        actor = self._client.submit(closures.Weights, floats, actor=True, pure=False).result()
        return nullcontext(_Server(actor))

    def catch_up(self):
        self.recover()
        futures, tasks = dict(self._client.futures), self._cluster.scheduler.tasks
        while any(each.status == "pending" and key not in tasks for key, each in futures.items()):
            time.sleep(0.01)

    def stop(self, running, pid, asleep, queued):
        # A running task cannot be interrupted, and `restart_workers` would wait 4 s for it.
        self.expect_death_of(pid)
        self._client.cancel([running, *queued])
        os.kill(pid, signal.SIGKILL)

    def expect_death_of(self, pid):
        self._doomed = self._address(pid)

    def recover(self):
        # Sooner, the closure would queue behind the survivor's. `wait_for_workers` polls slowly.
        scheduler = self._cluster.scheduler
        while self._doomed in scheduler.workers or len(scheduler.running) < WORKERS:
            time.sleep(0.002)

    def close(self):
        self._client.close()
        self._cluster.close()

    def _address(self, pid):
        return next(
            nanny.worker_address for nanny in self._cluster.workers.values() if nanny.pid == pid
        )


class _Server:
    def __init__(self, actor):
        self._actor = actor

    def read(self):
        return self._actor.read().result()

    def assign_add(self, delta):
        self._actor.assign_add(delta).result()
