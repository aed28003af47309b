"""Events go through structlog to the standard logger "coordinator", and no further by themselves.

A record's `msg` is the event's dict, which `structlog.stdlib.ProcessorFormatter` renders and a
plain formatter prints as `event key=value`. Each field is also an attribute of the record.
"""

import functools
import logging
from typing import Any

logger = logging.getLogger("coordinator")
logger.addHandler(logging.NullHandler())


class _Entry(dict[str, Any]):
    def __str__(self) -> str:
        fields = (f"{key}={value!r}" for key, value in self.items() if key != "event")
        return " ".join([self["event"], *fields])


def _to_record(wrapped: Any, method: str, event: Any) -> tuple[Any, Any]:
    return (_Entry(event),), {"extra": {**event, "_logger": wrapped, "_name": method}}


@functools.cache
def _structured() -> Any:
    import structlog  # It is slow to import, and most runs log nothing.

    return structlog.wrap_logger(
        logger, [_to_record], wrapper_class=structlog.stdlib.BoundLogger, context_class=dict
    ).bind()


class _Log:
    def is_heard(self, level: int) -> bool:
        """Whether the host has turned on this level, and given it somewhere to go."""
        if not logger.isEnabledFor(level):
            return False
        own = any(type(handler) is not logging.NullHandler for handler in logger.handlers)
        return own or (logger.propagate and logging.root.hasHandlers())

    def log(self, level: int, event: str, **fields: Any) -> None:
        if self.is_heard(level):
            _structured().log(level, event, **fields)

    info = functools.partialmethod(log, logging.INFO)
    warning = functools.partialmethod(log, logging.WARNING)


log = _Log()
