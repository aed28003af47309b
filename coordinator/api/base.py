"""What the two APIs have in common: their options, and every call that does not wait."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from coordinator.api import checks
from coordinator.api.handles import Dataset, PerWorker, Shared
from coordinator.api.modes import Mode
from coordinator.api.partial import PartialRun, open_run
from coordinator.api.session import Session
from coordinator.api.state import State
from coordinator.api.streams import Mapped
from coordinator.clusters.base import Cluster, random_id
from coordinator.clusters.local import LocalCluster
from coordinator.core.settings import Settings
from coordinator.core.statistics import Statistics
from coordinator.extras import require
from coordinator.observing.views import MetricsTarget, open_views
from coordinator.runtime.environments import EnvFunction
from workers.cancellation import CancellationManager
from workers.wire.messages import Configure
from workers.wire.serialization import Buffers, pack
from workers.worker.context import WorkerInfo

if TYPE_CHECKING:
    from coordinator.api.executor import Executor
    from coordinator.checkpoints.folder import Folder
    from coordinator.checkpoints.handle import Checkpoints
    from workers.worker.datasets import Shard

T = TypeVar("T")
Keywords = Mapping[str, Any] | None


class ScheduleOptions(TypedDict, total=False):
    timeout: float | None
    retries: int
    isolate: bool
    name: str | None


class BaseCoordinator:
    _mode: Mode

    def __init__(
        self,
        workers: int | None = None,
        *,
        servers: int = 1,
        cluster: Cluster | None = None,
        max_queued: int = 262_144,
        max_queued_bytes: int = 2**30,
        grace: float = 5.0,
        heartbeat_timeout: float = 10.0,
        start_timeout: float = 600.0,
        server_timeout: float = 60.0,
        server_grace: float = 120.0,
        setup: Callable[[WorkerInfo], object] | None = None,
        preload: Sequence[str] = (),
        env: Mapping[str, Any] | Callable[[WorkerInfo], Mapping[str, Any]] | None = None,
        seed: int | None = None,
        gpus_per_worker: float | None = None,
        async_backend: Literal["asyncio", "trio"] | None = None,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
        metrics: "MetricsTarget | None" = None,
        top: bool = True,
    ) -> None:
        """
        Args:
            workers: How many worker processes; by default one for each usable core. With 0,
                closures run on a thread of this process, where a debugger can reach them.
            servers: How many processes hosted objects spread over. Each starts on first use.
            cluster: Where the processes run; by default on this machine.
            max_queued, max_queued_bytes: `schedule` waits while this much is waiting to start.
            grace: How long a cancelled closure has to stop before its worker is killed.
            heartbeat_timeout: How long a process may be frozen, or a host silent.
            start_timeout: How long work may wait while no worker or server is ready.
            server_timeout: How long a server may take to confirm a cancel-all or a lost worker.
                It confirms between methods, so this must exceed the longest hosted method.
            server_grace: How long a remote host keeps its servers after SIGTERM, for a last save.
            setup: Called with the worker, once in each worker process, before any closure.
            preload: Modules to import once on each host, before workers are forked.
            env: Environment variables for the workers, or a function of the worker giving them.
            seed: Fixes `current().rng` and the seeds of dataset shards.
            gpus_per_worker: How many of its host's GPUs each worker sees. With a fraction,
                workers share one. By default each sees them all.
            async_backend: The loop for `async def` closures that name neither library.
            progress: Show a bar, in a terminal or a notebook.
            trace: Where to write a Chrome trace, for Perfetto or `coordinator timeline`.
            metrics: Serve Prometheus metrics on a loopback port or at "HOST:PORT", or add them
                to a registry of your own.
            top: Let `coordinator top`, run by the same user on this machine, attach.
        """
        if workers is not None:
            workers = checks.size("workers", workers)
        cluster, workers = _choose_cluster(cluster, workers)
        if setup is not None:
            checks.function("setup", setup)
        if async_backend not in (None, "asyncio", "trio"):
            raise ValueError(f"`async_backend` must be 'asyncio' or 'trio', not {async_backend!r}")
        modules = [preload] if isinstance(preload, str) else list(preload)
        if not all(isinstance(module, str) and module.isprintable() for module in modules):
            raise TypeError("`preload` takes the names of modules, such as ['torch']")
        settings = Settings(
            workers=workers,
            servers=checks.size("servers", servers, 1),
            max_queued=_limit("max_queued", max_queued),
            max_queued_bytes=_limit("max_queued_bytes", max_queued_bytes),
            grace=checks.seconds("grace", grace),
            heartbeat_timeout=_positive("heartbeat_timeout", heartbeat_timeout),
            start_timeout=_positive("start_timeout", start_timeout),
            server_timeout=_positive("server_timeout", server_timeout),
            setup=None if setup is None else pack(setup, Buffers.KEEP),
            has_env_function=callable(env),
            run=random_id(),
            seed=cluster._default_seed() if seed is None else checks.count("seed", seed) % 2**63,
            async_backend=async_backend or self._native_backend(),
            log_level=logging.root.level if logging.root.handlers else 0,
            is_traced=trace is not None,
        )
        fixed_env = {} if env is None or callable(env) else checks.environment(env)
        configure = Configure(
            modules,
            fixed_env,
            settings.grace,
            settings.heartbeat_timeout,
            workers or 0,
            _gpus(gpus_per_worker),
            checks.seconds("server_grace", server_grace),
        )
        with open_views(progress, trace, metrics, top) as hand_over:
            cluster._open(workers)
            self._session = Session(self._mode, settings, configure, cluster, _checked(env))
            hand_over(self._session)
        self._state = State(self._session)
        self._folders: dict[str, Folder] = {}
        self._start()

    @property
    def generation(self) -> int:
        """0 at first, and one more after each cancel-all."""
        return self._session.queue.generation

    @property
    def cancellation_manager(self) -> CancellationManager:
        """This generation's manager. A cancel-all cancels it and then installs a fresh one."""
        return self._session.queue.cancellation_manager

    def done(self) -> bool:
        """Whether nothing is queued, running or draining. Raises an unreported error."""
        return self._session.done()

    def statistics(self) -> Statistics:
        """A snapshot of the queue, the totals so far, and each worker and server."""
        return self._session.statistics()

    def resize(self, workers: int) -> None:
        """Start workers, or let the last ones go once they have finished what they are running."""
        self._session.resize(workers)

    def per_worker(
        self, make: Callable[[WorkerInfo], T], close: Callable[[T], object] | None = None
    ) -> PerWorker[T]:
        """Build `make(worker)` once in each worker. No error or cancel disturbs it.

        `close(value)` runs when the handle is dropped or the worker is let go.
        """
        return PerWorker(self._session, make, close)

    def dataset(
        self, make: "Callable[[Shard], Iterable[Any]]", *, shards: int, name: str | None = None
    ) -> Dataset:
        """Data in `shards` parts. `make(shard)` must give the same records for the same shard."""
        return self._state.dataset(make, shards, name)

    def checkpoints(
        self,
        path: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        storage_options: dict[str, Any] | None = None,
    ) -> "Checkpoints":
        """The checkpoints in a folder or at an fsspec URL. `keep=None` never deletes one."""
        from coordinator.checkpoints.folder import Folder
        from coordinator.checkpoints.handle import Checkpoints

        self._session.check_open()
        require("checkpoints", "`checkpoints`", "numpy", "safetensors")
        opened = Folder(path, keep, storage_options)
        folder = self._folders.setdefault(opened.location, opened)  # it holds this run's claim
        folder.keep = opened.keep
        if folder is opened:
            self._session.on_close.append(folder.close)
        return Checkpoints(self._session, self._state, folder)

    def executor(
        self, *, timeout: float | None = None, retries: int = 3, name: str | None = None
    ) -> "Executor":
        """A `concurrent.futures.Executor` whose calls are isolated closures with these options."""
        from coordinator.api.executor import Executor

        return Executor(self._session, checks.options(timeout, retries, isolate=True, name=name))

    def _mapped(
        self,
        fn: Callable[..., Any],
        iterable: Iterable[Any],
        args: tuple[Any, ...],
        ordered: bool,
        kwargs: Any,
        options: ScheduleOptions,
    ) -> Mapped:
        session, checked = self._session, checks.options(**options)
        session.check_open()
        checks.function("fn", fn)
        return Mapped(
            session,
            lambda item: session.prepare(fn, (item, *args), kwargs, checked),
            iter(iterable),
            ordered,
        )

    async def _partial_run(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        feeds: Iterable[str],
        fetches: Iterable[str],
        kwargs: Any,
        options: ScheduleOptions,
    ) -> PartialRun:
        if options.get("retries"):
            raise ValueError("a partial run is never retried; leave out `retries`")
        checked = checks.options(**{**options, "retries": 0})
        return await open_run(self._session, fn, args, kwargs, checked, feeds, fetches)

    async def _share(self, value: T) -> Shared[T]:
        shared: Shared[T] = Shared(self._session)
        await shared._set(value)
        return shared

    def _start(self) -> None:
        pass

    def _native_backend(self) -> str:
        return "asyncio"


def _choose_cluster(cluster: Cluster | None, workers: int | None) -> tuple[Cluster, int | None]:
    if cluster is None and workers == 0:
        from coordinator.clusters.in_process import InProcessCluster

        return InProcessCluster(), 1
    if cluster is None:
        cluster = LocalCluster()
    elif not isinstance(cluster, Cluster):
        raise TypeError(f"`cluster` must be one of this library's clusters, not {cluster!r}")
    return cluster, cluster._default_workers() if workers is None else workers


def _checked(env: object) -> EnvFunction | None:
    if not callable(env):
        return None
    return lambda index, restarts: checks.environment(env(WorkerInfo(index, restarts)))


def _limit(name: str, value: int) -> float:
    if checks.count(name, value):
        return value
    warnings.warn(f"{name}=0 leaves the queue unbounded", RuntimeWarning, stacklevel=3)
    return math.inf


def _positive(name: str, value: float) -> float:
    return checks.seconds(name, value, may_be_zero=False)


def _gpus(value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, int | float) or not (0 <= value < 1 or (value > 0 and value % 1 == 0)):
        raise ValueError(f"`gpus_per_worker` must be a whole number or below 1, not {value!r}")
    return float(value)
