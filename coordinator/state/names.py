"""The names under which checkpoints know hosted objects, variables, datasets and states."""

import threading
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from coordinator import checks
from coordinator.state.script import Values
from workers.common.remote.handles import Handle, id_of, originals
from workers.common.remote.hosted import Remote
from workers.wire.protocol.base import Payload

H = TypeVar("H", bound=Handle)

SHARED = "shared"


@dataclass(eq=False)
class Entry:
    """What a checkpoint needs to know about one name. It lasts as long as the handle."""

    kind: str
    is_from_body: bool  # Whether it was made in the body of a loop of steps.
    name: str = ""
    handle: int | None = None  # It is None until the thing has been created.
    info: dict[str, Any] = field(default_factory=dict)
    # The objects that hold it on the servers, each with a recipe for building it anew.
    parts: list[tuple[Remote, Payload]] = field(default_factory=list)
    values: Values | None = None  # Only a state has these.
    shared: Payload | None = None  # A shared value, if a loop's body has set it.
    # The numbers that an object's constructor was given here, and in the run that first built it.
    arguments: dict[str, str] = field(default_factory=dict)
    first_arguments: dict[str, str] = field(default_factory=dict)


class Names:
    """Owns the entries. A name is taken from when its creation begins until its handle goes."""

    def __init__(self, is_in_body: Callable[[], bool]) -> None:
        self.is_in_body = is_in_body
        self._entries: dict[str, Entry] = {}
        self._numbers: Counter[str] = Counter()
        self._lock = threading.RLock()

    @contextmanager
    def live(self) -> Iterator[list[Entry]]:
        """The entries that have a handle. Their objects stay on the servers during the block."""
        handles = {each: originals.get(each.handle or 0) for each in list(self._entries.values())}
        try:
            yield [entry for entry, handle in handles.items() if handle is not None]
        finally:
            handles.clear()  # Otherwise an error that the user keeps could keep the handles too.

    async def create(
        self, kind: str, name: str | None, stem: str, build: Callable[[Entry], Awaitable[H]]
    ) -> H:
        """With no `name`, it is `stem` and a number. If `build` fails, the number is free again."""
        entry = Entry(kind, self.is_in_body())
        try:
            with self._lock: self._reserve(entry, checks.label(name), stem)  # fmt: skip  # noqa: E701
            handle = await build(entry)
            weakref.finalize(handle, self._release, entry).atexit = False
            entry.handle = id_of(handle)
            return handle
        except BaseException:
            self._release(entry)
            if name is None and entry.name == f"{stem}-{self._numbers[stem] - 1}":
                self._numbers[stem] -= 1
            raise

    def _reserve(self, entry: Entry, name: str | None, stem: str) -> None:
        chosen = f"{stem}-{self._numbers[stem]}" if name is None else str(name)
        # An entry outlasts its handle if Ctrl-C lands in the finalizer that removes it.
        holder = self._entries.get(chosen)
        if holder is not None and (holder.handle is None or holder.handle in originals):
            raise ValueError(
                f"the name {chosen!r} is taken. Give this one another `name`, or first "
                "`del` the handle that has it."
            )
        entry.name = chosen
        self._entries[chosen] = entry
        self._numbers[stem] += name is None

    def _release(self, entry: Entry) -> None:
        if self._entries.get(entry.name) is entry:
            del self._entries[entry.name]
