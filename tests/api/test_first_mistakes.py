"""What a newcomer writes by habit either works, or is told what to write instead."""

import gc
import importlib
import os
import sys
from bdb import BdbQuit
from collections import deque
from functools import partial

import numpy as np
import pytest

import coordinator
from coordinator import SerializationError
from coordinator.testing import SimulatedCluster
from tests.samples import Journal
from tests.support import PATIENCE, run_script, script


def test_each_mistake_is_given_its_remedy(start, tmp_path):
    c = start(0)
    journal, weights, saves = c.host(Journal), c.variable(np.ones(2)), c.checkpoints(tmp_path)
    cancelable = coordinator.CancellationManager().get_cancelable_function(abs)
    for call, kind, text in [
        (lambda: setattr(journal, "entries", [1]), AttributeError, "Add a method that sets it"),
        (lambda: journal.ad(1), AttributeError, r"no public method 'ad', only \['add'"),
        (lambda: np.ones(2) @ weights, TypeError, r"call `read\(\)`"),
        (lambda: c.schedule(abs, args=(1,)), TypeError, "arguments follow the function"),
        (lambda: c.schedule(lambda: saves.save()), SerializationError, "as do its checkpoints"),
        (lambda: c.schedule(partial(cancelable, 1)), SerializationError, "the outermost"),
        (lambda: c.dataset([1, 2], shards=2), TypeError, "lambda shard: rows"),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_fetch_takes_any_usual_collection_of_handles(start):
    c = start(0)
    named = {"a": c.schedule(abs, -1)}
    for handles in (named.values(), {*named.values()}, deque(named.values()), iter(named.values())):
        assert c.fetch(handles) == [1]
    assert c.fetch({}.values()) == []
    assert c.fetch([named.items(), {"no handle"}]) == [[("a", 1)], {"no handle"}]


@pytest.mark.anyio
async def test_a_forgotten_await_is_named():
    async def forgetful(journal):
        return journal.add(1)

    async with coordinator.open_coordinator(1) as c:
        with pytest.raises(TypeError, match=r"schedule\(\) has not been awaited"):
            await c.fetch([unawaited := c.schedule(int)])
        unawaited.close()
        journal = await c.host(Journal, name="log")
        with pytest.raises(SerializationError, match=r"log\.add\(\) has not been awaited"):
            await c.fetch(await c.schedule(forgetful, journal))
        with pytest.warns(RuntimeWarning, match=r"'log\.add' was never awaited"):
            journal.add(2)
            gc.collect()


@pytest.mark.slow
def test_ipython_shows_an_uncaught_error_with_its_remote_frames(tmp_path):
    pytest.importorskip("IPython")
    source = """
        import json, coordinator
        from IPython.core.interactiveshell import InteractiveShell
        with coordinator.Coordinator(1) as c:
            shell = InteractiveShell.instance(user_ns={"value": c.schedule(json.loads, "{")})
            shell.run_cell("value.fetch()")
    """
    shown = run_script(tmp_path, source, env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    assert "JSONDecodeError" in shown and "raw_decode" in shown


def test_a_breakpoint_on_a_worker_points_to_running_without_workers(start):
    def debugged():
        breakpoint()
        return 1

    with pytest.raises(BdbQuit, match="workers=0"):
        start(1, env={"PYTHONBREAKPOINT": "pdb.set_trace"}).schedule(debugged).fetch()


@pytest.mark.parametrize(
    ("ending", "warning"),
    [
        ("c.schedule(time.sleep, 999)", "ended with 1 closure(s) unfinished"),
        ("v = c.schedule(divmod, 1, 0)\nwhile not v.done(): pass", "unreported ZeroDivisionError"),
        ("c.schedule(int).fetch()", None),
    ],
)
def test_work_that_the_end_of_the_program_loses_is_warned_of(tmp_path, ending, warning):
    source = f"import time, coordinator\nc = coordinator.Coordinator(1)\n{ending}"
    with script(tmp_path, source) as process:
        _, said = process.communicate(timeout=PATIENCE)
    assert warning in said if warning else not said


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("numpy", "checkpoints", lambda c: c.checkpoints("run")),
        ("numpy", "numpy", lambda c: c.variable(0)),
        ("prometheus_client", "metrics", lambda c: coordinator.Coordinator(0, metrics=0)),
        ("greenlet", "testing", lambda c: importlib.import_module("coordinator.testing")),
        ("joblib", "joblib", lambda c: importlib.import_module("coordinator.joblib")),
        ("torch", "torch", lambda c: importlib.import_module("coordinator.torch")),
    ],
)
def test_a_missing_extra_is_named_where_it_is_first_needed(start, monkeypatch, module, extra, use):
    c = start(0)
    monkeypatch.setitem(sys.modules, module, None)
    if extra in ("testing", "joblib", "torch"):  # these check as they are imported
        monkeypatch.delitem(sys.modules, f"coordinator.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'closure-coordinator\[{extra}\]'"):
        use(c)


@pytest.mark.trio
async def test_a_mistyped_point_times_out_and_lists_the_real_ones(autojump_clock):
    async with coordinator.open_coordinator(1, cluster=(cluster := SimulatedCluster())) as c:
        await c.schedule(int)
        with pytest.raises(TimeoutError, match=r"'finnish'.*\['finish', 'start'\]"):
            await cluster.reached("finnish", timeout=5)
