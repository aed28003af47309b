"""A worker's life: it is started, builds resources, runs batches, and is stopped."""

import traceback
from contextlib import closing, suppress
from typing import Any, cast

from workers.common.machine import gpus
from workers.common.remote.handles import (
    DatasetDescription,
    PerWorkerDescription,
    SharedDescription,
    WorkerInfo,
    inside,
)
from workers.common.remote.hosted import HostedDescription
from workers.common.values.generators import seeded
from workers.process.arguments import SpawnArguments
from workers.process.inheritance import log_to_stderr
from workers.process.interrupts import InterruptGuard
from workers.wire.protocol.base import Failure, Forget, Stop
from workers.wire.protocol.worker import CloseShard, Install, Prepared, RunBatch, Start
from workers.wire.serialization import failures
from workers.wire.serialization.payloads import unpack
from workers.wire.transport.link import Link, LinkClosed
from workers.worker import resources
from workers.worker.attempts import Attempts
from workers.worker.batches import BatchRunner
from workers.worker.calls import Calls
from workers.worker.channel import ClosureChannel
from workers.worker.context import Context
from workers.worker.datasets import WorkerDataset
from workers.worker.link import CoordinatorLink
from workers.worker.micro_batches import MicroBatches
from workers.worker.resources import Broken, BuildFailed, Resource, SharedValue
from workers.worker.servers import ServerConnections
from workers.worker.waiting import Waiter


class Worker:
    """Builds the worker's parts, and passes each message from the coordinator to one of them."""

    def __init__(self, arguments: SpawnArguments) -> None:
        self._arguments = arguments
        self._attempts = Attempts(arguments.progress)
        self.guard = InterruptGuard(arguments.progress, self._attempts.pass_on_cancel)
        self._waiter = Waiter(self.guard, arguments.system)
        self._link = CoordinatorLink(arguments.coordinator_links()[0], arguments.system)
        self._supervisor = Link(arguments.to_supervisor)
        self._resources: dict[int, Resource] = {}
        self._broken: dict[int, Broken] = {}
        self._datasets: dict[int, WorkerDataset] = {}

    def serve(self) -> None:
        with inside(self), suppress(LinkClosed):
            start = self._link.next()
            assert isinstance(start, Start)
            if start.seed and self._arguments.is_own_process:
                gpus.allow_determinism()
            runner = self._assemble(start)
            seed = start.seed and f"{start.seed} worker {start.index} {start.restarts}"
            self._generators = seeded(seed)  # These serve `setup` and `per_worker` functions.
            with closing(self._servers):
                self._link.send(Prepared(self._set_up(start)))
                self._obey(runner)
                for handle in reversed(list(self._resources)):
                    self._forget(handle)

    def resolve(self, handle: int) -> Any:
        return self._resources[handle].get()

    def context(self) -> Context | None:
        if (attempt := self._attempts.owner()) is None:
            return None
        if attempt.context is None:
            guard, waiter, scratch = self.guard, self._waiter, self._arguments.scratch
            channel = ClosureChannel(attempt, self._link, guard, waiter)
            context = Context(
                attempt, self._info, channel, guard, waiter, scratch, self._micro_batches
            )
            attempt.context = attempt.context or context  # Another thread may have been quicker.
        return cast(Context, attempt.context)

    def disown(self) -> None:
        """For a closure's forked child, which must not use the worker's connections."""
        self._attempts.running()  # With an attempt to end, the runner notices the fork.
        self._servers.disown()

    def _assemble(self, start: Start) -> BatchRunner:
        arguments, link, attempts, guard = self._arguments, self._link, self._attempts, self.guard
        self._info = WorkerInfo(start.index, start.restarts)
        self._servers = servers = ServerConnections(
            start, arguments.id, link, attempts, guard, arguments.network, arguments.system
        )
        self._micro_batches = micro_batches = MicroBatches(arguments, attempts, servers, guard)
        is_seeded = start.seed is not None
        self._calls = Calls(attempts, servers, micro_batches, guard, self._waiter, is_seeded)
        return BatchRunner(start, arguments, link, attempts, guard, self._servers, micro_batches)

    def _set_up(self, start: Start) -> Failure | None:
        try:
            if start.setup is not None:
                with self._generators:
                    unpack(start.setup)(self._info)
        except BaseException as error:
            return self._capture(error, "`setup`")
        log_to_stderr(self._arguments.log_level)
        return None

    def _obey(self, runner: BatchRunner) -> None:
        while True:
            match self._link.next():
                case RunBatch() as batch:
                    if self._broken:
                        self._mend(batch.generation)
                    runner.run(batch)
                case Install() as install:
                    self._install(install, install.generation)
                    self._link.send(Prepared())
                case CloseShard(dataset, shard) if dataset in self._datasets:
                    self._datasets[dataset].close_shard(shard)
                case Forget(handle):
                    # The collector counts objects and not bytes, so a cycle could stay for long.
                    if self._forget(handle):
                        self._arguments.system.collect_garbage()
                case Stop():
                    return

    def _mend(self, generation: int) -> None:
        for handle, broken in list(self._broken.items()):
            if broken.is_due(generation):
                del self._broken[handle]
                self._install(broken.install, generation)

    def _install(self, install: Install, generation: int) -> None:
        handle = install.handle
        self._link.homes |= install.homes
        try:
            with self._generators:
                self._resources[handle] = self._build(handle, unpack(install.description))
            return
        except BuildFailed as error:
            failure = error.failure
        except BaseException as error:
            failure = self._capture(error, "building a value that the closure takes")
        self._broken[handle] = broken = Broken(install, failure, generation)
        self._resources[handle] = Resource(broken.get)

    def _build(self, handle: int, description: object) -> Resource:
        arguments, homes = self._arguments, self._link.homes
        match description:
            case HostedDescription(kind, parts, details):
                return Resource(
                    lambda: kind(self._calls.caller(), handle, parts, *details),
                    lambda: [homes.pop(part.handle) for part in parts],
                )
            case PerWorkerDescription():
                return resources.per_worker_value(description, self._info)
            case DatasetDescription():
                tools = self._attempts, self.guard, self._waiter, arguments.system, self._link
                dataset = self._datasets[handle] = WorkerDataset(handle, description, *tools)
                return Resource(dataset.get, dataset.close)
        assert isinstance(description, SharedDescription)
        return Resource(SharedValue(handle, self._supervisor, arguments.progress).get)

    def _forget(self, handle: int) -> bool:
        """Returns whether that may have left much garbage."""
        self._broken.pop(handle, None)
        self._datasets.pop(handle, None)
        resource = self._resources.pop(handle)
        try:
            resource.close()
        except Exception:
            traceback.print_exc()
        return resource.may_be_large

    def _capture(self, error: BaseException, where: str) -> Failure:
        return failures.capture(error, f"Raised in {where}, on worker {self._info.index}.")
