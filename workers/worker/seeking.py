"""Reaching a position in a shard in the quickest way that the user's object allows."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from workers.common.arrays import library_of
from workers.common.errors import SerializationError
from workers.wire.serialization.payloads import dumps

MAX_STATE_BYTES = 2**20  # A larger `state_dict` is not sent, and the shard is then skipped through.

END = object()


class ShardSource:
    """Owns what `make(shard)` returned, and an iterator over it.

    It seeks by index in a sequence, or by `state_dict` and `load_state_dict` as torchdata's
    `StatefulDataLoader` has them. Through anything else it skips, one record at a time.
    """

    def __init__(self, made: Any, position: int, state: bytes | None) -> None:
        self._made = made
        self._position = 0
        self._is_indexed = _is_indexed(made)
        self._stateful = made if _is_stateful(made) else None
        self.can_seek = self._is_indexed
        if self._is_indexed:
            return
        if state is not None and self._stateful is not None:
            made.load_state_dict(pickle.loads(state))
            self._position = position
        self._records = iter(made)
        if self._stateful is None and _is_stateful(self._records):
            self._stateful = self._records
            if state is not None:
                self._records.load_state_dict(pickle.loads(state))
                self._position = position

    def read(self, position: int, on_skip: Callable[[], object]) -> Any:
        """The record at `position`, which is not behind the last one, or END."""
        if self._is_indexed:
            return self._made[position] if position < len(self._made) else END
        while self._position < position:
            self._position += 1
            if next(self._records, END) is END:
                return END
            on_skip()
        self._position += 1
        return next(self._records, END)

    def state(self) -> bytes | None:
        """The state from which the next record would be read, if the object gives one."""
        if self._stateful is None or self._is_indexed:
            return None
        try:
            state = dumps(self._stateful.state_dict())
        except (NotImplementedError, SerializationError):
            self._stateful = None
            return None
        self.can_seek = len(state) <= MAX_STATE_BYTES
        return state if self.can_seek else None


def _is_indexed(made: Any) -> bool:
    """Whether iterating over it is the same as indexing it. For a data frame that is not so."""
    kind = type(made)
    if kind in (list, tuple, range) or (library_of(made) and made.ndim):
        return True
    has_own_iteration = getattr(kind, "__iter__", Sequence.__iter__) is not Sequence.__iter__
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not has_own_iteration


def _is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))
