"""Where each hosted object lives. Handles name objects, and only this knows their servers."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Literal

from workers.wire.protocol.base import Payload, Request
from workers.wire.protocol.server import Commit, Create, Drop
from workers.wire.protocol.worker import REPLICATED

# With "apart", no two parts of one thing share a server, even if that takes more servers.
Placing = Literal["in turn", "apart", "replicated"]


class Directory:
    """An object keeps its server's index for life. The process behind that index may change."""

    def __init__(self, servers: int) -> None:
        self.homes: dict[int, int] = {}  # The keys are the objects' handles.
        self.lost: set[int] = set()  # Their server was lost, and no restore has followed.
        self._servers = servers
        self._turns = itertools.count()
        self._built: set[int] = set()
        self._names: dict[int, str] = {}
        # Each of these builds an object into which a copy can be loaded.
        self._recipes: dict[int, Payload] = {}

    def place(self, name: str, recipes: Mapping[int, Payload], how: Placing) -> None:
        """Objects go to the servers in turn. `recipes` has one for each part of the named thing."""
        count = max(self._servers, len(recipes) if how == "apart" else 1)
        for handle, recipe in recipes.items():
            self.homes[handle] = REPLICATED if how == "replicated" else next(self._turns) % count
            self._names[handle], self._recipes[handle] = name, recipe

    def forget(self, objects: Iterable[int]) -> None:
        for handle in filter(self.homes.__contains__, objects):
            del self.homes[handle], self._names[handle], self._recipes[handle]

    def name_of(self, handle: int) -> str:
        return self._names.get(handle, "")

    def recipes_on(self, server: int) -> dict[int, Payload]:
        return {each: self._recipes[each] for each, home in self.homes.items() if home == server}

    def by_server(self, objects: Iterable[int]) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for handle in filter(self.homes.__contains__, objects):
            found.setdefault(self.homes[handle], []).append(handle)
        return found

    def follow(self, request: Request) -> None:
        """Take note of a request that builds, replaces or drops objects."""
        match request:
            case Create(handle=handle):
                self._built.add(handle)
            case Drop(handle=handle):
                self._built.discard(handle)
                self.lost.discard(handle)
            case Commit(handles=handles):
                self.lost.difference_update(handles)

    def lose(self, server: int) -> None:
        self.lost.update(each for each in self._built if self.homes.get(each) == server)
