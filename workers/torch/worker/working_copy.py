"""A worker's own copy of the module, which is exactly the hosted one whenever a block begins.

Each block starts by undoing all that has happened since the last one began, and then loads what
the servers have. So nothing lasts in a worker, and it does not matter which worker a block gets.
"""

import copy
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workers.arenas import devices
from workers.arenas.memory import HOST
from workers.common.remote.handles import WorkerInfo
from workers.torch.buffers import Changes, Rule, has_extra_state
from workers.torch.layout import ModuleLayout
from workers.torch.messages import Weights, Wish
from workers.torch.recipes import ModuleSource, build_module
from workers.torch.snapshots import Change, Contents, Path, Snapshot, apply_edits
from workers.torch.tensors import Bundle, are_equal, checksums, is_like, moved, widened
from workers.torch.worker.determinism import Determinism
from workers.torch.worker.gradients import FlatWriter
from workers.torch.worker.hollow import build_hollow
from workers.torch.worker.parameters import Delivery, ShardParameters
from workers.worker.context import Context


class Blueprint(NamedTuple):
    """A worker's part of what the user gave `host`."""

    module: ModuleSource
    seed: int
    is_frozen: bool
    shards: int
    buffers: Mapping[str, Rule]
    device: torch.device
    is_narrow: bool
    method: str  # The hosted method that takes the gradients.
    is_deterministic: bool


