"""`c.state`: values that live in the user's script, and are saved and restored with the rest."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from workers.common.errors import CheckpointError
from workers.common.machine.files import FileInPieces
from workers.common.remote.handles import Handle
from workers.wire.protocol.base import Payload
from workers.wire.serialization.payloads import Buffers, pack, unpack

# A snapshot's arrays must fit the object's unless both were built alike, and any array fits here.
_ALWAYS_ALIKE = "state"


class State(Handle):
    """Its attributes are the values. A closure that takes it gets a copy of them."""

    __slots__ = ("_id",)  # So `vars` has nothing of ours.

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this state has no value {name!r}, only {[*vars(self)]}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_id":
            _files_of({name: value})
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a resumed script would have {name!r} again; set it to None instead")

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), vars(self)

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={each!r}' for name, each in vars(self).items())})"


class Loaded(NamedTuple):
    values: dict[str, Any]
    files: dict[str, bytes]


class Values:
    """A checkpoint's side of a state. It shares the state's dict, and does not keep it alive."""

    def __init__(self, state: State, first: dict[str, Any]) -> None:
        self.files = _files_of(first)  # These hold the values as they were at the last `look`.
        self._first = copy.deepcopy(first)
        self._current = vars(state)
        self._current.update(first)

    def look(self) -> bool:
        """Whether the values have changed since the last look, even inside a list."""
        before, self.files = self.files, _files_of(self._current)
        return before != self.files

    def read(self, files: Mapping[str, bytes]) -> Loaded:
        """A value that is newer than the checkpoint is as the script first gave it."""
        saved = _revived(files, copy.deepcopy(self._first))
        return Loaded(values := copy.deepcopy(self._first) | saved, _files_of(values))

    def replace(self, loaded: Loaded) -> None:
        self._current.clear()
        self._current.update(loaded.values)
        self.files = loaded.files


def _files_of(values: dict[str, Any]) -> dict[str, bytes]:
    from workers.common import snapshot

    try:
        files = snapshot.capture(values, _ALWAYS_ALIKE)
    except CheckpointError as error:
        for name in values if len(values) > 1 else ():
            _files_of({name: values[name]})
        raise CheckpointError(
            f"the value {', '.join(map(repr, values))} of a state cannot be saved: "
            f"{error.__cause__}. Keep in it only what pickles, and no handle."
        ) from error.__cause__
    return {name: bytes(data) for name, data in files.items()}


def files_of_shared(payload: Payload) -> dict[str, bytes]:
    """A shared value is stored as a state would be that has only that value."""
    return _files_of({"value": unpack(payload)})


def read_shared(files: Mapping[str, bytes]) -> Payload:
    return pack(_revived(files, {})["value"], Buffers.PUBLISH)


def _revived(files: Mapping[str, bytes], fresh: dict[str, Any]) -> Any:
    from workers.common import snapshot

    pieces = {name: FileInPieces([data]) for name, data in files.items()}
    return snapshot.revive(pieces, fresh, _ALWAYS_ALIKE)
