"""A model shard's state in a checkpoint, and putting it together from other shards than its own.

The keys of the state are a stored format. Later releases read them, and earlier ones wrote fewer.
The keys of the second optimizer end in "-1", and so on.
"""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from workers.common.errors import CheckpointError
from workers.common.snapshot.paths import check_fit
from workers.torch.server.shard import ELSEWHERE, ModelShard
from workers.torch.snapshots import apply_edits
from workers.torch.tensors import digest

_OF_OPTIMIZERS = "optimizer", "scheduler", "optimizer_attributes", "settings", "scheduler_steps"


def state_of(shard: ModelShard) -> dict[str, Any]:
    layout = shard.layout
    now = shard.frozen_checksums(shard.as_built)
    unsaved = {
        name: its for name, (checksum, its) in shard.as_built.items() if now.get(name) == checksum
    }
    module = shard.state_dict()
    for key, value in list(module.items()):
        if value is ELSEWHERE or layout.keys.get(key) in unsaved:
            del module[key]
    state: dict[str, Any] = {"module": module}
    for at, each in enumerate(shard.scheduled):
        own = each.state() | {"groups": _groups(shard, each.optimizer)}
        state |= {_key(key, at): value for key, value in own.items()}
    forms = layout.buffers.forms().items()
    return state | {
        "steps": shard.steps,
        "gradient_norm": shard.gradient_norm,
        "kinds": _kinds(shard),
        "trained": {name: each.requires_grad for name, each in shard.own.items()},
        "unsaved": unsaved,
        "resized": {name: form for name, form in forms if form != shard.buffers_as_built[name]},
        "edits": [*shard.edits.items()],
        "evaluating": layout.evaluating(),
    }


def load(shard: ModelShard, state: dict[str, Any]) -> None:
    _put_in_our_order(shard, state)
    unsaved = {name: each for name, each in state.get("unsaved", {}).items() if name in shard.own}
    for name, saved_digest in unsaved.items():
        if digest(shard.own[name]) != saved_digest:
            raise CheckpointError(
                f"the frozen parameter {name!r} was not saved, and the module now has another "
                "value for it. Build the module as the saving run did, with the same `seed`."
            )
    shard.begin_write()
    shard.edits |= dict(state.get("edits", ()))
    apply_edits(shard.module, shard.edits, shard.recipe.device, {})
    # A buffer may have grown, or have been None when the module was built.
    for name, form in state.get("resized", {}).items() if shard.index == 0 else ():
        shard.layout.buffers.places[name].set(
            form and torch.empty(form[0], dtype=form[1]), shard.recipe.device
        )
    weights = copy.copy(state["module"])
    for key, value in shard.module.state_dict().items():
        if not shard.has(key) or shard.layout.keys.get(key) in unsaved:
            weights[key] = value
        elif shard.layout.keys.get(key) and key in weights:
            check_fit(key, weights[key], value)
    shard.module.load_state_dict(weights)
    state.setdefault("scheduler_steps", state["steps"] if shard.recipe.scheduler_per_step else None)
    for at, each in enumerate(shard.scheduled):
        each.load({key: state[_key(key, at)] for key in _OF_OPTIMIZERS if _key(key, at) in state})
    for name, is_trained in state.get("trained", {}).items():
        if name in shard.own:
            shard.own[name].requires_grad_(is_trained)
    shard.layout.set_modes(state.get("evaluating", shard.layout.evaluating()))
    shard.steps, shard.gradient_norm = state["steps"], state.get("gradient_norm")
    shard.note_load()


def gather(shard: ModelShard, whole: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    """Add what is this shard's of one saved shard to `whole`, which is empty for the first."""
    _put_in_our_order(shard, part)
    module = part["module"]
    for key in [key for key in module if not shard.has(key)]:
        del module[key]
    whole = whole or part
    whole["module"].update(module)
    for number, optimizer in enumerate(shard.optimizers):
        names = [name for group in _groups(shard, optimizer) for name in group]
        moments = part[_key("optimizer", number)]["state"]
        for index in [at for at in moments if at >= len(names) or names[at] not in shard.own]:
            del moments[index]
        whole[_key("optimizer", number)]["state"].update(moments)
    for key in ("trained", "unsaved"):
        whole.setdefault(key, {}).update(part.get(key, {}))
    return whole


def _put_in_our_order(shard: ModelShard, state: dict[str, Any]) -> None:
    # One optimizer would load another's state without a word, and fail at the next step.
    if state["kinds"] != _kinds(shard):
        saved, wanted = (
            " and ".join(kinds) or "no optimizer" for kinds in (state["kinds"], _kinds(shard))
        )
        raise CheckpointError(f"it was saved with {saved}, but is hosted with {wanted}")
    for at, optimizer in enumerate(shard.optimizers):
        ours = _groups(shard, optimizer)
        _reorder(state[_key("optimizer", at)], state.pop(_key("groups", at), ours), ours)


def _reorder(optimizer: dict[str, Any], theirs: list[list[str]], ours: list[list[str]]) -> None:
    """An optimizer knows parameters by their places, which differ if it was built from a set."""
    if theirs == ours:
        return
    if [*map(set, theirs)] != [*map(set, ours)]:
        raise CheckpointError(
            "the optimizer's parameter groups hold other parameters than in the saving run. Build "
            "them as that did, or load the weights alone with `load_state_dict`."
        )
    place = {name: at for at, name in enumerate(name for group in ours for name in group)}
    places = [place[name] for group in theirs for name in group]
    optimizer["state"] = {
        places[key] if isinstance(key, int) else key: each
        for key, each in optimizer["state"].items()
    }
    for group in optimizer["param_groups"]:
        group.pop("param_names", None)


def _key(key: str, optimizer: int) -> str:
    return f"{key}-{optimizer}" if optimizer else key


def _groups(shard: ModelShard, optimizer: Optimizer) -> list[list[str]]:
    names = {id(each): name for name, each in shard.layout.parameters.items()}
    groups = optimizer.param_groups
    return [[names.get(id(each), "") for each in group["params"]] for group in groups]


def _kinds(shard: ModelShard) -> list[str]:
    built = (part for each in shard.scheduled for part in (each.optimizer, each.scheduler))
    return [type(each).__name__ for each in built if each is not None]
