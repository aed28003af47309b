"""A worker's side: its own copy of the module, and the `with` blocks that borrow it."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from coordinator.torch import buffers
from coordinator.torch.server import Recipe, build
from workers.common.handles import WorkerInfo
from workers.common.hosted import Hosted
from workers.worker.context import Context, current


class Replica:
    """Built once in each worker. A block loads all of its state, so none can spoil the next."""

    def __init__(self, recipe: Recipe, device: torch.device, worker: WorkerInfo) -> None:
        self.module = build(recipe).to(device)
        self._device = device
        self._is_trained = {each: each.requires_grad for each in self.module.parameters()}
        # Not a flag, which a closure that was interrupted at the wrong line would leave set.
        self._borrower: Context | None = None

    @contextmanager
    def lent(self, weights: dict[str, Any], *, training: bool) -> Iterator[nn.Module]:
        context, module = current(), self.module
        if self._borrower is context:
            raise RuntimeError(
                "this model is already in a `with` block, and a worker has only one copy of it; "
                "end that block first"
            )
        self._borrower = context
        try:
            module.load_state_dict(weights)
            for parameter, is_trained in self._is_trained.items():
                parameter.requires_grad_(is_trained)
            module.zero_grad()
            module.train(training)
            with torch.set_grad_enabled(training), torch.random.fork_rng(devices=[]):
                self._seed(context)
                yield module
        finally:
            self._borrower = None

    def update(self, weights: dict[str, Any]) -> tuple[dict[str, Tensor], buffers.Changes]:
        """What the server needs to repeat the step that began with `weights`."""
        gradients = {
            name: parameter.grad.detach().cpu()
            for name, parameter in self.module.named_parameters()
            if parameter.grad is not None
        }
        if not gradients:
            raise RuntimeError(
                "the step left no gradient. Call `backward()` inside the `with` block, or use "
                "`model.evaluate()` where nothing is to be learnt."
            )
        return gradients, buffers.changes(self.module, weights)

    def _seed(self, context: Context) -> None:
        # Workers are forks of one process, and would otherwise all drop out the same units.
        seed = int(context.rng.spawn(1)[0].integers(2**63))
        if self._device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # far quicker than seeding every device
        else:
            torch.manual_seed(seed)


class Block:
    """Reads the weights on the way in. A step that raises nothing writes once on the way out."""

    def __init__(self, hosted: Hosted, replica: Replica, *, training: bool) -> None:
        self._hosted = hosted
        self._replica = replica
        self._training = training
        self._loan = ExitStack()

    def __enter__(self) -> nn.Module:
        if inspect.iscoroutine(weights := self._hosted.weights()):
            weights.close()
            raise TypeError("in an `async def` closure, enter this block with `async with`")
        return self._begin(weights)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._loan:
            if self._training and kind is None:
                self._write()

    async def __aenter__(self) -> nn.Module:
        return self._begin(await self._hosted.weights())

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._loan:
            if self._training and kind is None:
                await self._write()

    def _begin(self, weights: dict[str, Any]) -> nn.Module:
        self._weights = weights
        return self._loan.enter_context(self._replica.lent(weights, training=self._training))

    def _write(self) -> Any:
        return self._hosted.apply(*self._replica.update(self._weights))
