"""How this run's objects, variables and datasets correspond to the parts of a checkpoint."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from coordinator.checkpoints.directory import Directory
from coordinator.checkpoints.manifest import Manifest, Part, StoredPart
from coordinator.state.names import SHARED, Entry
from workers.common.errors import CheckpointError
from workers.common.remote.methods import SavedShard
from workers.common.remote.variable import row_bounds

SEEK_STATES = "seek-states.msgpack"


class Source(NamedTuple):
    """A saved shard that one of this run's objects loads."""

    prefix: str  # The names of its files start with this.
    where: SavedShard | None = None  # Set only if the number of shards has changed.


def prefix(kind: str, shards: int, index: int) -> str:
    return f"shard-{index}." if kind == "variable" or shards > 1 else ""


def info_of(entry: Entry) -> dict[str, Any]:
    arguments = entry.arguments | entry.first_arguments
    info = entry.info | ({"arguments": arguments} if arguments else {})
    return info | ({"from_body": True} if entry.is_from_body else {})


def dataset_part(entry: Entry, positions: dict[str, Any]) -> Part:
    """A dataset's part. Iterator states are bytes, so they go in a file, not the JSON manifest."""
    info = info_of(entry) | positions
    states = info.pop("seek_states")
    return Part(
        "dataset", info, {SEEK_STATES: msgspec.msgpack.encode(states)} if any(states) else {}
    )


def dataset_positions(directory: Directory, part: StoredPart) -> dict[str, Any]:
    if (file := part.files.get(SEEK_STATES)) is None:
        return part.info
    return part.info | {"seek_states": msgspec.msgpack.decode(directory.read_file(file))}


def sources(entry: Entry, index: int, part: StoredPart) -> list[Source]:
    """The saved shards that shard `index` must load. The number of shards may have changed."""
    saved, now = part.info.get("shards", 1), len(entry.parts)
    names = [prefix(entry.kind, saved, each) for each in range(saved)]
    if saved == now:
        return [Source(names[index])]
    if entry.kind != "variable":
        return [Source(name, SavedShard(0, name == names[-1])) for name in names]
    rows = entry.info["shape"][0]
    first, end = row_bounds(rows, now)[index : index + 2]
    spans = zip(names, pairwise(row_bounds(rows, saved)), strict=True)
    return [
        Source(name, SavedShard(start - first, end <= stop))
        for name, (start, stop) in spans
        if start < end and first < stop
    ]


def check_fit(
    entries: Sequence[Entry], manifest: Manifest, path: str, *, is_whole: bool
) -> list[str]:
    """Raises if the checkpoint does not fit this run. Otherwise returns warnings for the user.

    Objects made inside a `steps` loop do not exist yet when the loop resumes, so they are skipped.
    """
    parts = manifest.parts
    needed = {each.name for each in entries if each.parts or not (each.is_from_body and is_whole)}
    needed -= {each.name for each in entries if each.kind == SHARED}
    problems, warnings = [f"it lacks {name!r}" for name in sorted(needed - parts.keys())], []
    for name in sorted(parts.keys() - {each.name for each in entries} if is_whole else ()):
        if parts[name].kind == SHARED:
            continue
        if not (info := parts[name].info).get("from_body"):
            problems.append(f"it has {name!r}, which this run lacks")
        elif any(info.get("positions", [True])):
            warnings.append(
                f"{name!r} in {path} is not restored, because it was made in the body of a loop "
                "and does not exist yet. Make it before the loop if its state should last."
            )
    for entry in entries:
        if (part := parts.get(entry.name)) is not None:
            stored, wanted = {"kind": part.kind, **part.info}, {"kind": entry.kind, **entry.info}
            problems += [
                f"{entry.name!r} has {key} {stored.get(key)} there and {value} here"
                for key, value in wanted.items()
                if stored.get(key) != value and (key != "shards" or entry.kind == "dataset")
            ]
            warnings += [
                f"{entry.name!r} in {path} was built with {key}={old}, and this script passes "
                f"{key}={new}. If its saved state holds that setting, the old one is used. To "
                "change it, call a method of the object after the restore."
                for key, old in part.info.get("arguments", {}).items()
                if (new := entry.arguments.get(key, old)) != old
            ]
    if problems:
        raise CheckpointError(
            f"{path} does not fit this run: {'; '.join(problems)}. Before restoring, create the "
            "same objects, variables, datasets and states as the saving run did, and keep their "
            "handles. To load just some of them, use `restore(only=[...])`."
        )
    return warnings
