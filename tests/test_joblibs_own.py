"""The cases of joblib's installed `test_parallel.py` that take a back end, run on ours."""

import inspect
from functools import partial

import joblib.parallel
import pytest
from joblib.test import test_parallel

import coordinator
from coordinator.joblib import Backend

NAME = "coordinator"

# These cannot hold for any back end but joblib's own.
LEFT_OUT = {}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def registered():
    with coordinator.Coordinator(2) as c, pytest.MonkeyPatch.context() as patch:
        patch.setitem(joblib.parallel.BACKENDS, NAME, partial(Backend, c))
        yield


def on_our_back_end(test):
    """A copy of `test` whose back ends are all ours, or None if it takes none."""
    marks = getattr(test, "pytestmark", [])
    grids = [mark for mark in marks if mark.name == "parametrize"]
    replaced = [mark for mark in grids if str(mark.args[0]).endswith("backend")]
    if not any("loky" in mark.args[1] for mark in replaced):
        return None

    def copy(**arguments):
        test(**arguments)

    copy.__signature__ = inspect.signature(test)
    copy.pytestmark = [mark for mark in marks if mark not in replaced]
    copy.pytestmark += [pytest.mark.parametrize(each.args[0], [NAME]).mark for each in replaced]
    return copy


CASES = {
    name: on_our_back_end(test)
    for name, test in vars(test_parallel).items()
    if name.startswith("test_")
}
globals().update({name: case for name, case in CASES.items() if case and name not in LEFT_OUT})


def test_only_cases_that_exist_are_left_out():
    assert all(map(CASES.get, LEFT_OUT)) and sum(map(bool, CASES.values())) > 2 * len(LEFT_OUT)
