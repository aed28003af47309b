"""What the blocking and async APIs share: their options, and every call that does not wait."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from coordinator import checks
from coordinator.api import arguments
from coordinator.api.partial_runs import PartialRun, open_partial_run
from coordinator.api.session import Session
from coordinator.api.signals import CaughtSignals
from coordinator.api.steps import Steps
from coordinator.api.streams import Mapped
from coordinator.clusters.base import Cluster, random_id
from coordinator.core import Settings, Statistics, StepPlan
from coordinator.extras import require
from coordinator.launch import current_launch, news
from coordinator.observing.views import MetricsTarget, open_views
from coordinator.runtime.loop import Runtime
from coordinator.runtime.modes import Blocking, Mode
from coordinator.scheduling.options import ScheduleOptions, check_options
from coordinator.state.handles import Dataset, PerWorker
from coordinator.state.script import State
from workers.common.remote.handles import Shard, WorkerInfo
from workers.common.waiting.cancellation import CancellationManager
from workers.common.waiting.modes import HasMode, M
from workers.process.inheritance import describe_this_process
from workers.wire.protocol.supervisor import Configure

if TYPE_CHECKING:
    from coordinator.api.executor import Executor
    from coordinator.checkpoints.handle import Checkpoints

T = TypeVar("T")
Keywords = Mapping[str, Any] | None


class BaseCoordinator(HasMode[M]):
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
        server_setup: Callable[[], object] | None = None,
        preload: Sequence[str] = (),
        env: Mapping[str, Any] | Callable[[WorkerInfo], Mapping[str, Any]] | None = None,
        seed: int | None = None,
        threads_per_worker: int | None = None,
        threads_per_server: int | None = None,
        gpus_per_worker: float | None = None,
        async_backend: Literal["asyncio", "trio"] | None = None,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
        metrics: "MetricsTarget | None" = None,
        top: bool = True,
    ) -> None:
        """
        Args:
            workers: How many worker processes; by default one for each usable core, and no more
                than fit the GPUs. With 0, closures run on a thread of this process, for a debugger.
            servers: How many processes hosted objects spread over. Each starts on first use.
            cluster: Where the processes run; by default on this machine.
            max_queued, max_queued_bytes: `schedule` waits while this much is waiting to start.
            grace: How long a cancelled closure has to stop before its worker is killed.
            heartbeat_timeout: How long a process may be frozen, or a host silent.
            start_timeout: How long work may wait while no worker, server or replica is ready.
            server_timeout: How long a server may take to confirm that it refuses the writes of
                cancelled closures or a lost worker. Keep it above the longest hosted method.
            server_grace: How long a remote host keeps its servers after SIGTERM, for a last save.
            setup: Called with the worker, once in each worker process, before any closure.
            server_setup: Called once in each server process, before any object is built there.
            preload: Modules to import once on each host, before workers are forked.
            env: Environment variables for the workers, or a function of the worker giving them.
            seed: Fixes `current().rng`, the seeds of dataset shards, and the global generators of
                `random`, NumPy and PyTorch wherever your code runs on a worker or a server. By
                default one is drawn, which seeds those generators only for training.
            threads_per_worker: The compute threads of each worker. By default a host's cores are
                shared among its workers, and a run keeps the share with which it first trains.
            threads_per_server: The same for servers. By default they run your methods and
                optimizers on as many as a worker has, and add up tensors on the host's spare cores.
            gpus_per_worker: How many of its host's GPUs each worker sees. With a fraction,
                workers share one. By default a cluster's hosts give each worker one, and workers on
                this machine see them all.
            async_backend: The loop for `async def` closures that mention neither asyncio nor trio.
            progress: Show a bar, in a terminal or a notebook.
            trace: Where to write a Chrome trace, for Perfetto or `coordinator timeline`.
            metrics: Serve Prometheus metrics on a loopback port or at "HOST:PORT", or add them
                to a registry of your own.
            top: Let `coordinator top`, run by the same user on this machine, attach.
        """
        if workers is not None:
            workers = checks.size("workers", workers)
        fixed_env = {} if env is None or callable(env) else checks.environment(env)
        launch, gpus = current_launch(), arguments.gpus(gpus_per_worker)
        if launch and cluster is None:
            gpus = launch.gpus_per_worker if gpus is None else gpus
            threads_per_worker = threads_per_worker or launch.threads_per_worker
            if launch.listens and workers:
                launch.say(f"the script asks for {workers} worker(s), so no more are used")
        hosts, workers = arguments.choose_hosts(cluster, workers, gpus, fixed_env)
        if async_backend not in (None, "asyncio", "trio"):
            raise ValueError(f"`async_backend` must be 'asyncio' or 'trio', not {async_backend!r}")
        modules = [preload] if isinstance(preload, str) else list(preload)
        if not all(isinstance(module, str) and module.isprintable() for module in modules):
            raise TypeError("`preload` takes the names of modules, such as ['torch']")
        settings = Settings(
            workers=workers,
            servers=checks.size("servers", servers, 1),
            max_queued=arguments.limit("max_queued", max_queued),
            max_queued_bytes=arguments.limit("max_queued_bytes", max_queued_bytes),
            grace=checks.seconds("grace", grace),
            heartbeat_timeout=arguments.positive("heartbeat_timeout", heartbeat_timeout),
            start_timeout=arguments.positive("start_timeout", start_timeout),
            host_timeout=hosts.host_timeout,
            server_timeout=arguments.positive("server_timeout", server_timeout),
            setup=arguments.packed("setup", setup),
            has_env_function=callable(env),
            run_id=random_id(),
            seed=hosts.default_seed() if seed is None else checks.count("seed", seed) % 2**63,
            # Threads would seed the script's own generators, which must be left alone.
            is_seeded=seed is not None,
            seeds_globals=seed is not None and not hosts.is_in_process,
            seeds_steps=not hosts.is_in_process,
            threads_per_worker=arguments.threads("threads_per_worker", threads_per_worker),
            threads_per_server=arguments.threads("threads_per_server", threads_per_server),
            async_backend=async_backend or self._native_backend(),
            is_one_machine=hosts.is_one_machine,
            is_traced=trace is not None,
        )
        configure = Configure(
            modules,
            fixed_env,
            settings.grace,
            settings.heartbeat_timeout,
            workers or 0,
            gpus,
            checks.seconds("server_grace", server_grace),
            settings.threads_per_worker,
            arguments.packed("server_setup", server_setup),
            describe_this_process(hosts.is_one_machine),
            threads_per_server=settings.threads_per_server,
        )
        with ExitStack() as opened:
            views = open_views(opened, progress, trace, metrics, top)
            hosts.open(workers)
            has_own_thread = isinstance(self._mode, Blocking)
            runtime = Runtime(
                settings, configure, hosts.driver, arguments.env_function(env), has_own_thread
            )
            self._session = Session(runtime, self._mode, hosts)
            self._closures = self._session.closures
            has_own_gpus = gpus is not None or callable(env) or hosts.assigns_gpus or workers == 1
            self._session.shares_every_gpu = not has_own_gpus
            self._session.has_fixed_threads = threads_per_worker is not None
            if launch:
                runtime.observers.append(partial(news.tell, launch.say, hosts.is_one_machine))
            for view in views:
                view.attach(runtime)
            self._session.on_close.push(opened.pop_all())
        self._start()

    @property
    def generation(self) -> int:
        """0 at first, and one more each time an error or the user cancels all closures."""
        return self._session.core.generation

    @property
    def global_step(self) -> int:
        """How many steps have been applied. A restore brings back the checkpoint's count."""
        return self._session.core.global_step

    @property
    def cancellation_manager(self) -> CancellationManager:
        """The current generation's manager. Cancelling all closures cancels and replaces it."""
        return self._session.runtime.manager

    def done(self) -> bool:
        """Whether no closure is queued, running or stopping. Raises a pending error, if any."""
        return self._closures.done()

    def statistics(self) -> Statistics:
        """A snapshot of the queue, the totals so far, and each worker and server."""
        return self._session.runtime.read(self._session.core.statistics)

    def resize(self, workers: int) -> None:
        """Start workers, or let the last ones go once they have finished what they are running."""
        self._session.resize(workers)

    def per_worker(
        self, make: Callable[[WorkerInfo], T], close: Callable[[T], object] | None = None
    ) -> PerWorker[T]:
        """Build `make(worker)` once in each worker. The value survives errors and cancels.

        `close(value)` runs when the handle is dropped or the worker is let go.
        """
        return PerWorker(self._session.resources, make, close)

    def dataset(
        self,
        make: Callable[[Shard], Iterable[Any]],
        *,
        shards: int,
        name: str | None = None,
        trust_state: bool = False,
    ) -> Dataset:
        """Data in `shards` parts. `make(shard)` must give the same records for the same shard.

        When a shard moves to another worker, the records already taken are read again and skipped.
        With `trust_state`, `load_state_dict` restores the position instead, which loses records if
        the saved state leaves out a buffer.
        """
        return self._session.hosting.dataset(make, shards, name, trust_state)

    def state(self, name: str | None = None, /, **values: Any) -> State:
        """Values of the script's own, as attributes, which checkpoints save and restore.

        So a resumed loop, or one that has gone back, finds them as that step's body left them.
        """
        return self._session.hosting.state(name, values)

    def checkpoints(
        self,
        path: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        storage_options: dict[str, Any] | None = None,
    ) -> "Checkpoints[M]":
        """The checkpoints in a folder or at an fsspec URL. `keep=None` never deletes one."""
        from coordinator.checkpoints.folder import Folder
        from coordinator.checkpoints.handle import Checkpoints

        session = self._session
        session.waits.check_open()
        require("checkpoints", "`checkpoints`", "numpy")
        folder = session.adopt_folder(Folder(path, keep, storage_options))
        return Checkpoints(session.waits, session.packer, session.checkpointer, folder)

    def executor(
        self, *, timeout: float | None = None, retries: int = 3, name: str | None = None
    ) -> "Executor":
        """A `concurrent.futures.Executor` whose calls are isolated closures with these options."""
        from coordinator.api.executor import Executor
        from coordinator.api.futures import Futures

        options = check_options(timeout, retries, isolate=True, name=name)
        return Executor(Futures(self._closures, options))

    def _steps(
        self,
        plan: Callable[[], StepPlan],
        checkpoints: object,
        save_seconds: float,
        save_on: object,
    ) -> Steps:
        session, saves = self._session, None
        if checkpoints is False:
            checkpoints = None
        elif launch := current_launch():
            from coordinator.api.launched import saving_under

            checkpoints, save_on = saving_under(launch, session, checkpoints, save_on)
        signals = CaughtSignals(save_on)
        seconds = checks.seconds("save_seconds", save_seconds)
        session.waits.check_open()
        before = session.save_left_loop
        if checkpoints is not None:
            from coordinator.checkpoints.automatic import AutomaticSaves
            from coordinator.checkpoints.handle import folder_of

            folder = folder_of(checkpoints, session.checkpointer)
            saves = AutomaticSaves(session.closures, session.checkpointer, folder, seconds)
            before = partial(before, unless_in=folder)
        elif signals.numbers:
            raise ValueError("`save_on` needs `checkpoints`, or there would be nowhere to save")
        steps = Steps(session.closures, plan(), saves, signals, before, session.show_witnesses)
        session.replace_steps(steps)
        return steps

    def _mapped(
        self,
        fn: Callable[..., Any],
        iterable: Iterable[Any],
        args: tuple[Any, ...],
        ordered: bool,
        kwargs: Any,
        options: ScheduleOptions,
    ) -> Mapped:
        closures, checked = self._closures, check_options(**options)
        closures.waits.check_open()
        checks.function("fn", fn)
        return Mapped(
            closures,
            lambda item: closures.prepare(fn, (item, *args), kwargs, checked),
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
    ) -> PartialRun[M]:
        if options.get("retries"):
            raise ValueError("a partial run is never retried; leave out `retries`")
        checked = check_options(**{**options, "retries": 0})
        prepare = partial(self._closures.prepare_without_dataset, fn, args, kwargs, checked)
        return await open_partial_run(self._closures, self._session.packer, prepare, feeds, fetches)

    def _start(self) -> None:
        pass

    def _native_backend(self) -> str:
        return "asyncio"


def session_of(coordinator: BaseCoordinator[Any]) -> Session:
    """Give this library's own integrations, such as joblib's, a coordinator's internals."""
    return coordinator._session  # noqa: SLF001
