"""A worker's own copy of the module, and keeping it equal to the servers'."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from coordinator.torch import buffers
from coordinator.torch.layout import Digest, ModuleLayout, digest
from coordinator.torch.recipes import build_module
from coordinator.torch.server import Weights
from workers.common.handles import WorkerInfo
from workers.worker.context import Context, current


class Replica:
    """It is built once in each worker, and every block begins by loading it afresh.

    It keeps the last version of the changing weights, so loading them again needs no fetch. Of a
    frozen parameter it keeps only the module's own copy, which it fetches if that differs.
    """

    def __init__(
        self,
        source: nn.Module | Callable[[], nn.Module],
        seed: int,
        shards: int,
        device: torch.device,
        worker: WorkerInfo,
    ) -> None:
        self.module = build_module(source, seed).to(device)
        self.layout = ModuleLayout(self.module, shards)
        self._device = device
        self._weights: list[Weights | None] = [None] * shards
        self._has_tables = False  # Whether those weights include the sparse tables.
        self._changing = self.module.state_dict()  # Emptied, it still has the layers' versions.
        self._changing.clear()
        # For each frozen parameter, its digest and the signs that it has not been written since.
        self._frozen: dict[str, tuple[Digest, tuple[int, int]]] = {}
        for name, parameter in self.layout.parameters.items():
            if not parameter.requires_grad:
                self._frozen[name] = digest(parameter), _write_marks(parameter)
        # This is not a flag, which a closure interrupted at the wrong line would leave set.
        self._borrower: Context | None = None

    def lacks(self, with_tables: bool) -> list[tuple[int | None, dict[str, Digest], bool]]:
        """The arguments of `pull` for each shard."""
        if self._borrower is current():
            raise RuntimeError(
                "this model is already in a `with` block, and a worker has only one copy of it; "
                "end that block first"
            )
        layout = self.layout
        digests: list[dict[str, Digest]] = [{} for _ in self._weights]
        for name, (known, marks) in list(self._frozen.items()):
            if marks == _write_marks(layout.parameters[name]):
                digests[layout.shard_of[name]][name] = known
            else:  # A closure has written to it.
                self._weights[layout.shard_of[name]] = None
                del self._frozen[name]
        is_enough = self._has_tables or not (with_tables and layout.tables)
        versions = [each.version if each and is_enough else None for each in self._weights]
        return [(version, own, with_tables) for version, own in zip(versions, digests, strict=True)]

    @contextmanager
    def lent(
        self, pulled: list[Weights | None], with_tables: bool, training: bool
    ) -> Iterator[nn.Module]:
        context, module = current(), self.module
        self._borrower = context
        try:
            with context.shield():  # Half a load would pass for a whole one in the next closure.
                self._load(pulled, with_tables)
            module.zero_grad()
            module.train(training)
            with torch.set_grad_enabled(training), torch.random.fork_rng(devices=[]):
                self._seed(context)
                yield module
        finally:
            self._borrower = None

    def lazy_tables(self) -> dict[str, nn.Module]:
        """The trained sparse tables that the last load has left out."""
        loaded = {self.layout.keys.get(key) for key in self._changing}
        tables = self.layout.tables.items()
        return {
            name: layer for name, layer in tables if name not in loaded and name not in self._frozen
        }

    def gradients(self) -> dict[str, Tensor]:
        found = {
            name: each.grad
            for name, each in self.layout.parameters.items()
            if each.grad is not None
        }
        if not found:
            raise RuntimeError(
                "the step left no gradient. Call `backward()` inside the `with` block, or use "
                "`model.evaluate()` where nothing is to be learnt."
            )
        return {
            name: (each.coalesce() if each.is_sparse else each).detach().cpu()
            for name, each in found.items()
        }

    def differences(self) -> dict[str, Tensor]:
        """Each trained parameter as it was loaded, less what it is now."""
        parameters, found = self.layout.parameters, {}
        for key, start in self._changing.items():
            if (name := self.layout.keys.get(key)) is not None:
                wide = torch.promote_types(start.dtype, torch.float32)
                found[name] = start.to(wide) - parameters[name].detach().to("cpu", wide)
        return found

    def buffer_changes(self) -> buffers.Changes:
        return buffers.changes(self.module, self._changing)

    def _load(self, pulled: list[Weights | None], with_tables: bool) -> None:
        parameters = self.layout.parameters
        for shard, weights in enumerate(pulled):
            if weights is None:
                continue
            for name in weights.trained:
                self._frozen.pop(name, None)
            for name, (value, known) in weights.frozen.items():
                parameters[name].data = value.to(self._device, copy=True)
                self._frozen[name] = known, _write_marks(parameters[name])
            self._weights[shard] = weights._replace(frozen={})
            self._has_tables = with_tables
        self._changing.clear()
        for weights in self._weights:
            self._changing.update(weights.changing if weights else ())
        if strange := self.module.load_state_dict(self._changing, strict=False).unexpected_keys:
            raise RuntimeError(
                f"the worker's module lacks {strange[0]!r}; build the same one everywhere"
            )
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in self._frozen)

    def _seed(self, context: Context) -> None:
        # Workers are forks of one process, and would otherwise all drop out the same units.
        seed = int(context.rng.spawn(1)[0].integers(2**63))
        if self._device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # Seeding every device is far slower.
        else:
            torch.manual_seed(seed)


def _write_marks(parameter: Tensor) -> tuple[int, int]:
    return parameter._version, parameter.data_ptr()  # noqa: SLF001
