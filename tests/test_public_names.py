"""Every name that a program can reach. Each is a promise to keep it, so none gets in by chance."""

import inspect
import re
import traceback

import numpy as np
import pytest

import coordinator
import coordinator.testing
from coordinator.testing.targets import Host, Process
from tests.support import ROOT

SHARED = """as_completed cancel_all cancellation_manager checkpoints dataset diagnostics done epoch
    executor fetch gang generation host join map partial_run per_worker reports resize schedule
    share statistics variable steps global_step state"""
FAULTS = "cut_off delay freeze heal kill reset"
MEMBERS = {
    "coordinator": """AsyncCoordinator AsyncRemoteValue CancellationManager CheckpointError
        ClosureCancelled ClosureTimeout Coordinator CoordinatorClosed CoordinatorError EndOfData
        Interrupted ListeningCluster RayCluster RemoteError RemoteValue SerializationError
        ServerLost WorkerCrashed WorkerStartError current idempotent open_coordinator read_only
        Async Checkpoint Checkpoints Context Dataset PartialRun PerWorker Records Shard Shared
        Statistics Variable WorkerInfo accumulated BackgroundSave Step State Pickler""",
    "Coordinator": f"{SHARED} close",
    "AsyncCoordinator": f"{SHARED} aclose",
    "RemoteValue": "cancel done fetch",
    "AsyncRemoteValue": "cancel done fetch",
    "Stream": "close",
    "CancellationManager": """deregister get_cancelable_function is_cancelled is_cancelling reason
        register start_cancel""",
    "CancelableFunction": "",
    "Statistics": """cancelled draining failed generation inflight queued queued_bytes retried
        scheduled servers succeeded workers workers_lost global_step replicas is_threatened""",
    "ProcessStatistics": "closure host index pid restarts state",
    "PerWorker": "",
    "Shared": "set",
    "Dataset": "epoch next_epoch",
    "Variable": "assign assign_add dtype gather read scatter_add shape",
    "Checkpoints": "list restore save",
    "BackgroundSave": "done fetch",
    "Step": "epoch finish number skipped values",
    "State": "",
    "Checkpoint": "label meta number path size step time",
    "PartialRun": "cancellation_manager close feed fetch",
    "Executor": "map shutdown submit",
    "HostReport": "cores devices disk host memory packages probes python system",
    "Context": """all_reduce attempt barrier broadcast cancellation give rank rendezvous report rng
        shield size step take temporaries worker""",
    "WorkerInfo": "index restarts",
    "Temporaries": "create destroy directory lookup lookup_or_create",
    "Records": "shard",
    "Shard": "count epoch index seed",
    "ListeningCluster": "address from_environment",
    "RayCluster": "",
    "SimulatedCluster": """add_host at chaos cut heal_network history hosts outage pause reached
        replicas seed server stall wall worker""",
    "Host": f"{FAULTS} evict fail_starts",
    "Process": f"{FAULTS} is_alive",
}


def members(*things):
    return {
        getattr(thing, "__name__", type(thing).__name__): {
            name for name in dir(thing) if not name.startswith("_")
        }
        for thing in things
    }


def members_inside(data):
    me = coordinator.current()
    return members(me, me.worker, me.temporaries, data, data.shard)


def test_programs_can_reach_these_names_and_no_others(start, tmp_path):
    c, manager = start(1), coordinator.CancellationManager()
    data, saves = c.dataset(lambda shard: [0], shards=1), c.checkpoints(tmp_path)
    found = c.schedule(members_inside, data).fetch()
    found |= members(coordinator, c, coordinator.AsyncCoordinator, c.executor(), c.map(abs, []))
    found |= members(coordinator.RemoteValue, coordinator.AsyncRemoteValue, *c.diagnostics())
    found |= members(data, saves, saves.save(), c.statistics(), *c.statistics().workers)
    found |= members(c.per_worker(id), c.state(), c.share(0), c.variable(np.zeros(1)), manager)
    found |= members(coordinator.ListeningCluster, coordinator.RayCluster, Host, Process)
    found |= members(coordinator.testing.SimulatedCluster(), c.partial_run(int, fetches="x"))
    found |= members(coordinator.BackgroundSave, coordinator.Step(1, 0, []))
    found["CancelableFunction"] = members(manager.get_cancelable_function(abs))["abs"]
    assert found == {kind: set(names.split()) for kind, names in MEMBERS.items()}


def test_the_manual_mentions_every_one():
    pages = " ".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    quoted = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    assert not set(" ".join(MEMBERS.values()).split()) - set(re.findall(r"\w+", quoted))


def test_a_traceback_names_an_error_as_a_program_catches_it(c):
    with pytest.raises(coordinator.EndOfData) as raised:
        c.schedule(next, iter(())).fetch()
    assert traceback.format_exception_only(raised.value)[0].startswith("coordinator.EndOfData: ")


def test_an_async_coordinator_is_only_made_by_open_coordinator():
    with pytest.raises(TypeError, match="async with open_coordinator"):
        coordinator.AsyncCoordinator(2)
    options = inspect.signature(coordinator.open_coordinator).parameters
    assert options == inspect.signature(coordinator.Coordinator).parameters


@pytest.mark.slow
def test_the_pytorch_module_has_these_names_and_no_others(torch):
    import coordinator.torch

    model = """call evaluate gradient_norm learning_rates load_state_dict local_steps state_dict
        step step_scheduler steps module"""
    arguments = """c module optimizer scheduler scheduler_per_step device name clip_norm nonfinite
        shards save_frozen buffers replicated wire_dtype optimizer_device deterministic settings
        reduction"""
    assert coordinator.torch.__all__ == ["Model", "host"]
    for kind in (coordinator.torch.Model, *coordinator.torch.Model.__subclasses__()):
        assert [*members(kind).values()] == [set(model.split())]
    assert [*inspect.signature(coordinator.torch.host).parameters] == arguments.split()
    manual = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")
    assert not {*model.split(), *arguments.split()} - set(re.findall(r"\w+", manual))
