"""The handle to an object on a server. Closures and the user's loop get the same class."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from workers.errors import ServerLost
from workers.wire.serialization import Handle
from workers.worker.residents import resolve

F = TypeVar("F")

_MARK = "__coordinator_read_only__"


def read_only(method: F) -> F:
    """Mark a hosted method that changes nothing. A retried closure calls it afresh, where any
    other method gives the reply that it gave the first time.
    """
    setattr(getattr(method, "__func__", method), _MARK, True)
    return method


class Remote(NamedTuple):
    """Where an object lives, and for each of its methods whether it writes."""

    handle: int
    server: int
    name: str
    methods: dict[str, bool]

    def lost(self) -> ServerLost:
        return ServerLost(
            f"server {self.server} was lost, and {self.name!r} with it. Restore a checkpoint to "
            "bring every object back."
        )


def methods_of(cls: type) -> dict[str, bool]:
    members = ((name, getattr(cls, name, None)) for name in dir(cls) if not name.startswith("_"))
    return {name: not hasattr(member, _MARK) for name, member in members if callable(member)}


class Call(NamedTuple):
    remote: Remote
    method: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def writes(self) -> bool:
        return self.remote.methods[self.method]


class Caller(Protocol):
    async def call(self, calls: Sequence[Call]) -> list[Any]:
        """Send all the calls, then wait for all their results."""

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """The coroutine's result for blocking code, and something to await for async code."""


class ServedHandle(Handle):
    def __init__(self, caller: Caller, handle: int) -> None:
        self._caller = caller
        self._id = handle

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return resolve, (self._id,)


class Hosted(ServedHandle):
    """Has the hosted class's public methods, which run on its server one at a time."""

    def __init__(self, caller: Caller, handle: int, remote: Remote) -> None:
        super().__init__(caller, handle)
        self._remote = remote

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._remote.methods:
            raise AttributeError(
                f"{self._remote.name!r} has no public method {name!r}, only {dir(self)}. "
                "To read an attribute, add a @read_only method that returns it."
            )

        async def result(call: Call) -> Any:
            return (await self._caller.call([call]))[0]

        result.__qualname__ = f"{self._remote.name}.{name}"  # in Python's "never awaited" warning

        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return self._caller.run(result(Call(self._remote, name, (args, kwargs))))
            except RuntimeError as error:
                # Python's wrapper for a StopIteration that leaves a coroutine. A server's own
                # errors have a note that says where they were raised.
                if isinstance(error.__cause__, StopIteration) and not hasattr(error, "__notes__"):
                    raise error.__cause__ from None
                raise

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
        return f"<hosted {self._remote.name!r} on server {self._remote.server}>"
