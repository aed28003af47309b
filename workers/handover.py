"""A queue between threads that an interrupt cannot break, and whose time-out always ends.

`queue.Queue` is not the first. `queue.SimpleQueue` is not the second: in Python 3.11, if the time
runs out between two of its looks, it waits for ever.
"""

import threading
from collections import deque
from queue import Empty
from typing import Generic, TypeVar

T = TypeVar("T")


class Handover(Generic[T]):
    """A `put` wakes one waiter, so several must each wait with a `timeout`."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._bell = threading.Lock()
        self._bell.acquire()

    def put(self, item: T) -> None:
        self._items.append(item)
        try:
            self._bell.release()
        except RuntimeError:  # it is ringing already
            return

    def get(self, timeout: float | None = None) -> T:
        while True:
            if self._items:
                try:
                    return self._items.popleft()
                except IndexError:  # another waiter was quicker
                    continue
            if not self._bell.acquire(timeout=-1 if timeout is None else timeout):
                raise Empty
