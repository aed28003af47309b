"""Trainer's checkpoint folders, of which a kill, a power cut or a slow upload may leave a part."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LIST_FILE = "coordinator_files.json"  # The size of each file, by its path in the folder.
STATE = "trainer_state.json"

_NAME = re.compile(r"(?:checkpoint|\.former)-(\d+)")
_BEGUN = ".saving"
_WRITTEN_TOGETHER = "optimizer.pt", "scheduler.pt"
_WEIGHTS = "**/*.safetensors", "**/*model*.bin"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Trainer would write over a checkpoint of the same step, which may be the only one."""
    former = _former(folder)
    if folder.is_dir() and not flaw_of(folder):
        shutil.rmtree(former, ignore_errors=True)
        folder.rename(former)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _BEGUN).touch()
    (folder / LIST_FILE).unlink(missing_ok=True)
    yield
    shutil.rmtree(former, ignore_errors=True)


def seal(folder: Path) -> None:
    """List the files and put them on the disk. Only then may an older checkpoint be deleted."""
    files = [each for each in folder.rglob("*") if each.is_file() and each.name != _BEGUN]
    sizes = {str(each.relative_to(folder)): each.stat().st_size for each in files}
    (folder / LIST_FILE).write_text(json.dumps(sizes, indent=1))
    for each in (*files, folder / LIST_FILE):
        _sync(each)
    (folder / _BEGUN).unlink(missing_ok=True)
    for each in {folder.parent, folder, *(each.parent for each in files)}:
        _sync(each)


def flaw_of(folder: Path) -> str | None:
    """A checkpoint of the stock Trainer, or of an earlier release, has no list to go by."""
    try:
        json.loads((folder / STATE).read_bytes())  # Trainer writes this file last.
        sizes = (
            json.loads((folder / LIST_FILE).read_bytes()) if (folder / LIST_FILE).exists() else {}
        )
    except (FileNotFoundError, ValueError):
        return "its save was cut short"
    found = {each.name for each in folder.iterdir()}
    needed = _WRITTEN_TOGETHER if found & {*_WRITTEN_TOGETHER, "rng_state.pth"} else ()
    for name in (*sizes, *needed):
        if not (folder / name).exists() and name.endswith((".pt", ".pth", ".safetensors", ".bin")):
            return f"it lacks {name}"
    for file in (
        each for kind in ("pt", "pth", "safetensors") for each in folder.rglob(f"*.{kind}")
    ):
        if (size := file.stat().st_size) < sizes.get(str(file.relative_to(folder)), 1):
            return f"its {file.name} has only {size} bytes"
    return None if _has_weights(folder) else "it lacks the weights"


def to_resume(wanted: str | os.PathLike[str]) -> str | None:
    """The checkpoint itself if it is whole. Otherwise it is the one before, if there is any."""
    folder = Path(wanted)
    match = _NAME.fullmatch(folder.name)
    if not (match and folder.is_dir()) or not (flaw := flaw_of(folder)):
        return os.fspath(wanted)
    found = ((_NAME.fullmatch(each.name), each) for each in folder.parent.iterdir())
    whole = [(int(name[1]), each) for name, each in found if name and not flaw_of(each)]
    _, newest = max((each for each in whole if each[0] <= int(match[1])), default=(0, None))
    if newest == _former(folder):
        shutil.rmtree(folder)
        return str(_former(folder).rename(folder))
    if newest is None and _has_weights(folder) and not (folder / _BEGUN).exists():
        raise ValueError(
            f"{folder} cannot be resumed, as {flaw}, and there is no whole checkpoint before it. "
            "To train on from its weights alone, load the model from it, and do not resume."
        )
    outcome = f"resumes from {newest}" if newest else "starts afresh"
    warnings.warn(f"the run {outcome}, and not from {folder}: {flaw}", RuntimeWarning, 1)
    return str(newest) if newest else None


def _has_weights(folder: Path) -> bool:
    return any(each.stat().st_size for pattern in _WEIGHTS for each in folder.glob(pattern))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _former(folder: Path) -> Path:
    return folder.with_name(folder.name.replace("checkpoint", ".former"))
