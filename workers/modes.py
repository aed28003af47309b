"""Behaviour is written once, as coroutines. For a blocking caller their waits block in place.

Such a coroutine never suspends, so `drive` runs it to its end with no event loop.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a blocking call tried to suspend")
