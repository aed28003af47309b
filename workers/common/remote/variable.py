"""A hosted array, split by rows over the servers. NumPy is imported only when one is used."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn

from workers.common.remote.handles import Handle
from workers.common.remote.hosted import Call, Caller, Remote
from workers.common.remote.methods import SavedShard, accumulated, read_only
from workers.common.values.nests import Gathered
from workers.common.waiting.modes import HasMode, M, waits

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class ArrayShard:
    """One part of a variable, on its server."""

    def __init__(self, value: Any) -> None:
        self.value = value if value.flags.owndata and value.flags.c_contiguous else value.copy()

    @read_only
    def read(self) -> Any:
        return self.value

    @read_only
    def gather(self, rows: Any) -> Any:
        return self.value[rows]

    def assign(self, value: Any) -> None:
        self.value[...] = value

    @accumulated(op="sum")
    def assign_add(self, delta: Any) -> None:
        # Each delta was checked, but a sum of bools or of unsigned bytes is a signed count.
        is_narrow = self.value.dtype.kind in "bu"
        self.value += delta.astype(self.value.dtype, copy=False) if is_narrow else delta

    @accumulated(op="sum")
    def scatter_add(self, updates: Gathered) -> None:
        import numpy

        for rows, delta in updates.items:
            numpy.add.at(self.value, rows, delta)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]

    def __load_shard__(self, state: dict[str, Any], saved: SavedShard) -> None:
        offset = saved.first_row
        rows = state["value"][max(-offset, 0) : len(self.value) - offset]
        self.value[max(offset, 0) : max(offset, 0) + len(rows)] = rows


def blank_shard(shape: tuple[int, ...], dtype: Any) -> ArrayShard:
    """For a checkpoint to be loaded into."""
    import numpy

    return ArrayShard(numpy.empty(shape, dtype))


def made_shard(
    make: Callable[[range], Any], rows: range, shape: tuple[int, ...], dtype: Any
) -> ArrayShard:
    """`shape` is the shard's own."""
    import numpy

    if (value := numpy.asarray(make(rows))).shape != shape:
        raise ValueError(f"the function gave shape {value.shape} for {rows}, which needs {shape}")
    return ArrayShard(value.astype(dtype, order="C", casting="same_kind"))


def row_bounds(rows: int, shards: int) -> list[int]:
    """Shard i has the rows from bound i up to the next. Each has a row, if there are any."""
    shards = max(1, min(shards, rows))
    each, spare = divmod(rows, shards)
    return [at * each + min(at, spare) for at in range(shards + 1)]


def split_rows(array: Any, bounds: list[int]) -> list[Any]:
    return [array[start:end] for start, end in pairwise(bounds)] if array.ndim else [array]


class Variable(Handle, HasMode[M]):
    """An array on the servers. Each shard applies a write as it arrives, so a read that runs
    beside a write may see it on some shards and not yet on others.
    """

    def __init__(
        self, caller: Caller, handle: int, shards: Sequence[Remote], shape: Any, dtype: Any
    ) -> None:
        super().__init__(handle)
        self._caller, self._shards = caller, shards
        self._bounds = row_bounds(shape[0] if shape else 0, len(shards))
        self.shape: tuple[int, ...] = shape
        self.dtype: Any = dtype

    @waits
    def read(self) -> "NDArray[Any]":
        """A copy of the whole array."""
        calls = [Call(shard, "read", ((), {})) for shard in self._shards]
        return self._caller(calls, _joined)

    @waits
    def assign(self, value: "ArrayLike") -> None:
        """Replace the array with `value`, which is broadcast to its shape."""
        return self._write(self._whole("assign", value))

    @waits
    def assign_add(self, delta: "ArrayLike") -> None:
        """Add `delta`, which is broadcast to the array's shape."""
        return self._write(self._whole("assign_add", delta))

    @waits
    def gather(self, rows: "ArrayLike") -> "NDArray[Any]":
        """Read `array[rows]`, moving only those rows."""
        import numpy

        wanted = self._rows(rows)
        split = [(shard, mask, own) for shard, mask, own in self._split(wanted) if own.size]

        def assemble(parts: list[Any]) -> "NDArray[Any]":
            result = numpy.empty(wanted.shape + self.shape[1:], self.dtype)
            for (_, mask, _), part in zip(split, parts, strict=True):
                result[mask] = part
            return result

        calls = [Call(shard, "gather", ((own,), {})) for shard, _, own in split]
        return self._caller(calls, assemble)

    @waits
    def scatter_add(self, rows: "ArrayLike", delta: "ArrayLike") -> None:
        """Add `delta[i]` to row `rows[i]`. Repeated rows add up."""
        wanted = self._rows(rows)
        deltas = self._fit(delta, wanted.shape + self.shape[1:])
        # Every shard is called, so that a retry with other rows counts as a repeat on all of them.
        calls = [
            Call(shard, "scatter_add", ((Gathered([(own, deltas[mask])]),), {}))
            for shard, mask, own in self._split(wanted)
        ]
        return self._write(calls)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self!r} is on the servers; call `read()` for its array")

    def __repr__(self) -> str:
        return f"<variable {self._shards[0].name!r} of {self.dtype}, shape {self.shape}>"

    def _write(self, calls: list[Call]) -> None:
        return self._caller(calls, lambda _: None)

    def _whole(self, method: str, value: Any) -> list[Call]:
        parts = split_rows(self._fit(value, self.shape), self._bounds)
        shards = zip(self._shards, parts, strict=True)
        return [Call(shard, method, ((part,), {})) for shard, part in shards]

    def _split(self, rows: Any) -> Iterator[tuple[Remote, Any, Any]]:
        """For each shard: which of `rows` it has, and its own numbers for those."""
        bounds = self._bounds
        for at, shard in enumerate(self._shards):
            mask = (rows >= bounds[at]) & (rows < bounds[at + 1])
            yield shard, mask, rows[mask] - bounds[at]

    def _fit(self, value: Any, shape: tuple[int, ...]) -> Any:
        """Check here what would otherwise fail on one shard after another has applied it."""
        import numpy

        is_number = isinstance(value, int | float)
        array = numpy.asarray(value, numpy.result_type(value, self.dtype) if is_number else None)
        if not numpy.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{self!r} cannot take {array.dtype}; convert the value first")
        try:
            return array if array.shape == shape else numpy.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(f"{self!r} needs shape {shape} here, not {array.shape}") from None

    def _rows(self, rows: Any) -> Any:
        import numpy

        rows = numpy.asarray(rows)
        if not self.shape:
            raise IndexError(f"{self!r} has no rows")
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(f"rows must be integers, not {rows.dtype}")
        count, rows = self.shape[0], rows.astype(numpy.intp)
        if (outside := rows[(rows < -count) | (rows >= count)]).size:
            raise IndexError(f"{self!r} has no row {outside[0]}")
        return numpy.where(rows < 0, rows + count, rows)


def _joined(parts: list[Any]) -> "NDArray[Any]":
    import numpy

    return parts[0] if len(parts) == 1 else numpy.concatenate(parts)
