"""Refusing a `call` that makes the hosted module another one, with nothing changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from workers.torch import recipes
from workers.torch.server.shard import ModelShard
from workers.torch.snapshots import Change, Contents, Snapshot
from workers.torch.tensors import is_plain


class Journal(TorchDispatchMode):
    """Keeps what some tensors held before their first write. It sees writes through `.data` too.

    A copy of all the weights for each call would cost far more than most calls do.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_run = False  # Whether any operation has.
        self._tensors = tensors
        self._unwritten: dict[int, list[Tensor]] = {}
        self._old: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.has_run:
            self.has_run = True
            for each in filter(is_plain, self._tensors):
                self._unwritten.setdefault(_address(each), []).append(each.detach())
        for at, argument in enumerate(func._schema.arguments):  # noqa: SLF001
            if argument.is_write:
                value = args[at] if at < len(args) else kwargs.get(argument.name)
                for each in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(each, Tensor) and is_plain(each):
                        self._keep(self._unwritten.pop(_address(each), []))
        return func(*args, **kwargs)

    def undo(self) -> None:
        for tensor, values in self._old:
            tensor.copy_(values)

    def _keep(self, tensors: list[Tensor]) -> None:
        self._old += [(each, each.to("cpu", copy=True)) for each in tensors]


@contextmanager
def keeping_the_module(shard: ModelShard) -> Iterator[Journal]:
    layout, states = shard.layout, [each.state for each in shard.optimizers]
    # Walking the state and the lists of parameters would cost more than all the rest of a call.
    groups = [group["params"] for each in shard.optimizers for group in each.param_groups]
    contents = [Contents(each, unopened=[*states, *groups]) for each in shard.optimizers]
    optimizers = [Snapshot(each, ignored=map(id, each.tensors.values())) for each in contents]
    members, evaluating = _parameter_ids(shard.optimizers), layout.evaluating()
    trained = [(each, each.requires_grad) for each in layout.parameters.values()]
    journal = Journal(shard.snapshot.aliases())
    try:
        with journal:
            yield journal
    finally:
        try:
            _check(shard, shard.snapshot.changes(), members)
        except ValueError:
            with torch.no_grad():
                journal.undo()
            for snapshot in (shard.snapshot, *optimizers):
                snapshot.restore()
            layout.set_modes(evaluating)
            for parameter, requires_grad in trained:
                parameter.requires_grad_(requires_grad)
            raise
        if len(layout.evaluating()) == len(layout.layers):  # The call has only evaluated it.
            layout.set_modes(evaluating)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _check(shard: ModelShard, changes: list[Change], groups: list[list[int]]) -> None:
    if (change := next(filter(shard.cannot_follow, changes), None)) is not None:
        raise ValueError(
            f"`call` cannot add, replace, resize or cast {change.name!r}, because workers and "
            "resumed runs build the module afresh. Nothing was changed. Do that in the function "
            "that builds the module, or on `copy.deepcopy(module)`."
        )
    if _parameter_ids(shard.optimizers) != groups:
        raise ValueError(
            "the optimizer's parameter groups are fixed, or a checkpoint would not fit it. "
            "Give it frozen parameters from the start, and set their `requires_grad` later."
        )
    for optimizer in shard.optimizers:
        recipes.refuse_step_hooks(shard.recipe, optimizer)


def _parameter_ids(optimizers: list[Optimizer]) -> list[list[int]]:
    return [[*map(id, group["params"])] for each in optimizers for group in each.param_groups]
