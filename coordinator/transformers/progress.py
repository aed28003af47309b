"""What a resumed run needs beside Trainer's own files. It is a stored format.

Format 2 has added the fields from `losses` on. Any that a file lacks has its default.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coordinator.transformers import generators
from coordinator.transformers.reading import Position

FILE, FORMAT = "coordinator_state.pt", 2


@dataclasses.dataclass
class Losses:
    """Trainer's running sums, from which it works out the losses that it logs and returns."""

    first_step: int
    logged: float
    logged_step: int
    unlogged: float


@dataclasses.dataclass
class Progress:
    position: Position = dataclasses.field(default_factory=Position)
    has_epoch_ended: bool = False
    owed: tuple[str, ...] = ()  # The flags of `TrainerControl` that were left undone.
    stopped_of: int | None = None  # If the run was told to stop, this is the `max_steps` it had.
    rng: generators.State | None = None
    losses: Losses | None = None
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # Trainer saves no such.
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)  # Batches changed these.
    threads: dict[str, int] = dataclasses.field(default_factory=dict)  # The last bits follow them.

    def save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        fields = dataclasses.asdict(self) | {"tensors": tensors}  # `asdict` would copy them.
        torch.save({"format": FORMAT, **fields}, folder / FILE)


def load(checkpoint: str | None) -> Progress | None:
    """A checkpoint of transformers' own Trainer has no such file."""
    if checkpoint is None or not (file := Path(checkpoint, FILE)).exists():
        return None
    fields = torch.load(file, weights_only=True)
    if fields.pop("format") > FORMAT:
        raise ValueError(f"{file} is from a later release of this library; upgrade to resume it")
    losses = fields.get("losses")
    parts = {"position": Position(**fields["position"]), "losses": losses and Losses(**losses)}
    return Progress(**fields | parts)


def threads_in(checkpoint: object) -> dict[str, int]:
    """The compute threads that the run's workers and servers had. The tensors are not read."""
    if not isinstance(checkpoint, str) or not (file := Path(checkpoint, FILE)).exists():
        return {}
    return dict(torch.load(file, weights_only=True, mmap=True).get("threads", {}))
