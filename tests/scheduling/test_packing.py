"""Whichever way a function is sent, it must act as a fresh cloudpickle of it would."""

import math

import cloudpickle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.scheduling.options import DEFAULT_OPTIONS
from coordinator.scheduling.packing import Packer
from workers.wire.serialization.functions import WHOLE, use_code, with_changes
from workers.wire.serialization.payloads import unpack

MODULE = """
def helper(): return shared, only_helper
def make(cell):
    def step(default=cell, *, keyword=cell):
        return own, shared, cell, default, keyword, helper(), [own for _ in "x"]
    return step
"""


def as_a_worker_runs(closure):
    args, _, extra = unpack(closure.arguments)
    if closure.function.code == WHOLE:
        return extra(*args)
    base, names = use_code(closure.function.code)
    return (with_changes(base, names, extra) if extra else base)(*args)


VALUES = st.sampled_from([0, 1, 1.0, True, None, "a", "b" * 2000, (1, 2), [1], math, math.sin])
NAMES = st.sampled_from(["own", "shared", "only_helper", "cell"])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(NAMES, VALUES), max_size=8))
def test_every_change_between_calls_is_seen(changes):
    scope = {"__name__": "__main__", "own": 0, "shared": 0, "only_helper": 0, "cell": 0}
    exec(MODULE, scope)
    packer, sent = Packer(), []
    for name, value in changes:
        scope[name] = value
        step = scope["make"](scope["cell"])
        expected = cloudpickle.loads(cloudpickle.dumps(step))()
        sent.append((packer.closure(step, (), None, DEFAULT_OPTIONS), expected))
    for closure, expected in sent:
        assert repr(as_a_worker_runs(closure)) == repr(expected)


@pytest.mark.parametrize(
    "source",
    [
        "n = 0\ndef step():\n global n; n += 1; return n",
        "n = 0\ndef bump():\n global n; n += 1\ndef step():\n bump(); return n",
        "def make(n):\n def step():\n  nonlocal n; n += 1; return n\n return step\nstep = make(0)",
        "def step(seen=[]):\n seen.append(0); return len(seen)",
        "def step():\n step.n += 1; return step.n\nstep.n = 0",
    ],
    ids=["global", "helper", "nonlocal", "default", "attribute"],
)
def test_what_one_call_changes_is_not_seen_by_the_next(source):
    exec(source, scope := {"__name__": "__main__"})
    packer = Packer()
    closures = [packer.closure(scope["step"], (), None, DEFAULT_OPTIONS) for _ in range(2)]
    assert [as_a_worker_runs(closure) for closure in closures] == [1, 1]


def test_a_lambda_that_captures_a_number_is_pickled_once():
    packer = Packer()
    functions = map(lambda i: lambda: math.sqrt(i), (0, 4, 9))
    closures = [packer.closure(fn, (), None, DEFAULT_OPTIONS) for fn in functions]
    assert len({id(closure.function) for closure in closures}) == 1
    assert max(closure.size for closure in closures[1:]) < 50
    assert [as_a_worker_runs(closure) for closure in closures] == [0, 2, 3]
