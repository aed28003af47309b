"""A round trip through one of Ray's compiled graphs, which bypass its scheduler."""

from tests.benchmarks import closures, heat, workloads
from tests.benchmarks.contestants.ray_core import RayTasks
from tests.benchmarks.trials import Trial


class Graph(Trial):
    def __init__(self):
        self._tasks = RayTasks()
        import ray
        from ray.dag import InputNode

        @ray.remote
        class Worker:
            def increment(self, number):
                return closures.increment(number)

        self._actor, self.result = Worker.remote(), ray.get
        with InputNode() as given:
            self._graph = self._actor.increment.bind(given).experimental_compile()

    def submitter(self, _):
        return self._graph.execute

    def measure(self, workload, is_quick):
        samples = workloads.round_trip(self)
        warm_up, counted = heat.EFFORTS["quick" if is_quick else "full"]
        heat.take(samples, *warm_up)
        return heat.take(samples, *counted)

    def close(self):
        self._graph.teardown()
        self._tasks.close()
