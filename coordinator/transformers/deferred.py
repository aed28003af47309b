"""Letting a step's batches run at once, though each adds to the trainer's counts and lists.

An attribute that batches are known to change stays in the script. A batch gets a `Deferred` in its
place, which notes what is done to it. The script then does the same to the real value, one batch
after another. That is exact, as long as no batch needs the value itself.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn


class OutOfTurn(Exception):
    """A batch cannot run beside the ones before it. The arguments name the values it needed."""


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Journal:
    """What one batch has done to the script's trainer. The results are numbered as they come."""

    def __init__(self, trainer: Any, names: tuple[str, ...]) -> None:
        self.operations: list[Operation] = []
        self.results: list[Deferred] = []
        self.needed: set[str] = set()
        self._trainer = trainer
        self.given = {name: self.note(name, getattr, trainer, name) for name in names}

    def note(self, name: str, function: Callable[..., Any], *arguments: Any) -> "Deferred":
        self.operations.append(Operation(function, arguments))
        self.results.append(Deferred(self, name))
        return self.results[-1]

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._note_assignments()
        self.note("log", _log, self._trainer, dict(logs), args, kwargs)
        # A subclass's `log` often starts its counts afresh.
        for name in self.given:
            self._give(name)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Raises `OutOfTurn` if the block has needed a value, whatever came of that."""
        try:
            yield
            self._note_assignments()
        except Exception as error:
            # Python refuses an operation that a placeholder lacks, and does not say whose it was.
            if self.needed or (self.given and isinstance(error, TypeError | OutOfTurn)):
                raise OutOfTurn(*self.needed or self.given) from error
            raise
        if self.needed:
            raise OutOfTurn(*self.needed)

    def _note_assignments(self) -> None:
        own = vars(self._trainer)
        for name, given in self.given.items():
            if (value := own.get(name)) is not given:
                self.needed |= set() if can_defer(value) else {name}
                self.note(name, setattr, self._trainer, name, value)
                self._give(name)

    def _give(self, name: str) -> None:
        vars(self._trainer)[name] = self.given[name] = self.note(name, getattr, self._trainer, name)


def can_defer(value: Any) -> bool:
    """Nothing can tell a placeholder that it is being compared with `is`."""
    if type(value) is not Deferred and isinstance(value, dict):
        return all(map(can_defer, value.values()))
    return value is not None and type(value) is not bool


def _noted(function: Callable[..., Any], *, reflected: bool = False) -> Any:
    def method(self: "Deferred", *others: Any) -> "Deferred":
        arguments = (*others, self) if reflected else (self, *others)
        return self._journal.note(self._name, function, *arguments)

    return method


def _log(trainer: Any, logs: Any, args: Any, kwargs: Any) -> None:
    trainer.log(logs, *args, **kwargs)


def _append(values: Any, value: Any) -> None:
    values.append(value)


def _extend(values: Any, more: Any) -> None:
    values.extend(more)


class Deferred:
    """A placeholder for a value that only the script will know."""

    __slots__ = "_journal", "_name"

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal, self._name = journal, name

    __getitem__, append = _noted(operator.getitem), _noted(_append)
    __add__, __radd__ = _noted(operator.add), _noted(operator.add, reflected=True)
    __iadd__, __isub__ = _noted(operator.iadd), _noted(operator.isub)
    __sub__, __mul__, __truediv__ = map(_noted, (operator.sub, operator.mul, operator.truediv))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not can_defer(value):
            self._need()
        self._journal.note(self._name, operator.setitem, self, key, value)

    def extend(self, values: Any) -> None:
        self._journal.note(self._name, _extend, self, [*values])

    def _need(self, *_: object) -> NoReturn:
        self._journal.needed.add(self._name)  # The user's code may catch the exception.
        raise OutOfTurn(self._name)

    __getattr__ = __bool__ = __len__ = __iter__ = __contains__ = __call__ = _need
    __int__ = __float__ = __index__ = __mod__ = __lt__ = __le__ = __gt__ = __ge__ = _need
    __eq__ = __ne__ = __hash__ = __repr__ = __str__ = __format__ = _need

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, and its answer would be wrong."""
        self._journal.needed.add(self._name)
        return Deferred

    @classmethod
    def __torch_function__(
        cls, _: object, __: object, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        found = [each for each in (*args, *(kwargs or {}).values()) if type(each) is cls]
        for each in found:
            each._need()  # noqa: SLF001
        raise OutOfTurn
