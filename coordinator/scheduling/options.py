"""The keywords that every call which schedules closures takes."""

from typing import Any, TypedDict

from coordinator import checks
from coordinator.core import Options

DEFAULT_OPTIONS = Options()


class ScheduleOptions(TypedDict, total=False):
    timeout: float | None
    retries: int
    isolate: bool
    name: str | None


def check_options(
    timeout: Any = None, retries: Any = 3, isolate: Any = False, name: Any = None, **unknown: Any
) -> Options:
    if "args" in unknown:
        raise TypeError("there is no option `args`; the function's arguments follow the function")
    if unknown:
        raise TypeError(
            f"unknown option {min(unknown)!r}. The options are kwargs, timeout, retries, isolate "
            "and name; keyword arguments for the function go in `kwargs={...}`."
        )
    limit = None if timeout is None else checks.seconds("timeout", timeout)
    return Options(limit, checks.count("retries", retries), bool(isolate), checks.label(name))
