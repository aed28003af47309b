"""The arithmetic of `all_reduce`, for numbers and arrays in lists, tuples and dicts."""

import functools
import operator
from collections.abc import Callable
from typing import Any


def _extreme(pick: Callable[[Any, Any], Any], method: str) -> Callable[[Any, Any], Any]:
    # `clip` is how NumPy, PyTorch and JAX all spell the element-wise minimum and maximum.
    return lambda a, b: a.clip(**{method: b}) if getattr(a, "ndim", 0) else pick(a, b)


OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": _extreme(min, "max"),
    "max": _extreme(max, "min"),
}


def describe(value: Any) -> str:
    """The structure, shapes and dtypes, which must be the same on every member."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key!r}: {describe(value[key])}" for key in value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    if getattr(value, "ndim", 0):
        return f"{value.dtype} array of shape {tuple(value.shape)}"
    if hasattr(value, "__float__") or isinstance(value, complex):
        return "number"
    raise TypeError(f"all_reduce takes numbers and arrays, not {type(value).__name__}")


def combine(values: list[Any], op: str) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: combine([value[key] for value in values], op) for key in first}
    if isinstance(first, list | tuple):
        items = [combine(list(column), op) for column in zip(*values, strict=True)]
        return getattr(first, "_make", type(first))(items)
    total = functools.reduce(OPERATIONS[op], (_widened(value, op) for value in values))
    return total / len(values) if op == "mean" else total


def _widened(value: Any, op: str) -> Any:
    dtype = str(getattr(value, "dtype", ""))
    is_narrow = (op == "mean" and "int" in dtype) or (op in ("mean", "sum") and "bool" in dtype)
    # Every library's `sum` widens, where its `+` would wrap or be `or`.
    return value[None].sum(0) if is_narrow else value
