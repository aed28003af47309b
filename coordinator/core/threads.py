"""How many compute threads a run's workers and servers have.

The last bits of a sum follow that number. By default a host shares its cores among its workers, so
hosts would differ, and so would a resumed run. So a run keeps the first share that it trains with,
gives it to every host, and saves it in its checkpoints. `threads_per_worker` and its like stand.
"""

from collections.abc import Iterable, Mapping

from coordinator.core.records import Host
from coordinator.core.settings import Settings


class Threads:
    """Each count is 0 until it is fixed."""

    def __init__(self, settings: Settings) -> None:
        self.worker = settings.threads_per_worker or 0
        self.server = settings.threads_per_server or settings.threads_per_worker or 0
        self.is_training = False  # Until then, a worker's threads follow the number of workers.
        self._is_chosen = {"worker": bool(self.worker), "server": bool(self.server)}
        # An `env` function may give each worker a count of its own.
        self._leaves_workers = bool(self.worker) or settings.has_env_function

    def for_worker(self, host: Host, workers: int) -> int:
        """The count that a worker must be told, or 0."""
        if self._leaves_workers:
            return 0
        if self.is_training and not self.worker:
            self.worker = _share(host, workers)
        return self.worker

    def fix_for_servers(self, hosts: Iterable[Host], workers: int) -> None:
        self.server = self.server or min(_share(each, workers) for each in hosts)

    def save(self) -> dict[str, int]:
        return {"worker": self.worker, "server": self.server}

    def load(self, saved: Mapping[str, int], hosts: Iterable[Host]) -> None:
        if any(each.offer.threads for each in hosts):  # The user has set `OMP_NUM_THREADS`.
            return
        if not self._is_chosen["worker"]:
            self.worker = saved.get("worker") or self.worker
        if not self._is_chosen["server"]:
            self.server = saved.get("server") or self.server


def _share(host: Host, workers: int) -> int:
    offer = host.offer
    return offer.threads or max(1, offer.cores // max(1, offer.workers or workers))
