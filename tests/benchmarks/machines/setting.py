"""What one run is, and the record of steps that it leaves."""

import json
from pathlib import Path
from typing import NamedTuple

HUB = "10.99.0.1"  # The one reliable machine, which runs a script, a lighthouse or a store.


class Setting(NamedTuple):
    contestant: str
    machines: int = 4
    each: int = 1  # Micro-batches for each machine.
    workers: int = 1  # On each machine.
    mbit: int = 400
    is_narrow: bool = False
    is_encrypted: bool = False  # None of the other contestants is.
    slowness: float = 1  # Of the first machine.
    sleep: float = 0.6  # The sleeps of each worker's micro-batches in a calm step add up to this.
    steps: int = 0  # The run ends after this many steps, or else after `seconds`.
    seconds: float = 0
    saves: bool = False  # Whether our job has checkpoints. torchrun's always has.
    # From each of these times on, so many machines live.
    counts: tuple[tuple[float, int], ...] = ()

    @property
    def ranks(self):
        return self.machines * self.each

    @property
    def micro_batch_seconds(self):
        return self.sleep * self.workers / self.each

    def save(self, folder):
        (folder / "setting").write_text(json.dumps(self))

    @classmethod
    def load(cls, folder):
        return cls(*json.loads((folder / "setting").read_text()))


class Step(NamedTuple):
    time: float
    held: int  # How many records the weights hold.
    reached: int  # One more than the highest of those.
    digest: int


def read_steps(folder: Path):
    """Every copy of the model notes each step. Only the first note of a new step counts."""
    path, steps = folder / "steps", []
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        step = Step(*json.loads(line))
        if not steps or step.reached > steps[-1].reached:
            steps.append(step)
    return steps
