"""A running closure's words with the coordinator: collectives, feeds, fetches and reports."""

import functools
import operator
import socket
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workers.errors import Interrupted
from workers.wire.messages import (
    EVERY_RANK,
    Awaiting,
    Deliver,
    Give,
    Meet,
    Message,
    Report,
    Seat,
    Terms,
)
from workers.wire.serialization import Buffers, dumps, pack, unpack
from workers.worker.attempts import Attempt

if TYPE_CHECKING:
    from workers.worker.loop import Worker

MAX_REPORT_BYTES = 64 * 1024


def _extreme(pick: Callable[[Any, Any], Any], method: str) -> Callable[[Any, Any], Any]:
    # `clip` is how NumPy, PyTorch and JAX all spell the element-wise minimum and maximum.
    return lambda a, b: a.clip(**{method: b}) if getattr(a, "ndim", 0) else pick(a, b)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": _extreme(min, "max"),
    "max": _extreme(max, "min"),
}


class Inbox:
    """Deliveries may be read before the batch that they are for has begun, or after it."""

    def __init__(self) -> None:
        self._boxes: defaultdict[tuple[int, str | None], deque[Deliver]] = defaultdict(deque)
        self._finished = 0

    def put(self, delivery: Deliver) -> None:
        if delivery.batch > self._finished:
            self._boxes[delivery.batch, delivery.name].append(delivery)

    def box(self, batch: int, name: str | None) -> deque[Deliver]:
        return self._boxes[batch, name]

    def finish(self, batch: int) -> None:
        self._finished = batch
        self._boxes.clear()


class Talk:
    """One attempt's side."""

    def __init__(self, worker: "Worker", attempt: Attempt) -> None:
        self._worker = worker
        self._run = attempt.run
        self._attempt = attempt
        self._taken: set[str] = set()
        self._given: set[str] = set()

    @property
    def seat(self) -> Seat:
        if not isinstance(self._run.role, Seat):
            raise RuntimeError("this closure is not in a gang; start it with `gang`")
        return self._run.role

    def all_reduce(self, value: Any, op: str) -> Any:
        if op not in _OPERATIONS:
            raise ValueError(f"`op` must be one of {', '.join(_OPERATIONS)}, not {op!r}")
        call = f"all_reduce({_form(value)}, op={op!r})"
        values = self._meet(call, [value], audience=0)
        # One member adds them up, in rank order, so that all get the same bits.
        total = [_combine(values, op)] if values else []
        return self._meet(call, total)[0]

    def broadcast(self, value: Any, root: int) -> Any:
        if root not in range(self.seat.size):
            raise ValueError(f"`root` must be a rank below {self.seat.size}, not {root!r}")
        return self._meet(f"broadcast(root={root})", [value] * (self.seat.rank == root))[0]

    def barrier(self) -> None:
        self._meet("barrier()", [])

    def rendezvous(self) -> str:
        if not self.seat.has_rendezvous:
            raise RuntimeError("this gang has no rendezvous; start it with `rendezvous=True`")
        address: str = self._meet("rendezvous", [] if self.seat.rank else [self._free_address()])[0]
        return address

    def take(self, name: str) -> Any:
        check_unused(name, self._terms.feeds, self._taken, "feed")
        self._taken.add(name)
        if not self._worker.inbox.box(self._run.batch, name):
            self._send(Awaiting(name))
        if (value := self._receive(name).value) is None:
            raise Interrupted(f"the partial run was closed without the feed {name!r}")
        return self._unpack(value)

    def give(self, name: str, value: Any) -> None:
        with self._worker.gate.hold():
            payload = pack(value)
        check_unused(name, self._terms.fetches, self._given, "fetch")
        self._given.add(name)
        self._send(Give(name, payload))

    def report(self, value: Any) -> None:
        if len(data := dumps(value)) > MAX_REPORT_BYTES:
            raise ValueError(
                f"a report may take {MAX_REPORT_BYTES:,} bytes, and this one takes {len(data):,}; "
                "return large values, or write them to a hosted object"
            )
        self._send(Report(self._attempt.closure, data))

    @property
    def _terms(self) -> Terms:
        if not isinstance(self._run.role, Terms):
            raise RuntimeError("this closure is not a partial run; start it with `partial_run`")
        return self._run.role

    def _meet(self, call: str, offer: list[Any], audience: int = EVERY_RANK) -> list[Any]:
        """Wait for every member, and return what they offered to this one, in rank order."""
        _ = self.seat
        with self._worker.gate.hold():
            self._send(Meet(call, pack(offer[0], Buffers.PUBLISH) if offer else None, audience))
        values = []
        while (delivery := self._receive(None)).value is not None:
            values.append(self._unpack(delivery.value))
        if delivery.problem is not None:
            raise ValueError(f"{delivery.problem}. Every member must make the same calls.")
        return values

    def _send(self, message: Message) -> None:
        with self._worker.gate.hold():
            self._attempt.has_talked = True
            self._worker.mailbox.send(message, self._attempt)

    def _receive(self, name: str | None) -> Deliver:
        worker = self._worker
        box = worker.inbox.box(self._run.batch, name)
        while not box:
            with worker.gate.hold():
                worker.mailbox.poll(worker.PATIENCE)
            worker.check_cancelled()
            # Shielded or not: what a cancelled closure waits for will never come.
            if not box and (worker.gate.is_cancelled or self._attempt.has_ended):
                raise Interrupted
        return box.popleft()

    def _unpack(self, payload: Any) -> Any:
        with self._worker.gate.hold():
            return unpack(payload)

    def _free_address(self) -> str:
        """On the interface by which this host reaches the coordinator."""
        link = self._worker.mailbox.link
        host = "127.0.0.1" if link.is_local else link.socket.getsockname()[0]
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            return f"tcp://{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"


def check_unused(name: str, declared: list[str], used: set[str], kind: str) -> None:
    """For both ends of a partial run."""
    if name not in declared:
        raise ValueError(f"{name!r} is not a declared {kind}; those are {declared}")
    if name in used:
        raise ValueError(f"the {kind} {name!r} has been used already")


def _form(value: Any) -> str:
    """What must be the same on every member."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key!r}: {_form(value[key])}" for key in value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_form, value)) + "]"
    if getattr(value, "ndim", 0):
        return f"{value.dtype} array of shape {tuple(value.shape)}"
    if hasattr(value, "__float__") or isinstance(value, complex):
        return "number"
    raise TypeError(f"all_reduce takes numbers and arrays, not {type(value).__name__}")


def _combine(values: list[Any], op: str) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _combine([value[key] for value in values], op) for key in first}
    if isinstance(first, list | tuple):
        items = [_combine(list(column), op) for column in zip(*values, strict=True)]
        return getattr(first, "_make", type(first))(items)
    total = functools.reduce(_OPERATIONS[op], (_widened(value, op) for value in values))
    return total / len(values) if op == "mean" else total


def _widened(value: Any, op: str) -> Any:
    dtype = str(getattr(value, "dtype", ""))
    is_narrow = (op == "mean" and "int" in dtype) or (op in ("mean", "sum") and "bool" in dtype)
    # Every library's `sum` widens, where its `+` would wrap or be `or`.
    return value[None].sum(0) if is_narrow else value
