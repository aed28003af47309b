"""Ray's tasks and actors. Ray is imported only once it has been told to stay on loopback."""

import functools
import os
import site
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests.benchmarks import closures
from tests.benchmarks.contestants.base import Contestant
from tests.benchmarks.stage import WORKERS


def _stay_on_loopback(home):
    assert "ray" not in sys.modules, "Ray reads these settings when it is imported"
    # Without this file Ray asks the cloud metadata addresses, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=home,
        RAY_TMPDIR=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        NO_GCE_CHECK="true",
    )


class RayTasks(Contestant):
    def __init__(self):
        # Its sockets go in here, and a socket's path must be short.
        self._home = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        _stay_on_loopback(self._home.name)
        import ray

        ray.init("local", num_cpus=WORKERS, resources={"seat": WORKERS}, include_dashboard=False)
        self._ray, self.result, self.gather = ray, ray.get, ray.get
        self.submitter = functools.cache(self.submitter)  # to declare a function twice is slow

    def submitter(self, fn):
        remote = self._ray.remote
        if fn is closures.step:
            # A task gives up its CPU in `ray.get`, and Ray would start a process for every step.
            remote = remote(resources={"seat": 1})
        return remote(fn).remote

    def warm_memory(self, array):
        # Ray frees late, so it would go on meeting fresh pages of its store for many seconds.
        submit, sent = self.submitter(closures.increment), [self._ray.put(array) for _ in range(6)]
        self.gather([submit(each) for each in sent])

    def shared(self, array):
        return nullcontext(self._ray.put(array))

    @contextmanager
    def server(self, floats):
        name = f"weights-{floats}"
        actor = self._ray.remote(closures.Weights).options(name=name, num_cpus=0).remote(floats)
        try:
            yield _Server(name)
        finally:
            self._ray.kill(actor)

    def stop(self, running, pid, asleep, queued):
        ray = self._ray
        ray.cancel(running, force=asleep)  # its interrupt does not end a sleep
        for handle in queued:
            ray.cancel(handle)
        ray.wait([running, *queued], num_returns=1 + len(queued), fetch_local=False)

    def close(self):
        self._ray.shutdown()
        self._home.cleanup()


class RayActors(RayTasks):
    """One actor for each worker, called in turn."""

    def __init__(self):
        super().__init__()
        names = ["increment", "call", "compute", "nap", "other_nap", "sum_row", "step", "pid"]
        methods = {name: _method(name) for name in [*names, "wait_at", "fail_at", "never_end"]}
        remote = self._ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)
        self._class = remote(type("Worker", (), methods))
        self._actors, self._turn = [self._class.remote() for _ in range(WORKERS)], 0

    def submitter(self, fn):
        def submit(*args):
            self._turn += 1
            return getattr(self._actors[self._turn % WORKERS], fn.__name__).remote(*args)

        return submit

    def uneven(self, calls):
        from ray.util import ActorPool

        def submit(actor, call):
            fn, *args = call
            return getattr(actor, fn.__name__).remote(*args)

        # The ordered `map` would hand out nothing more until the first call had ended.
        return sorted(ActorPool(self._actors).map_unordered(submit, calls))

    def stop(self, running, pid, asleep, queued):
        # A running method cannot be interrupted, and a kill is the quickest way to empty a queue.
        for actor in self._actors:
            self._ray.kill(actor)
        self._actors = [self._class.remote() for _ in range(WORKERS)]


def _method(name):
    return lambda self, *args: getattr(closures, name)(*args)


class _Server:
    """Each worker looks the actor up once. To pass its handle with every step is slower."""

    def __init__(self, name):
        import ray

        self._name, self._actor, self._get = name, ray.get_actor(name), ray.get

    def read(self):
        return self._get(self._actor.read.remote())

    def assign_add(self, delta):
        self._get(self._actor.assign_add.remote(delta))

    def __reduce__(self):
        return _find_server, (self._name,)


@functools.cache
def _find_server(name):
    return _Server(name)