class WorkingCopy:
    """It is built once in each worker. For each block: `begin`, pull for each shard, and `load`."""

    def __init__(self, blueprint: Blueprint, worker: WorkerInfo | None) -> None:
        self.blueprint, where = blueprint, blueprint.device
        self.determinism = Determinism() if blueprint.is_deterministic else None
        self.module = build_module(*blueprint[:3], shortcut=build_hollow)
        self.layout = layout = ModuleLayout(self.module, blueprint.shards, blueprint.buffers)
        built = {}
        # Until it is known whether the weights will be mapped, they are kept off the device.
        for name, spec in layout.specs.items() if devices.at(where) else ():
            built[name] = (parameter := layout.parameters[name]).detach()
            parameter.data = spec.placeholder(where)
        layout.follow(self.module.to(where))
        self.shards = [ShardParameters(layout, at, where, built) for at in range(blueprint.shards)]
        self.wasted_streams = 0  # Blocks in a row that have changed what they had streamed.
        # This is not a flag, which a closure interrupted at the wrong line would leave set.
        self.borrower: Context | None = None
        self._contents = Contents(self.module)
        self._loaded_whole = {*layout.name_of, *map(id, layout.buffers.values().values())}
        self._as_built = Snapshot(self._contents, self._loaded_whole, ignored=layout.name_of)
        self._snapshot = self._as_built
        self._snapshot_of: object = None
        self._edits: dict[Path, Any] = {}
        self._buffers: tuple[Weights | None, Mapping[str, Any]] = None, {}
        self._writers: dict[int, tuple[bytes, FlatWriter]] = {}
        self._blocks = 0  # Since the parameters last got other memory.
        self._is_watched = False
        self._unwatched: tuple[bool, bool] | None = None  # How to judge the last block's changes.
        self._checksums: dict[str, int] = {}

    def begin(self, access: Delivery, with_tables: bool, round: int | None) -> list[str]:
        """Returns the names of what the last block has changed, if that has yet to be told."""
        changes, unwatched, self._unwatched = self._snapshot.changes(), self._unwatched, None
        names = self._meant_to_last(changes, *unwatched) if changes and unwatched else []
        if changes:
            self._snapshot.restore()
        return names + [it for each in self.shards for it in each.begin(access, with_tables, round)]

    def wishes(self) -> dict[int, Wish]:
        """What is still to be pulled from each shard."""
        before = [each.bindings for each in self.shards]
        wishes = {at: wish for at, each in enumerate(self.shards) if (wish := each.wish())}
        if before != [each.bindings for each in self.shards]:
            self._snapshot.follow_moves()
            self._blocks = 0
        return wishes

    def load(self, is_strict: bool) -> bool:
        """False if the weights have changed meanwhile, and must be pulled again."""
        if not all([each.load() for each in self.shards]):  # noqa: C419
            return False
        first, layout, where = self._first, self.layout, self.blueprint.device
        if first.edits.keys() != self._edits.keys():  # A restore may have taken an edit back.
            self._as_built.restore()
            self._edits = {}
        apply_edits(self.module, first.edits, where, self._edits)
        if first.other_state:
            self.module.load_state_dict(first.other_state, strict=False)
        if self._buffers[0] is not first:
            self._buffers = (
                first,
                first.buffers if where.type == "cpu" else Bundle(first.buffers).to(where),
            )
        is_in_place = layout.buffers.load(self._buffers[1], where)
        layout.buffers.note_loaded()
        for shard in self.shards:
            trained = shard.trained
            for name in shard.names:
                (parameter := layout.parameters[name]).grad = None
                if parameter.requires_grad != (name in trained):
                    parameter.requires_grad_(name in trained)
        present = [each.bindings for each in self.shards], first.evaluating
        if first.edits or first.other_state or not is_in_place or present != self._snapshot_of:
            layout.set_modes(first.evaluating)
            self._snapshot = Snapshot(self._contents, self._loaded_whole)
            self._snapshot_of = present
        self._watch(is_strict)
        return True

    def given_away(self, pulled: list[Weights]) -> nn.Module:
        """The module, for the script to keep."""
        with torch.inference_mode(False), torch.no_grad():
            self.begin(Delivery.FETCH, True, None)
            for shard, weights in zip(self.shards, pulled, strict=True):
                shard.receive(weights)
                shard.wish()
            self.load(is_strict=False)
        return self.module.eval()

    def writer(self, shard: int) -> FlatWriter:
        """For the parameters that are trained now."""
        latest = (own := self.shards[shard]).latest
        assert latest is not None
        if shard not in self._writers or self._writers[shard][0] != latest.trained:
            key = self.layout.gradient_key(shard, latest.trained, self.blueprint.is_narrow)
            writer = FlatWriter(self.layout.gradients(key), own.device or HOST)
            self._writers[shard] = latest.trained, writer
        return self._writers[shard][1]

    # What a block has done

    def gradients(self) -> dict[str, Tensor]:
        parameters = self.layout.parameters.items()
        found = {name: gradient for name, each in parameters if (gradient := each.grad) is not None}
        # A device that has no arenas may not be able to write into one.
        return found if self.shards[0].device else moved(found, "cpu")

    def differences(self) -> dict[str, Tensor]:
        """Each trained parameter as it was loaded, less what it is now."""
        parameters, found = self.layout.parameters, {}
        for shard in self.shards:
            assert shard.latest is not None
            for name in shard.trained.intersection(shard.names):
                start = widened(shard.latest.values[name])
                found[name] = start - parameters[name].detach().to("cpu", start.dtype)
        return found

    def buffer_changes(self) -> Changes:
        return self.layout.buffers.changes(self._first.buffers, self._first.steps)

    def dropped(self, *, training: bool, keeps_trained: bool) -> list[str]:
        """The names of what the block has changed in a way that it clearly meant to last."""
        if not self._is_watched:
            self._unwatched = training, keeps_trained
            return []
        return self._meant_to_last(self._snapshot.changes(), training, keeps_trained)

    def _meant_to_last(
        self, changes: list[Change], training: bool, keeps_trained: bool
    ) -> list[str]:
        parameters = self.layout.parameters
        left = {self.layout.name_of.get(id(it.new)): it for it in changes if it.is_in_place}
        watched = [name for name in self._checksums if name not in left]
        now = checksums([parameters[name] for name in watched])
        written = [at for at, it in zip(watched, now, strict=True) if it != self._checksums[at]]
        # A cast for the sake of one evaluation is no mistake.
        written += [
            name
            for name, each in left.items()
            if name and (training or each.old.dtype == each.new.dtype)
            if not are_equal(each.old, each.new)
        ]
        kept = {name for each in self.shards for name in each.trained} if keeps_trained else ()
        names = [each.name for each in changes if self._was_meant_to_last(each, training)]
        return [name for name in written if name not in kept] + names

    def _was_meant_to_last(self, change: Change, training: bool) -> bool:
        """Layers also keep caches and flags in their attributes, which they can do without."""
        old, new = change.old, change.new
        if change.is_in_place and id(new) in self.layout.name_of:
            return False
        if change.is_structural:
            return True
        owner = self.layout.layers.get(change.name.rpartition(".")[0])
        is_sent = change.name in self.layout.buffers.places or (owner and has_extra_state(owner))
        if is_sent or not training:
            return False
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return is_like(old, new) and not new.requires_grad and not are_equal(old, new)
        are_numbers = all(isinstance(each, numbers.Number) for each in (old, new))
        return are_numbers and not isinstance(new, bool) and old != new

    @property
    def _first(self) -> Weights:
        assert self.shards[0].latest is not None
        return self.shards[0].latest

    def _watch(self, is_strict: bool) -> None:
        """Changes do no harm, so as a rule only blocks 1, 2, 4 and so on look for them at once."""
        self._blocks += 1
        self._is_watched = is_strict or self._blocks.bit_count() == 1
        shards = self.shards if self._is_watched else []
        names = [name for each in shards for name in each.private if not each.is_lazy(name)]
        found = checksums([self.layout.parameters[name] for name in names])
        self._checksums = dict(zip(names, found, strict=True))


def duplicate(module: nn.Module) -> nn.Module:
    """`deepcopy` refuses an attribute that was computed from a parameter, as by `weight_norm`."""
    tensors = Contents(module).tensors.values()
    return copy.deepcopy(module, {id(each): each.detach() for each in tensors if not each.is_leaf})
