"""Adding up the contributions to an accumulated method.

A contribution is a number or an array, or a nest of them in lists, tuples, dicts and JAX pytrees.
`Sum.of` wraps one, sums are added with `+`, and `result` gives a nest of the same structure again.
Adding uses up both sums. A None in a nest is a missing value: it adds nothing, and stays None if it
is missing everywhere. A model's dense gradients are in no nest, but in `flats`.
"""

import numbers
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from workers.common.values.nests import Gathered, Mismatch, map_leaves
from workers.wire.protocol.steps import Form

_WIDER = {"float16": "float32", "bfloat16": "float32", "bool": "int64"} | {
    f"{sign}int{bits}": "int64" for sign in ("", "u") for bits in (8, 16, 32)
}


@dataclass(frozen=True)
class Sum:
    nest: Any
    weight: float
    flats: dict[Form, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any, weight: float = 1.0) -> "Sum":
        return cls(map_leaves(partial(_wrap, weight), value), weight)

    def __add__(self, later: "Sum") -> "Sum":
        try:
            nest = map_leaves(_add, self.nest, later.nest)
        except Mismatch as mismatch:
            path, one, other = mismatch.args
            raise ValueError(
                f"the contributions to one step differ{path and ' at '}{path}: one has "
                f"{_describe(one)}, and another {_describe(other)}. Give them all one shape, with "
                "None for what is missing."
            ) from None
        both = {at: it + later.flats[at] for at, it in self.flats.items() if at in later.flats}
        return Sum(nest, self.weight + later.weight, self.flats | later.flats | both)

    def result(self, is_mean: bool) -> Any:
        return map_leaves(partial(_unwrap, (self.weight or 1.0) if is_mean else None), self.nest)


@dataclass(frozen=True)
class Leaf:
    total: Any
    dtype: Any  # An array's own dtype, which the total may have been widened from.
    is_ours: bool = False  # Whether we made the total by adding, so that nobody else holds it.

    def __reduce__(self) -> tuple[Any, ...]:
        return Leaf, (self.total, self.dtype)  # It may arrive in memory that is still being sent.


@dataclass(frozen=True)
class Pytree:
    definition: Any
    leaves: list[Any]


def _wrap(weight: float, _: str, value: Any) -> Any:
    if value is None or isinstance(value, Gathered):
        return value
    if isinstance(value, numbers.Number) or (hasattr(value, "dtype") and hasattr(value, "shape")):
        if weight == 0:  # Its value may be the NaN of a mean over nothing.
            return None
        plain: Any = value.detach() if hasattr(value, "detach") else value
        total = plain if weight == 1 else _widen(plain) * weight
        return Leaf(total, getattr(plain, "dtype", None))
    if (jax := sys.modules.get("jax")) is not None:
        leaves, definition = jax.tree_util.tree_flatten(value)
        if not (len(leaves) == 1 and leaves[0] is value):
            return Pytree(definition, Sum.of(leaves, weight).nest)
    raise TypeError(
        f"a contribution holds numbers and arrays, in lists, tuples and dicts, and not a "
        f"{type(value).__name__}. Return such a value from the closure instead."
    )


def _add(path: str, left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    if _describe(left) != _describe(right):
        raise Mismatch(path, left, right)
    if isinstance(left, Gathered):
        return Gathered(left.items + right.items)
    if isinstance(left, Pytree):
        return Pytree(left.definition, map_leaves(_add, left.leaves, right.leaves, path=path))
    dtype = left.dtype if left.dtype == right.dtype else None
    return Leaf(_plus(_widen(left.total), _widen(right.total), left.is_ours), dtype, True)


def _plus(left: Any, right: Any, is_ours: bool) -> Any:
    """Adding in place spares a large allocation, whose page faults cost more than the sum."""
    if getattr(left, "is_sparse", False) and not getattr(right, "is_sparse", False):
        return right + left  # PyTorch adds a sparse tensor to a dense one, but not the reverse.
    is_alike = type(left) is type(right) and hasattr(left, "dtype") and left.dtype == right.dtype
    if is_ours and is_alike:
        left += right
        return left
    return left + right


def _unwrap(divisor: float | None, _: str, node: Any) -> Any:
    if isinstance(node, Pytree):
        return node.definition.unflatten(map_leaves(partial(_unwrap, divisor), node.leaves))
    if not isinstance(node, Leaf):
        return node
    total = node.total if divisor is None else _widen(node.total) / divisor
    if str(node.dtype).endswith("float16"):
        return _cast(total, node.dtype)
    if divisor is None and "int" in str(node.dtype) and total.dtype != node.dtype:
        narrow = _cast(total, node.dtype)
        return narrow if (narrow == total).all() else total
    return total


def _describe(node: Any) -> str:
    """Two nodes can be added if their descriptions are the same."""
    if isinstance(node, Leaf):
        shape = tuple(getattr(node.total, "shape", ()))
        return f"an array of shape {shape}" if shape else "a number"
    if isinstance(node, Pytree):
        return str(node.definition)
    if isinstance(node, dict):
        return f"the keys {', '.join(sorted(map(repr, node)))}"
    return "a list" if isinstance(node, Gathered) else f"a sequence of {len(node)}"


def _widen(value: Any) -> Any:
    """Half precision would lose small contributions, and narrow integers would wrap around."""
    dtype = getattr(value, "dtype", None)
    if (wider := _WIDER.get(str(dtype).removeprefix("torch."))) is None:
        return value
    if hasattr(value, "detach"):
        return value.to(getattr(sys.modules["torch"], wider))
    return value.astype(int if wider == "int64" else wider)  # For `int`, JAX picks its widest.


def _cast(value: Any, dtype: Any) -> Any:
    return value.to(dtype) if hasattr(value, "detach") else value.astype(dtype)
