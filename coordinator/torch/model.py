"""The handle to a hosted module: an object on a server, and a replica in each worker."""

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from coordinator.api.base import BaseCoordinator, session_of
from coordinator.state.handles import PerWorker
from coordinator.torch.replica import Block, Replica
from coordinator.torch.server import Recipe, TorchModel
from workers.common.hosted import Hosted

if TYPE_CHECKING:
    from coordinator import AsyncCoordinator, Coordinator


class Model:
    """Pass it to closures. As on any handle, its calls are awaited in async code."""

    def __init__(self, hosted: Hosted, replica: PerWorker[Replica] | Replica) -> None:
        self._hosted = hosted
        self._replica = replica  # the handle becomes the replica on its way to a worker

    def step(self) -> Block:
        """In a closure: gives the module, in training mode and with the current weights.

        Leaving the block applies its gradients and buffers, once even if the closure is retried.
        Leaving it by an exception applies nothing.
        """
        return self._block(training=True)

    def evaluate(self) -> Block:
        """In a closure: gives the current module in evaluation mode, and changes nothing."""
        return self._block(training=False)

    def state_dict(self) -> Any:
        """The module's own `state_dict`, on the CPU."""
        return self._hosted.weights()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any:
        """Replace the module's weights and buffers. The optimizer keeps its state."""
        return self._hosted.load_weights(state_dict)

    def step_scheduler(self, *metrics: Any) -> Any:
        """Advance a scheduler that was hosted with `scheduler_per_step=False`."""
        return self._hosted.step_scheduler(*metrics)

    def steps(self) -> Any:
        """How many steps have been applied."""
        return self._hosted.steps()

    def learning_rates(self) -> Any:
        """One for each of the optimizer's parameter groups."""
        return self._hosted.learning_rates()

    def __repr__(self) -> str:
        return f"<Model {self._hosted!r}>"

    def _block(self, *, training: bool) -> Block:
        if not isinstance(self._replica, Replica):
            raise RuntimeError(
                "the module runs on the workers: pass the model to a closure, or load its "
                "`state_dict()` into a module of your own"
            )
        return Block(self._hosted, self._replica, training=training)


@overload
def host(
    c: "Coordinator",
    module: Recipe,
    optimizer: Callable[[nn.Module], Optimizer],
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    *,
    scheduler_per_step: bool = True,
    device: str | torch.device = "cpu",
    name: str | None = None,
) -> Model: ...


@overload
def host(
    c: "AsyncCoordinator",
    module: Recipe,
    optimizer: Callable[[nn.Module], Optimizer],
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    *,
    scheduler_per_step: bool = True,
    device: str | torch.device = "cpu",
    name: str | None = None,
) -> Coroutine[Any, Any, Model]: ...


def host(
    c: BaseCoordinator[Any],
    module: Recipe,
    optimizer: Callable[[nn.Module], Optimizer],
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    *,
    scheduler_per_step: bool = True,
    device: str | torch.device = "cpu",
    name: str | None = None,
) -> Any:
    """Put a module and its optimizer on a server, and a copy of the module in each worker.

    Args:
        module: An `nn.Module`, or a function that builds one. With a function, the weights that
            it gives on the server are the ones that count.
        optimizer: Builds the optimizer from the module.
        scheduler: Builds a learning-rate scheduler from the optimizer.
        scheduler_per_step: Advance it after each step, or else only in `step_scheduler`.
        device: Where the workers keep their copies. The server's is on the CPU.
        name: Its name in checkpoints.
    """
    if not isinstance(c, BaseCoordinator):
        raise TypeError(f"`host` takes the coordinator first, not {type(c).__name__}")
    if not callable(module):
        raise TypeError(f"`module` must be an nn.Module or build one, not {type(module).__name__}")
    # The class itself, or a partial of it, would be handed a module where it expects parameters.
    wrapped = getattr(optimizer, "func", optimizer)
    if not callable(optimizer) or (isinstance(wrapped, type) and issubclass(wrapped, Optimizer)):
        raise TypeError(
            "`optimizer` must be a function of the module, such as "
            "`lambda net: SGD(net.parameters(), lr=0.1)`"
        )
    if not (scheduler is None or callable(scheduler)):
        raise TypeError(
            "`scheduler` must be a function of the optimizer, such as `lambda opt: StepLR(opt, 10)`"
        )
    make_replica = partial(Replica, module, torch.device(device))

    async def create() -> Model:
        arguments = module, optimizer, scheduler, scheduler_per_step
        hosted = await session_of(c).hosting.host(TorchModel, arguments, None, name)
        return Model(hosted, c.per_worker(make_replica))

    return session_of(c).waits.mode.run(create())
