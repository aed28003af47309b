"""What `coordinator run` adds to a call of `train`: it resumes, and uploads its checkpoints."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        self._mirror = None
        if (places := launch.places) is None:
            return
        if args.save_only_model:
            raise ValueError(
                "with `save_only_model`, a run cannot resume from --checkpoints. Leave one out."
            )
        place = places.take(self._name)
        if os.path.realpath(place) != os.path.realpath(self._folder):
            self._mirror = places.mirror(self._name)

    def choose(self, given: object) -> str | None:
        """The checkpoint that the script has `given`, unless this run has got further since."""
        given = given if isinstance(given, str) else None
        if given is None and os.path.realpath(self._folder) in self._launch.trained_in:
            raise ValueError(
                f"the script has already trained in {self._folder}, so a restart could not tell "
                "whose checkpoint to resume. Give each `train` its own `output_dir`."
            )
        local = max(given, self._newest_local(), key=_step_of)
        try:
            fetched = self._mirror and self._download(_step_of(local))
        except OSError as error:
            raise CheckpointError(f"cannot fetch the run's checkpoints: {error}") from error
        where = self._mirror.location if self._mirror else self._folder
        if fetched:
            self._launch.say(f"resuming from {where}/{Path(fetched).name}")
        elif local:
            self._launch.say(f"resuming from {local}")
            if Path(local).parent.resolve() == self._folder.resolve():
                self.upload(Path(local))
        else:
            self._launch.say(f"starting afresh, with checkpoints in {where}")
        return fetched or local

    def upload(self, newest: Path) -> None:
        if self._mirror is not None and newest.match("checkpoint-[0-9]*") and newest.is_dir():
            best = self._folder / (_best_of(newest) or newest.name)
            kept = [best, newest] if best.name != newest.name and best.is_dir() else [newest]
            self._mirror.upload(kept, max(self._args.save_total_limit or 0, 0))

    def close(self, has_ended: bool) -> None:
        if has_ended:
            self._launch.trained_in.add(os.path.realpath(self._folder))
            if self._launch.places is not None:
                self._launch.places.note_ended(self._name)
        if self._mirror is not None:
            self._mirror.close()

    def _newest_local(self) -> str | None:
        """With a mirror, only one that it is owed counts. Any other may be an older job's."""
        if self._args.save_only_model or not self._folder.is_dir():
            return None
        if self._mirror is None:
            last = get_last_checkpoint(self._folder)
            return folders.to_resume(last) if last else None
        found = (each for each in self._folder.glob("checkpoint-*") if each.is_dir())
        owed = [str(each) for each in filter(self._mirror.is_owed, found)]
        return max(owed, key=_step_of, default=None)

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
