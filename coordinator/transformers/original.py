"""The script's trainer as the original of the workers' copies, with all that it refers to.

It is pickled once, with its model's layers and without the hosted tensors. Each step and evaluation
then gets a *brief*: the edits that turn that pickle into the trainer as it is now. A change that no
edit can express, such as a new parameter, makes the original *outdated*, and all is hosted afresh.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

import coordinator
from coordinator.transformers import devices, optimizers, pickling, server, watch, weights
from coordinator.transformers.deferred import can_defer
from coordinator.transformers.patches import Descriptions, Patches
from coordinator.transformers.pickling import Packed
from coordinator.transformers.server import Blank, Place
from coordinator.transformers.watch import ITEMS, Edit, Watch
from coordinator.transformers.worker import Brief, Outcome

_STAYING = """
    _eval_dataloaders _hosted _launched _run _tr_loss _trial callback_handler compute_metrics
    eval_dataset model_init train_dataset
"""
_STAYING_KINDS = Optimizer, LRScheduler, DataLoader, coordinator.Coordinator
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


class Outdated(Exception):
    """The arguments are the objects that no pickle of the original can keep up with."""


class Sent(NamedTuple):
    brief: Brief
    nodes: list[Any]  # Those that the brief has added.


class Original:
    """Owns the trainer's pickle, and the edits since. `tensors` are the ones to host."""

    def __init__(
        self,
        trainer: Any,
        optimizer: Any,
        extra: Any,
        unsendable: list[Any],
        differing: Callable[[Descriptions], list[Any]],
    ) -> None:
        self._trainer, self._unsendable = trainer, unsendable
        self._patches = Patches(self._dumps(trainer, {})[1], differing)
        packed, self._nodes = self._dumps((trainer, extra, self._patches.current()), {})
        self._known = {id(each): at for at, each in enumerate(self._nodes)}
        self._layers = [each for each in self._nodes if isinstance(each, nn.Module)]
        self._layout = self._current_layout()
        built = optimizer and optimizers.described(optimizer, self.why_unsent_to_server)
        self.parameters = len([*trainer.model.parameters()])  # The model's own come first.
        self.names, self.momenta = self._hosted_names(packed, built)
        self.tensors = [tensor for _, tensor in self.names.values()]
        weights.refuse_hooks(self.tensors)
        # A loss may have parameters of its own. Those of a teacher get no gradient.
        stepped = {*map(id, optimizers.parameters_of(optimizer) if optimizer else ())}
        others = {id(each) for each in self.tensors[self.parameters :] if each.requires_grad}
        self.trained_outside = others & stepped & self._known.keys()
        self.untrainable = others - stepped
        self.packed = self._by_place(packed)
        self.optimizer = built and self._by_place(built)
        self._watch = Watch(self._nodes, self.names.keys())
        tables = ("_parameters", "_buffers", "_modules")
        self._of_layers = {id(vars(each)[key]) for each in self._layers for key in tables}
        self._as_pickled: dict[tuple[int, Any], Any] = {}
        self._edits: dict[tuple[int, Any], Edit] = {}
        self._numbers = itertools.count()

    def places(self) -> list[Place]:
        """What `server.Tensors` takes."""
        rows = zip(self.names.values(), self.trained(), strict=True)
        return [Place(*name, _blank(tensor), flag) for (name, tensor), flag in rows]

    def trained(self) -> list[bool]:
        own, others = self.tensors[: self.parameters], self.tensors[self.parameters :]
        outside = [id(each) in self.trained_outside and each.requires_grad for each in others]
        return [each.requires_grad for each in own] + outside

    def brief(self, extra: Any, deferred: Container[str] = ()) -> Sent:
        """The attributes in `deferred` are left out. The worker gets `extra` back as it is here."""
        self._catch_up()
        own = vars(self._trainer)
        names = tuple(name for name in own if name in deferred and can_defer(own[name]))
        left_out = {id(each) for name in names for each in _containers(own[name])}
        edits = [
            each
            for each in self._edits.values()
            if id(node := self._nodes[each.node]) not in left_out
            and not (node is self._trainer and each.key in names)
        ]
        packed, nodes = self._dumps((edits, self._patches.current(), extra), self._known)
        if any(isinstance(each, nn.Parameter) for each in packed.tensors):
            raise Outdated
        settings = devices.Arithmetic.of_script(self._trainer.args), RemovableHandle.next_id
        return Sent(Brief(next(self._numbers), pickling.detached(packed), names, *settings), nodes)

    def absorb(self, sent: Sent, outcome: Outcome) -> set[str]:
        """Do what a batch has done. Returns the attributes that it has changed in plain ways."""
        if not outcome.operations and outcome.edits is None:
            return set()
        nodes = [*self._nodes, *sent.nodes]
        for packed in outcome.operations:
            (function, arguments), _ = pickling.loads(packed, nodes, devices.HOST)
            nodes.append(function(*arguments))
        if outcome.edits is None:
            return set()
        (edits, activations), _ = pickling.loads(outcome.edits, nodes, devices.HOST)
        watch.apply(nodes, edits + activations)
        edited = {id(nodes[each.node]) for each in edits}
        assigned = {each.key for each in edits if nodes[each.node] is self._trainer}
        own = vars(self._trainer).items()
        return assigned | {name for name, value in own if edited & {*map(id, _containers(value))}}

    def why_unsent_to_server(self, value: Any) -> str | None:
        if value is self._trainer:
            return "an optimizer's hook runs on a server, which has no trainer"
        return "it stays in the script" if issubclass(type(value), _STAYING_KINDS) else None

    def _dumps(self, value: Any, known: dict[int, int]) -> tuple[Packed, list[Any]]:
        own, history = vars(self._trainer), self._trainer.state.log_history
        staying = {id(own.get(name)) for name in _STAYING.split()} | {id(history)}
        unsendable = {*map(id, self._unsendable)}

        def why_unsent(each: Any) -> str | None:
            if id(each) in staying or issubclass(type(each), _STAYING_KINDS):
                return "it stays in the script"
            return "it changes in a way that cannot be copied" if id(each) in unsendable else None

        names = {id(each): f"the trainer's {name!r}" for name, each in own.items()}
        return pickling.dumps(
            value, known, why_unsent, ChainMap({id(history): "`state.log_history`"}, names)
        )

    def _catch_up(self) -> None:
        changes = self._watch.changes()
        stuck = [each for each, _ in changes if not watch.can_apply(self._nodes[each.node], each)]
        if stuck:
            raise Outdated(*(self._nodes[each.node] for each in stuck if each.key is ITEMS))
        is_structural = any(
            id(self._nodes[each.node]) in self._of_layers or each.key in ("model", "momentum")
            for each, _ in changes
        )
        if is_structural and self._current_layout() != self._layout:
            raise Outdated
        for edit, was in changes:
            as_pickled = self._as_pickled.setdefault(name := (edit.node, edit.key), was)
            self._edits[name] = edit
            if watch.is_same(as_pickled, edit.value, deeply=edit.key is ITEMS):
                del self._edits[name], self._as_pickled[name]
        self._watch.mark(each for each, _ in changes)
        self._watch.settle()

    def _norms(self) -> list[Any]:
        """The server merges the batches' statistics of these. Other buffers are ordinary nodes."""
        kind = nn.modules.batchnorm._BatchNorm  # noqa: SLF001
        return [
            each for each in self._layers if isinstance(each, kind) and each.track_running_stats
        ]

    def _current_layout(self) -> object:
        norms = [
            (each.momentum, *(id(getattr(each, key)) for key in _STATISTICS))
            for each in self._norms()
        ]
        return [*map(id, self._trainer.model.parameters())], norms

    def _hosted_names(
        self, packed: Packed, optimizer: Packed | None
    ) -> tuple[dict[int, tuple[tuple[str, str], Tensor]], dict[str, float | None]]:
        """Each hosted tensor by its id, with its layer and key. Also each BatchNorm's momentum."""
        found: dict[int, tuple[tuple[str, str], Tensor]] = {}
        for name, parameter in self._trainer.model.named_parameters(prefix="model"):
            layer, _, key = name.rpartition(".")
            found[id(parameter)] = (layer.replace(".", "/"), key), parameter
        norms = {f"norm {at}": each for at, each in enumerate(self._norms())}
        for layer, key in itertools.product(norms, _STATISTICS):
            found.setdefault(id(buffer := getattr(norms[layer], key)), ((layer, key), buffer))
        # A teacher's parameters are hosted too, and so is whatever the optimizer's hooks use.
        others = [each for each in packed.tensors if isinstance(each, nn.Parameter)]
        for tensor in (*others, *(optimizer.tensors if optimizer else ())):
            found.setdefault(id(tensor), (("others", str(len(found))), tensor))
        return found, {layer: each.momentum for layer, each in norms.items()}

    def _by_place(self, packed: Packed) -> Packed:
        places = {key: at for at, key in enumerate(self.names)}
        tensors = [places.get(id(each), each) for each in packed.tensors]
        return pickling.detached(packed._replace(tensors=tensors))


def _blank(tensor: Tensor) -> Tensor | server.Blank:
    if type(tensor) is not nn.Parameter:
        return tensor
    strides = torch.empty_like(tensor, device="meta").stride()
    return Blank(tensor.shape, strides, tensor.dtype, dict(vars(tensor)))


def _containers(value: Any) -> Iterator[Any]:
    """What a `Deferred` can change in place."""
    if type(value) in (list, Tensor) or isinstance(value, dict):
        yield value
        for each in value.values() if isinstance(value, dict) else ():
            yield from _containers(each)
