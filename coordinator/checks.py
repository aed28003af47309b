"""Refusing bad arguments at the call, by name, before anything has changed."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

MAX_COUNT = 2**20
MAX_TEXT = 2**22

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"`{name}` must be {least} or more, not {value}")
    return int(value)


def size(name: str, value: Any, least: int = 0) -> int:
    """A count of things for each of which the coordinator keeps a record."""
    if count(name, value, least) > MAX_COUNT:
        raise ValueError(f"`{name}` must be {MAX_COUNT:,} or less, not {value:,}")
    return int(value)


def texts(name: str, values: Iterable[str]) -> None:
    """For strings that go into a message as they are."""
    if _SURROGATE.search(joined := "".join(values)):
        raise ValueError(f"`{name}` has a lone surrogate, which is not text; use plain names")
    if len(joined) > MAX_TEXT:
        raise ValueError(f"`{name}` may have {MAX_TEXT:,} characters in all, not {len(joined):,}")


def seconds(name: str, value: Any, *, may_be_zero: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number of seconds, not {value!r}")
    if not (float(value) > 0 or (may_be_zero and value == 0)):
        bound = "0 or more" if may_be_zero else "more than 0"
        raise ValueError(f"`{name}` must be {bound} seconds, not {value}")
    return float(value)


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            f"`{name}` must be callable, not {type(value).__name__}. Pass the function itself, "
            "without calling it."
        )


def label(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"`name` must be a string, not {value!r}")
    return value


def keywords(kwargs: Any) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError("`kwargs` must be a dict with string keys")
    return dict(kwargs)


def environment(env: Any) -> dict[str, str]:
    """Numbers and paths are taken as their text."""
    if not isinstance(env, Mapping):
        raise TypeError(f"`env` must be a dict or a function that returns one, not {env!r}")
    for name, value in env.items():
        is_name = isinstance(name, str) and name and "=" not in name
        is_value = isinstance(value, str | numbers.Real | os.PathLike)
        if not (is_name and is_value) or _NOT_TEXT.search(f"{name}{value}"):
            raise ValueError(f"`env` cannot set {name!r} to {value!r}; give names and text")
    texts("env", (f"{name}{value}" for name, value in env.items()))
    return {name: str(value) for name, value in env.items()}
