"""Each example checks its own result, and says so in its exit status."""

import importlib.util
import sys

import pytest

from tests.support import ROOT, run


@pytest.mark.slow
@pytest.mark.timeout(360)
@pytest.mark.parametrize(
    ("example", "needs", "last_words"),
    [
        ("torch_cnn", "torch", "330 steps; workers lost: 1"),
        ("torch_ddp", "torch", "workers lost: 1; same weights as with no fault: True"),
        # It counts every byte on loopback, and `make release-check` runs one test at a time.
        pytest.param("diloco", "torch", "times fewer bytes", marks=pytest.mark.release),
        ("search", "sklearn", "of 900 epochs"),
        ("optax_mlp", "optax", ""),
        ("cartpole", "gymnasium", "475 counts as solved"),
    ],
)
def test_an_example_reaches_its_result(example, needs, last_words, tmp_path):
    if importlib.util.find_spec(needs) is None:
        pytest.skip(f"{needs} is not installed")
    shown = run(sys.executable, ROOT / "examples" / f"{example}.py", cwd=tmp_path, timeout=300)
    assert shown.rstrip().endswith(last_words)
