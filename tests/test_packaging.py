"""The package as users get it: installed elsewhere, with the checkout out of reach."""

import shutil
import site
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.examples.test_digits import run_example
from tests.support import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ONE_CLOSURE = """
import coordinator
with coordinator.Coordinator(1) as c:
    print(c.schedule(abs, -1).fetch())
"""

TYPED = """
import coordinator

def plain() -> int: return 1
async def asynchronous() -> str: return ""

with coordinator.Coordinator() as c:
    reveal_type(c.schedule(plain).fetch())
    reveal_type(c.schedule(asynchronous, timeout=1).fetch())
    reveal_type(c.fetch([c.schedule(plain)]))
    reveal_type(next(c.steps(plain)).values)
    data: coordinator.Dataset = c.dataset(lambda shard: [shard.index], shards=1)
    reveal_type(c.checkpoints("run").save(background=True).fetch().step)
    reveal_type(c.variable([0.0]).assign_add(1))

async def main() -> None:
    async with coordinator.open_coordinator(2, grace=1) as a:
        reveal_type(await (await a.schedule(plain)).fetch())
        reveal_type((await a.checkpoints("run").save()).number)
        reveal_type(await (await a.variable([0.0])).assign_add(1))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_example_and_carries_its_types(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    python = venv / "bin/python"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    else:
        target = f"git+{ROOT.resolve().as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", target)
    # The example's own needs are large, so they are borrowed. That does not bring the checkout.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    found = run(python, "-c", "import coordinator; print(coordinator.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(venv)
    saved = shutil.copytree(ROOT / "tests/checkpoints/format-3/loop", tmp_path / "saved")
    assert "ckpt" in run(venv / "bin/coordinator", "checkpoints", "verify", saved)
    assert run(python, "-c", ONE_CLOSURE, cwd=tmp_path) == "1\n"

    if source == "wheel":
        run_example(tmp_path, python, shutil.copy(ROOT / "examples/digits.py", tmp_path))
        (tmp_path / "typed.py").write_text(TYPED)
        said = run(python, "-m", "mypy", "--strict", "typed.py", cwd=tmp_path).replace(
            "builtins.", ""
        )
        revealed = [line.split('"')[1] for line in said.splitlines() if "Revealed" in line]
        assert revealed == [
            "int",
            "str",
            "list[int]",
            "list[int]",
            "int",
            "None",
            "int",
            "int",
            "None",
        ]
