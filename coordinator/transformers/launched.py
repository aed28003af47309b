"""What `coordinator run` adds to a call of `train`: it resumes, and uploads its checkpoints."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from coordinator import CheckpointError
from coordinator.launch import Launch, current_launch
from coordinator.transformers import folders


class Launched:
    """Owns the mirror of the trainer's `output_dir`, if there is one."""

    def __init__(self, launch: Launch, args: Any) -> None:
        self.listens, self._launch, self._args = launch.listens, launch, args
        self._folder, self._name = Path(args.output_dir), os.fspath(args.output_dir)
        self._mirror = self._note_end = None
        if (places := launch.places) is None:
            return
        if args.save_only_model:
            raise ValueError(
                "with `save_only_model`, a run cannot resume from --checkpoints. Leave one out."
            )
        place = places.take(self._name)
        if os.path.realpath(place) != os.path.realpath(self._folder):
            self._mirror = places.mirror(place)
            self._note_end = partial(places.note_ended, place, self._name)

    def choose(self, given: object) -> str | None:
        """The checkpoint that the script has `given`, unless this run has got further since."""
        given = given if isinstance(given, str) else None
        try:
            newer = self._download(_step_of(given)) if self._mirror else self._local(given)
        except OSError as error:
            raise CheckpointError(f"cannot fetch the run's checkpoints: {error}") from error
        if chosen := newer or given:
            source = self._mirror.location if newer and self._mirror else Path(chosen).parent
            self._launch.say(f"resuming from {source}/{Path(chosen).name}")
            if not newer and Path(chosen).parent.resolve() == self._folder.resolve():
                self.upload(Path(chosen))
        else:
            where = self._mirror.location if self._mirror else self._folder
            self._launch.say(f"starting afresh, with checkpoints in {where}")
        return chosen

    def upload(self, newest: Path) -> None:
        if self._mirror is not None and newest.match("checkpoint-[0-9]*") and newest.is_dir():
            best = self._folder / (_best_of(newest) or newest.name)
            kept = [best, newest] if best.name != newest.name and best.is_dir() else [newest]
            self._mirror.upload(kept, max(self._args.save_total_limit or 0, 0))

    def close(self, has_ended: bool) -> None:
        if self._mirror is not None:
            self._mirror.close(self._note_end if has_ended and self._note_end else lambda: None)

    def _local(self, given: str | None) -> str | None:
        if self._args.save_only_model or not self._folder.is_dir():
            return None
        if (folder := os.path.realpath(self._folder)) in self._launch.trained_in:
            if given is None and self._args.save_strategy != "no":
                raise ValueError(
                    f"the script has already trained in {self._folder}, so a restart could not "
                    "tell whose checkpoint to resume. Give each `train` its own `output_dir`, or "
                    "give `coordinator run` a place with --checkpoints."
                )
            return None
        self._launch.trained_in.add(folder)
        last = get_last_checkpoint(self._folder)
        newest = folders.to_resume(last) if last and last != given else None
        return newest if _step_of(newest) > _step_of(given) else None

    def _download(self, reached: int) -> str | None:
        """A copy of the same step counts too, since the script's may lack its best checkpoint."""
        assert self._mirror is not None
        found = self._mirror.newest_first()
        for name in (later := [each for each in found if int(each.rpartition("-")[2]) >= reached]):
            if self._mirror.download(name, self._folder):
                if (best := _best_of(self._folder / name)) in found and best != name:
                    self._mirror.download(best, self._folder)
                    os.utime(self._folder / name)  # Trainer takes the newest folder for the latest.
                return str(self._folder / name)
        if later and reached < 0:
            raise CheckpointError(
                f"every checkpoint in {self._mirror.location} is damaged. Put back a good copy, or "
                "move them away to start afresh."
            )
        return None


@contextmanager
def training(args: Any, trial: object) -> Iterator[Launched | None]:
    """A search draws other trials when it is run again, so those are never resumed."""
    if (launch := current_launch()) and launch.places and trial is not None:
        raise ValueError("`hyperparameter_search` cannot resume, so leave out --checkpoints")
    if launch is None or trial is not None:
        yield None
        return
    launched, has_ended = Launched(launch, args), False
    try:
        yield launched
        has_ended = True
    finally:
        launched.close(has_ended)


def _state_of(checkpoint: str | Path | None) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(Path(checkpoint, folders.STATE).read_bytes())) if checkpoint else {}
    return {}


def _step_of(checkpoint: str | None) -> int:
    return int(_state_of(checkpoint).get("global_step", -1))


def _best_of(checkpoint: Path) -> str:
    return os.path.basename(_state_of(checkpoint).get("best_model_checkpoint") or "")
