"""Which of the changes that a batch leaves in a worker's copy must reach the script."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from coordinator.transformers import watch
from coordinator.transformers.deferred import OutOfTurn
from coordinator.transformers.pickling import Packed
from coordinator.transformers.watch import ABSENT, ITEMS, Edit

# Whoever uses one of these attributes of a layer sets it up first.
_SCRATCH = "training", "rope_deltas", "_cache", "_output_capturing_hooks_installed"
_SCRATCH_HOOKS = "transformers.utils.output_capturing", "transformers.modeling_utils"
# TRL turns checkpointing off and on again in each batch, which makes these anew as they were.
_MADE_ANEW = "_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"


class Carried(NamedTuple):
    state: list[Edit]
    activations: list[Edit]  # No batch needs another's, but a callback may read the last one's.


def to_carry(
    nodes: Sequence[Any], changes: list[tuple[Edit, Any]], may_change: bool
) -> Carried | None:
    """Raises `OutOfTurn` if a later batch of the step may have needed one of them."""
    kept = [(edit, was) for edit, was in changes if not _is_scratch(nodes[edit.node], edit, was)]
    for edit, _ in kept:
        if not watch.can_apply(node := nodes[edit.node], edit):
            raise ValueError(
                f"a batch has changed an object of type {type(node).__name__}, in a way that "
                "cannot be brought back from a worker. Keep what should last in numbers, lists, "
                "dicts, tensors or objects with attributes, or change it in a callback."
            )
    carried = Carried([], [])
    for edit, was in kept:
        is_activation = _is_activation(nodes[edit.node], edit, was)
        (carried.activations if is_activation else carried.state).append(edit)
    if carried.state and not may_change:
        raise OutOfTurn
    return carried if kept and may_change else None


def refuse_parameters(packed: Packed) -> None:
    if any(isinstance(each, nn.Parameter) for each in packed.tensors):
        raise ValueError(
            "a batch has made a parameter, which would exist on only one worker. Make it before "
            "`train()`, or in a callback."
        )


def _is_scratch(node: Any, edit: Edit, was: Any) -> bool:
    if edit.key == "requires_grad":
        return False
    if isinstance(node, nn.Parameter) or type(node).__module__.startswith("bitsandbytes"):
        return True  # A quantized layer sets its state up from its weight.
    if isinstance(node, dict) and edit.key is ITEMS:
        new = _new_values(edit, was)
        return bool(new) and all(_is_scratch_hook(each) for each in new)
    # A tensor that is made again with the same elements, as by `weight_norm`, is no change.
    if type(was) is Tensor and type(edit.value) is Tensor and edit.key is not ITEMS:
        return not edit.value.requires_grad and watch.are_equal(was, edit.value)
    is_renewed = edit.key in _MADE_ANEW and was is not ABSENT
    return isinstance(node, nn.Module) and (is_renewed or edit.key in _SCRATCH)


def _is_scratch_hook(value: Any) -> bool:
    return callable(value) and getattr(value, "__module__", None) in _SCRATCH_HOOKS


def _is_activation(node: Any, edit: Edit, was: Any) -> bool:
    """Layers and hooks leave tensors for the loss. No later batch can use one that has a graph."""
    if isinstance(node, dict) and edit.key is ITEMS:
        new = _new_values(edit, was)
        return bool(new) and all(_has_graph(each) and each.ndim for each in new)
    return (
        isinstance(node, nn.Module) and _has_graph(edit.value) and not isinstance(was, int | float)
    )


def _has_graph(value: Any) -> bool:
    return type(value) is Tensor and value.grad_fn is not None


def _new_values(edit: Edit, was: list[Any]) -> list[Any]:
    old = {*map(id, was[1::2])}
    return [each for each in edit.value[1::2] if id(each) not in old]
