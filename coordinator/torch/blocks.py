"""The `with` blocks in which a closure borrows its worker's copy of the module."""

import inspect
import operator
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from coordinator.torch.layout import squared_norms
from coordinator.torch.replica import Replica
from coordinator.torch.server import Weights
from coordinator.torch.tables import LazyTable
from workers.common.hosted import Call, HostedShards
from workers.common.sums import InOrder
from workers.worker.context import current

Kind = Literal["step", "local steps", "evaluate"]


class Block:
    """Reads the weights on the way in, and writes on the way out unless it raises or evaluates."""

    def __init__(self, shards: HostedShards, replica: Replica, kind: Kind, weight: float) -> None:
        self._shards = shards
        self._replica = replica
        self._kind = kind
        self._weight = weight
        self._tables: dict[str, LazyTable] = {}
        self._loan = ExitStack()

    def __enter__(self) -> nn.Module:
        with_tables = self._kind == "local steps"
        if inspect.iscoroutine(pulled := self._pull(with_tables)):
            pulled.close()
            raise TypeError("in an `async def` closure, enter this block with `async with`")
        return self._begin(pulled, with_tables)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._loan:
            if kind is None and self._kind != "evaluate":
                self._write()

    async def __aenter__(self) -> nn.Module:
        # A layer's hook cannot await the rows that it needs, so the tables come whole.
        return self._begin(await self._pull(with_tables=True), with_tables=True)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._loan:
            if kind is None and self._kind != "evaluate":
                await self._write()

    def _pull(self, with_tables: bool) -> Any:
        pairs = zip(self._shards.remotes, self._replica.lacks(with_tables), strict=True)
        return self._shards.call(
            [Call(remote, "pull", (lacks, {})) for remote, lacks in pairs], list
        )

    def _begin(self, pulled: list[Weights | None], with_tables: bool) -> nn.Module:
        with ExitStack() as loan:
            lent = self._replica.lent(pulled, with_tables, training=self._kind != "evaluate")
            module = loan.enter_context(lent)
            for name, layer in self._replica.lazy_tables().items():
                table = LazyTable(layer, partial(self._rows, name))
                self._tables[name] = loan.enter_context(table.watching())
            self._loan = loan.pop_all()
        return module

    def _rows(self, name: str, rows: Tensor | None) -> Tensor:
        remote = self._shards.remotes[self._replica.layout.shard_of[name]]
        found: Tensor = self._shards.call(
            [Call(remote, "rows", ((name, rows), {}))], operator.itemgetter(0)
        )
        return found

    def _write(self) -> Any:
        replica, remotes = self._replica, self._shards.remotes
        gradients = replica.gradients() if self._kind == "step" else replica.differences()
        for name, table in self._tables.items():
            if name in gradients and not (gradients[name].is_sparse or table.is_whole):
                raise RuntimeError(
                    f"the block used all of the sparse table {name!r} through `parameters()`, but "
                    "only the rows that it looked up were current. Read the layer's `weight` first."
                )
        # Every name is there, since all contributions to a step must have one structure.
        updates: list[dict[str, Any]] = [{"gradients": {}, "buffers": InOrder()} for _ in remotes]
        for name, shard in replica.layout.shard_of.items():
            updates[shard]["gradients"][name] = gradients.get(name)
        updates[0]["buffers"].append(replica.buffer_changes())
        if current().step is not None:
            calls = [
                Call(remote, "apply_step", ((update,), {}), self._weight)
                for remote, update in zip(remotes, updates, strict=True)
            ]
        else:
            squares = squared_norms(gradients)
            calls = [
                Call(remote, "apply", ((update, squares), {}))
                for remote, update in zip(remotes, updates, strict=True)
            ]
        return self._shards.call(calls, lambda _: None)
