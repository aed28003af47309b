"""The handle to an object on a server. Closures and the user's loop get the same class."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

from workers.common.remote.handles import Handle
from workers.common.remote.methods import Access

R = TypeVar("R")

_FIRST = itemgetter(0)


class Remote(NamedTuple):
    """One object on a server, and what each of its methods does. The core knows which server."""

    handle: int
    name: str
    methods: dict[str, Access]


class Call(NamedTuple):
    remote: Remote
    method: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    weight: float = 1.0  # As a contribution to a mean, it counts this much.
    is_seeded: bool = True  # Seeding costs more than a method that runs none of the user's code.

    @property
    def name(self) -> str:
        return f"{self.remote.name}.{self.method}"

    @property
    def access(self) -> Access:
        return self.remote.methods[self.method]


class Caller(Protocol):
    def __call__(self, calls: Sequence[Call], finish: Callable[[list[Any]], R], /) -> R:
        """Send all the calls, wait for their results, and return `finish` of those.

        In async code it returns something to await instead.
        """


class HostedDescription(NamedTuple):
    """What a worker needs to make a handle: `kind(caller, handle, parts, *details)`."""

    kind: Callable[..., Handle]
    parts: Sequence[Remote]  # The objects that together hold its state.
    details: tuple[Any, ...] = ()


class HostedShards(Handle):
    """Objects of one class on several servers, which together are one thing in a checkpoint."""

    def __init__(self, caller: Caller, handle: int, remotes: Sequence[Remote]) -> None:
        super().__init__(handle)
        self.call = caller
        self.remotes = remotes

    def call_all(self, method: str, *args: Any, finish: Callable[[list[Any]], R]) -> R:
        return self.call([Call(remote, method, (args, {})) for remote in self.remotes], finish)


class Hosted(Handle):
    """Has the hosted class's public methods, which run on its server one at a time."""

    def __init__(self, caller: Caller, handle: int, parts: Sequence[Remote]) -> None:
        super().__init__(handle)
        self._caller = caller
        (self._remote,) = parts

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._remote.methods:
            raise AttributeError(
                f"{self._remote.name!r} has no public method {name!r}, only {dir(self)}. "
                "To read an attribute, add a @read_only method that returns it."
            )

        def method(*args: Any, **kwargs: Any) -> Any:
            return self._caller([Call(self._remote, name, (args, kwargs))], _FIRST)

        return method

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"setting {name!r} on a handle would not reach {self._remote.name!r} on its "
                "server. Add a method that sets it."
            )
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return list(self._remote.methods)

    def __repr__(self) -> str:
        return f"<hosted {self._remote.name!r}>"
