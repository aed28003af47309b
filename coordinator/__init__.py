"""Run a training loop's steps on unreliable workers. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from coordinator import platform_check as platform_check

# isort: split
from coordinator.api.blocking import Coordinator
from coordinator.api.partial_runs import PartialRun
from coordinator.api.steps import Step
from coordinator.api.values import AsyncRemoteValue, RemoteValue
from coordinator.core import Statistics
from coordinator.state.handles import Dataset, PerWorker, Shared
from coordinator.state.script import State
from workers.common.errors import (
    CheckpointError,
    ClosureCancelled,
    ClosureTimeout,
    CoordinatorClosed,
    CoordinatorError,
    EndOfData,
    Interrupted,
    RemoteError,
    SerializationError,
    ServerLost,
    WorkerCrashed,
    WorkerStartError,
)
from workers.common.remote.handles import Shard, WorkerInfo
from workers.common.remote.methods import accumulated, idempotent, read_only
from workers.common.remote.variable import Variable
from workers.common.waiting.cancellation import CancellationManager
from workers.common.waiting.modes import Async
from workers.wire.serialization.payloads import Pickler
from workers.worker.context import Context, current
from workers.worker.datasets import Records

__all__ = [
    "Async",
    "AsyncCoordinator",
    "AsyncRemoteValue",
    "BackgroundSave",
    "CancellationManager",
    "Checkpoint",
    "CheckpointError",
    "Checkpoints",
    "ClosureCancelled",
    "ClosureTimeout",
    "Context",
    "Coordinator",
    "CoordinatorClosed",
    "CoordinatorError",
    "Dataset",
    "EndOfData",
    "Interrupted",
    "ListeningCluster",
    "PartialRun",
    "PerWorker",
    "Pickler",
    "RayCluster",
    "Records",
    "RemoteError",
    "RemoteValue",
    "SerializationError",
    "ServerLost",
    "Shard",
    "Shared",
    "State",
    "Statistics",
    "Step",
    "Variable",
    "WorkerCrashed",
    "WorkerInfo",
    "WorkerStartError",
    "accumulated",
    "current",
    "idempotent",
    "open_coordinator",
    "read_only",
]

# A traceback then names each error as a program would catch it.
for _member in map(globals().get, __all__):
    if isinstance(_member, type) and issubclass(_member, BaseException):
        _member.__module__ = __name__

if TYPE_CHECKING:
    from coordinator.api.awaiting import AsyncCoordinator, open_coordinator
    from coordinator.checkpoints.folder import Checkpoint
    from coordinator.checkpoints.handle import BackgroundSave, Checkpoints
    from coordinator.clusters.listening import ListeningCluster
    from coordinator.clusters.ray import RayCluster
else:
    # Workers import this package too, and need none of these.
    _LAZY = {
        "AsyncCoordinator": "api.awaiting",
        "BackgroundSave": "checkpoints.handle",
        "Checkpoint": "checkpoints.folder",
        "Checkpoints": "checkpoints.handle",
        "ListeningCluster": "clusters.listening",
        "RayCluster": "clusters.ray",
        "open_coordinator": "api.awaiting",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'coordinator' has no attribute {name!r}")
        return getattr(import_module(f"coordinator.{_LAZY[name]}"), name)

    def __dir__():
        return __all__
