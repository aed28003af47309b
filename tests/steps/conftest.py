import pytest

import coordinator
from tests.steps.regression import micro_batch, setting


@pytest.fixture
def start(start, request):
    """The test's module is preloaded, or each worker and server would import pytest and NumPy."""
    defaults = {"seed": 0, "threads_per_worker": 1, "preload": [request.module.__name__]}

    def seeded(workers=2, **options):
        return start(workers, **defaults | options)

    return seeded


@pytest.fixture(scope="session")
def calm():
    """The bytes of the weights after each of 20 steps of three, on one worker with no fault."""
    with coordinator.Coordinator(1, seed=0, threads_per_worker=1) as c:
        model, data = setting(c)
        first, loop = model.read(), c.steps(micro_batch, model, data, accumulate=3, stop=20)
        return [first.tobytes(), *(model.read().tobytes() for _ in loop)]
