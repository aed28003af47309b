"""One open coordinator's parts: how they are put together, started and closed."""

import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

from coordinator import checks
from coordinator.api.steps import Steps
from coordinator.api.witnesses import Sighting, digests_of, risks_of, witnesses
from coordinator.clusters.base import HostProvider
from coordinator.core import StepPlan, Topic
from coordinator.runtime.loop import Runtime
from coordinator.runtime.modes import Mode
from coordinator.runtime.waiting import Waits
from coordinator.scheduling.closures import Closures
from coordinator.scheduling.packing import Packer
from coordinator.state.calls import ServerCalls
from coordinator.state.handles import Shared
from coordinator.state.hosting import Hosting
from coordinator.state.names import SHARED, Entry, Names
from coordinator.state.resources import WorkerResources
from workers.common.errors import CoordinatorError

if TYPE_CHECKING:
    from coordinator.checkpoints.checkpointer import Checkpointer
    from coordinator.checkpoints.folder import Folder


class Session:
    """Owns a coordinator's parts. Other objects get only the parts they need, never the session."""

    def __init__(self, runtime: Runtime, mode: Mode, hosts: HostProvider) -> None:
        self.runtime = runtime
        self.core = runtime.core
        self.waits = Waits(runtime, mode)
        self.packer = Packer()
        self.closures = Closures(self.waits, self.packer)
        self.resources = WorkerResources(self.waits, self.packer)
        self.calls = ServerCalls(self.waits, self.packer)
        self.names = Names(self._is_in_body)
        self.hosting = Hosting(self.resources, self.calls, self.names)
        self.on_close = ExitStack()
        self.shares_every_gpu = False  # Whether several workers may all see the same GPUs.
        self.has_fixed_threads = False
        self.launched_folders: dict[str, Folder] = {}  # By the folders that they stand in for.
        self.hosts = hosts
        self._steps: weakref.ref[Steps] | None = None
        self._folders: dict[str, Folder] = {}

    @cached_property
    def checkpointer(self) -> "Checkpointer":
        from coordinator.checkpoints.checkpointer import Checkpointer

        return Checkpointer(self.closures, self.names)

    def replace_steps(self, steps: Steps | None) -> None:
        """Make `steps` the current training loop, and close the previous loop if it is open."""
        if self._steps is not None and (before := self._steps()) is not None:
            before.give_way()
        self._steps = None if steps is None else weakref.ref(steps)

    async def save_left_loop(self, unless_in: "Folder | None" = None) -> None:
        if self._can_save():
            await self.checkpointer.write_kept(unless_in)

    async def finish_saves(self) -> None:
        if self._can_save():
            await self.checkpointer.finish_saves()

    async def show_witnesses(self, plan: StepPlan | None = None) -> None:
        if witnesses and not self.core.needs_restore:
            settings, digests = self.core.settings, await digests_of(self.names, self.calls)
            risks = risks_of(plan, settings.seeds_globals, self.has_fixed_threads)
            for witness in witnesses:
                witness(Sighting(settings.run_id, plan and self.core.global_step, digests, risks))

    def _can_save(self) -> bool:
        return bool(self._folders) and not (self.core.is_closed or self.runtime.is_forked)

    def _is_in_body(self) -> bool:
        steps = None if self._steps is None else self._steps()
        return steps is not None and steps.is_open

    async def serve(self, started: Callable[[], object] = lambda: None) -> None:
        with self.on_close:
            await self.runtime.run(self.hosts.serve, self.hosts.close, started)

    async def started(self) -> None:
        if self.hosts.starts_at_once:
            core = self.core
            await self.waits.until(
                lambda: core.error or core.is_launched(), Topic.FLEET, Topic.PHASE
            )
            if not core.worker_count:
                await self.waits.calm()

    async def wait_for_worker_thread(self) -> None:
        """With `workers=0`, let the worker finish its building, which uses our random generators.

        A running closure only gets a warning, since it may itself be waiting for the script.
        """
        if not self.hosts.is_in_process:
            return
        core = self.core
        in_time = await self.waits.until(
            lambda: core.is_closed or not core.is_any_worker_starting(),
            Topic.FLEET,
            Topic.PHASE,
            timeout=core.settings.start_timeout,
        )
        if core.inflight or not in_time:
            warnings.warn(
                "a module is being hosted while a closure, `setup` or a `per_worker` function is "
                "still running. With `workers=0` they share the script's random generators, so "
                "the first weights, and the numbers that the script draws next, may vary from run "
                "to run. Host the module once that work has ended, or use `workers=1`.",
                RuntimeWarning,
                stacklevel=1,
            )

    def resize(self, workers: int) -> None:
        workers = checks.size("workers", workers)
        self.waits.check_open()
        self.hosts.resize(workers)
        self.runtime.send(self.core.resize, workers)

    def adopt_folder(self, opened: "Folder") -> "Folder":
        """Reuse the `Folder` already open at this location, to share its lock but not `keep`."""
        if (folder := self._folders.get(opened.location)) is None:
            self.on_close.callback(opened.close)
            folder = self._folders.setdefault(opened.location, opened)
        return folder.keeping(opened.keep)

    async def share(self, value: Any) -> Shared[Any, Any]:
        async def build(entry: Entry | None) -> Shared[Any, Any]:
            return Shared(self.resources, entry, self.names.is_in_body)

        is_passing = self._is_in_body()
        shared = await (
            build(None) if is_passing else self.names.create(SHARED, None, SHARED, build)
        )
        if inspect.isawaitable(setting := shared.set(value)):
            await setting
        return shared

    async def leave(self) -> None:
        """End the user's `with` block normally: wait for all work, and raise a pending error."""
        if not (self.core.is_closed or self.runtime.is_forked):
            self.replace_steps(None)
            self.runtime.send(self.core.close_partial_runs)
            try:
                await self.closures.join()
            except Exception:
                await self.leave_after_error()
                raise
            await self.save_left_loop()
            await self.finish_saves()
            await self.show_witnesses()

    async def leave_after_error(self) -> None:
        """Let a background save finish. Its failure only warns, so as not to hide the error."""
        self.replace_steps(None)
        try:
            await self.finish_saves()
        except CoordinatorError as error:
            warnings.warn(f"a save in the background failed: {error}", RuntimeWarning, stacklevel=1)

    async def save_before_closing(self) -> None:
        """An exception that is on its way may have left the state unfit to resume from."""
        if self._can_save() and sys.exception() is None and not self.runtime.has_script_failed:
            try:
                await self.checkpointer.write_last()
            except (CoordinatorError, RuntimeError) as error:  # At exit, a thread may not start.
                warnings.warn(f"the loop's last save failed: {error}", RuntimeWarning, stacklevel=1)

    def note_ending(self, error: BaseException | None) -> None:
        """Record whether the script failed. `error` is what ended its `with` block, if any."""
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.runtime.has_script_failed = True

    def start_closing(self) -> None:
        self.runtime.call_soon(self.core.close)
