"""The manifest: what a checkpoint holds, and the sizes and checksums that prove it whole.

This is a stored format, described in docs/checkpoint-format.md. Later releases must read it.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from workers.common.errors import CheckpointError
from workers.common.machine.files import FileAddress, Piece, in_pieces

FORMAT = 3
MANIFEST = "manifest.json"
PENDING = "manifest.pending"
COMPLETED = "manifest.completed"
MAX_LABEL = 200


class Data(Protocol):
    """The contents of one file, wherever they are."""

    @property
    def size(self) -> int: ...

    def start_writing(
        self, address: FileAddress, write: Callable[[Iterable[Piece]], str]
    ) -> Callable[[], str]:
        """Have the file written at `address`, or else pass its pieces to `write`.

        Returns a function that waits for that, and gives the file's checksum.
        """


class InMemory(NamedTuple):
    data: Piece

    @property
    def size(self) -> int:
        return memoryview(self.data).nbytes

    def start_writing(
        self, address: FileAddress, write: Callable[[Iterable[Piece]], str]
    ) -> Callable[[], str]:
        return partial(write, in_pieces(self.data))


class Damaged(CheckpointError):
    """A checkpoint is not as it was written. An older one may still do."""


class NewerFormat(CheckpointError):
    """A later release wrote the checkpoint. Going back to an older one would lose training."""


class Part(msgspec.Struct, frozen=True):
    """The saved state of one hosted object, variable or dataset."""

    kind: str
    info: dict[str, Any]
    files: Mapping[str, Piece | Data]


class StoredFile(msgspec.Struct, frozen=True):
    # We delete what a manifest lists, so it must not be able to point outside its checkpoint.
    path: Annotated[str, msgspec.Meta(pattern=r"\A[\w-][\w.-]*\Z")]
    size: int
    sha256: str


class StoredPart(msgspec.Struct, frozen=True):
    kind: str
    info: dict[str, Any]
    files: dict[str, StoredFile]


class Manifest(msgspec.Struct, frozen=True):
    time: datetime
    meta: dict[str, Any]
    parts: dict[str, StoredPart]
    step: int = 0  # Format 1 has neither `step` nor `seed`.
    seed: int | None = None
    label: str | None = None  # Formats 1 and 2 have none of these three.
    finished: int = 0
    closures: int = 0
    loop: int = 0  # These two are optional in format 3.
    threads: dict[str, int] = {}

    @property
    def files(self) -> list[StoredFile]:
        return [file for part in self.parts.values() for file in part.files.values()]

    def with_checksums(self, by_path: Mapping[str, str]) -> "Manifest":
        def complete(part: StoredPart) -> StoredPart:
            files = {role: replace(f, sha256=by_path[f.path]) for role, f in part.files.items()}
            return replace(part, files=files)

        return replace(self, parts={name: complete(part) for name, part in self.parts.items()})

    def encode(self) -> bytes:
        fields = {"format": FORMAT, **msgspec.to_builtins(self)}
        return json.dumps({**fields, "sha256": _seal(fields)}, indent=2).encode() + b"\n"


def decode(data: bytes) -> Manifest:
    """Parses and checks a manifest. Raises `Damaged` or `NewerFormat`."""
    try:
        fields = msgspec.convert(json.loads(data), dict[str, Any])
        # Check the version first, because a later format may compute its checksum differently.
        version = msgspec.convert(fields.get("format"), int)
        if version > FORMAT:
            raise NewerFormat(
                f"it has format {version}, which is newer than this release's format {FORMAT}; "
                "upgrade closure-coordinator to open it"
            )
        if fields.pop("sha256", None) != _seal(fields):
            raise Damaged(f"{MANIFEST} does not match its own checksum")
        return msgspec.convert(fields, Manifest)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Damaged(f"{MANIFEST} cannot be parsed ({error})") from error


def describe(
    parts: Mapping[str, Part], meta: dict[str, Any], step: int, seed: int | None, **fields: Any
) -> tuple[Manifest, dict[str, Data]]:
    """Returns a new checkpoint's manifest, still without checksums, and its data by file name."""
    taken = {MANIFEST, PENDING, COMPLETED}
    contents: dict[str, Data] = {}
    stored = {}
    for name, part in parts.items():
        files = {}
        for role, data in part.files.items():
            path = next(p for p in _file_names(name, role) if p.lower() not in taken)
            taken.add(path.lower())  # Some file systems ignore case.
            contents[path] = InMemory(data) if isinstance(data, Piece) else data
            files[role] = StoredFile(path, contents[path].size, sha256="0" * 64)
        stored[name] = StoredPart(part.kind, _as_json(part.info, f"the info of {name!r}"), files)
    return Manifest(datetime.now(UTC), meta, stored, step, seed, **fields), contents


def check_meta(meta: object) -> dict[str, Any]:
    """Returns a copy of the user's metadata, or raises if a restore would not give it back."""
    if meta is None:
        return {}
    if not isinstance(meta, dict):
        raise CheckpointError(f"checkpoint metadata must be a dict, not {type(meta).__name__}")
    return _as_json(meta, "checkpoint metadata")


def check_label(label: object) -> str:
    if not isinstance(label, str):
        raise TypeError(f"a label is a string, such as 'best', not {label!r}")
    if not (0 < len(label) <= MAX_LABEL and label.isprintable()):
        raise ValueError(f"a label has 1 to {MAX_LABEL} printable characters, unlike {label!r}")
    return label


def _as_json(value: dict[str, Any], what: str) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{what} is not JSON: {error}. Use dicts, lists, strings, finite numbers, booleans "
            "and None; .tolist() converts an array or a NumPy scalar."
        ) from None
    for key, item in value.items():
        if key not in copy or copy[key] != item:
            raise CheckpointError(
                f"{what} would come back from JSON changed at {key!r}. "
                "Use lists for tuples, and strings for keys."
            )
    return copy


def _seal(fields: dict[str, Any]) -> str:
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _file_names(name: str, role: str) -> Iterator[str]:
    """Yields candidate file names that are safe on any store and resemble `name` and `role`."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:100] or "_"
    suffix = re.sub(r"[^A-Za-z0-9_.-]+", "_", role)[-100:]
    yield f"{stem}.{suffix}"
    for repeat in itertools.count(2):
        yield f"{stem}-{repeat}.{suffix}"
