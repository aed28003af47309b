"""One shard of the true module, with its optimizers, and what workers must be told of it.

Every shard builds the whole module and optimizer, and then empties the parameters that are not its
own. Those never get a gradient, so the optimizer passes over them. All else is on the first shard.

The user's code runs here in hooks and in `call`, and may change anything. After it has, `absorb`
finds out what. Each change then reaches the workers and the checkpoints, or else is undone.
"""

from typing import Any

from workers.arenas import devices
from workers.arenas.memory import HOST, Device, new_id
from workers.arenas.slots import Slots
from workers.common.machine import gpus, heap
from workers.common.remote.methods import Sharing
from workers.torch import recipes
from workers.torch.layout import ModuleLayout
from workers.torch.messages import Weights, Wish
from workers.torch.recipes import Recipe
from workers.torch.server import placing
from workers.torch.server.optimizers import ScheduledOptimizer
from workers.torch.server.weights import SharedWeights
from workers.torch.snapshots import ABSENT, Change, Contents, Edits, Snapshot, add_edit, is_data
from workers.torch.tensors import Bundle, checksums, digest, is_like, moved

ELSEWHERE = ...


class ModelShard:
    """With `former`, it takes over the shared memory of the shard that it replaces."""

    def __init__(
        self, recipe: Recipe, index: int, former: tuple[SharedWeights | None, Slots] | None = None
    ) -> None:
        where, self.warnings = placing.choose(recipe)
        self.recipe, self.index = recipe._replace(device=where), index
        self.module = recipes.build_module(recipe.module, recipe.seed, recipe.optimizer is None)
        self.module.zero_grad()
        self.layout = layout = ModuleLayout(self.module, recipe.shards, recipe.buffers)
        self.shapes = {name: each.shape for name, each in layout.parameters.items()}
        self.edits: Edits = {}
        self.steps = 0
        self.gradient_norm: float | None = None
        self._checksums: dict[str, int] = {}  # Of the frozen parameters that have been asked about.
        with placing.explaining_sizes(self.recipe, self.module):
            self.weights, self.slots = former or self._allocate(devices.at(where))
            self._move()
            self._build_optimizers()
        gpus.release_cache()  # These two have what the weights took before they moved.
        heap.release_freed_memory()
        self.buffers_as_built = layout.buffers.forms()
        frozen = {} if recipe.save_frozen else self.frozen_checksums(self.own)
        self.as_built = {name: (each, digest(self.own[name])) for name, each in frozen.items()}

    def _allocate(self, device: Device | None) -> tuple[SharedWeights | None, Slots]:
        weights = SharedWeights(self.layout, self.index, device) if device else None
        return weights, Slots(device or HOST)

    def _move(self) -> None:
        """The parameters go straight into the arena, and other shards' take no room."""
        layout, where = self.layout, self.recipe.device
        if self.weights is not None:
            self.weights.begin_write()
            self.weights.admit(layout.parameters)
            for name, spec in layout.specs.items():
                if layout.shard_of[name] != self.index:
                    layout.parameters[name].data = spec.placeholder(where)
        layout.follow(self.module.to(where))
        self.own = {
            at: it for at, it in layout.parameters.items() if layout.shard_of[at] == self.index
        }
        self._end_write(only_trained=False)

    def _build_optimizers(self) -> None:
        recipe = self.recipe
        self.take_snapshot()
        self.as_returned, self.optimizers = recipes.build_optimizers(recipe, self.module)
        self.scheduled = [ScheduledOptimizer(recipe, *each) for each in enumerate(self.optimizers)]
        if problems := self._pass_on(self.snapshot.changes()):
            raise ValueError(
                f"the optimizer's function changed {problems[0].name!r} of the module, and workers "
                "never call it. Do that in the function that builds the module."
            )
        for name, parameter in self.layout.parameters.items():
            if name not in self.own:
                parameter.data = parameter.data.new_empty(0)
                for optimizer in self.optimizers:
                    optimizer.state.pop(parameter, None)
        self.note_load()

    # What workers read

    def weights_for(self, wish: Wish) -> Weights | Sharing:
        layout, own, is_first = self.layout, self.own, self.index == 0
        other = self.state_dict() if is_first and layout.has_other_state else {}
        for key in [key for key in other if layout.keys.get(key) is not None]:
            del other[key]
        by_value = own.keys() if wish.by_value is None else wish.by_value
        found = self.frozen_checksums({*wish.checksums, *by_value})
        sent = (it for it in by_value if it not in found or found[it] != wish.checksums.get(it))
        arena = (
            self.weights.on(self.device_named(wish.device))
            if self.weights and wish.device
            else None
        )
        weights = Weights(
            self.version,
            self.steps,
            layout.signature,
            layout.trained(),
            arena.name if arena else None,
            self.weights.absent if self.weights else frozenset(),
            found,
            Bundle({name: own[name].detach() for name in sent}),
            Bundle(layout.buffers.values() if is_first else {}),
            self.on_host(other),
            self.on_host(self.edits) if is_first else {},
            layout.evaluating() if is_first else [],
        )
        if not (self.weights and arena and arena.descriptor) or arena.name.id == wish.arena:
            return weights
        return Sharing(weights, [arena.descriptor, self.weights.clock.descriptor])

    def device_named(self, name: str | None) -> Device | None:
        """A server whose optimizer is on the CPU leaves the GPUs alone."""
        home = self.slots.home
        if name == home.name:
            return home
        return None if name is None or HOST.name in (name, home.name) else devices.named(name)

    def frozen_checksums(self, names: Any) -> dict[str, int]:
        frozen = [name for name in names if not self.own[name].requires_grad]
        new = [name for name in frozen if name not in self._checksums]
        self._checksums |= zip(new, checksums([self.own[name] for name in new]), strict=True)
        return {name: self._checksums[name] for name in frozen}

    def state_dict(self) -> dict[str, Any]:
        """The module's own, with an ellipsis for whatever is on another shard."""
        state = self.module.state_dict()
        state.update({key: ELSEWHERE for key in state if not self.has(key)})
        return state

    def on_host(self, nest: Any) -> Any:
        """Whoever gets it may have no such device as this server's."""
        return nest if self.recipe.device.type == "cpu" else moved(nest, "cpu")

    def has(self, key: str) -> bool:
        return self.layout.shard_of_key(key) == self.index

    # Changing it

    def begin_write(self) -> None:
        if self.weights is not None:
            self.weights.begin_write()

    def absorb(self, only_trained: bool) -> list[str]:
        """After the user's code may have run. Returns a warning if changes had to be undone."""
        changes = self.snapshot.changes()
        names = [each.name for each in self._pass_on(changes)]
        if names:
            buffers, evaluating = self.layout.buffers.values(), self.layout.evaluating()
            self.snapshot.restore()
            self.layout.buffers.load(buffers, self.recipe.device)
            self.layout.set_modes(evaluating)
        if changes:
            changes.clear()
            self.note_load()
        else:
            self._end_write(only_trained)
        return [_UNDONE.format(each, self.recipe.name) for each in names[:1]]

    def note_load(self) -> None:
        """A `state_dict` has been loaded. Workers load the same, so it makes no edits."""
        del self.snapshot  # It would pass for the user's own hold on a parameter's old memory.
        self._end_write(only_trained=False)
        self.take_snapshot()

    def take_snapshot(self) -> None:
        buffers = self.layout.buffers.values().values()
        self.snapshot = Snapshot(Contents(self.module), [*self.layout.name_of, *map(id, buffers)])

    def cannot_follow(self, change: Change) -> bool:
        """Whether the change makes it another module than workers and a resumed run would build."""
        if change.is_in_place and id(change.new) in self.layout.name_of:
            return not is_like(change.old, change.new)
        is_new = change.path[-2:-1] == ("_buffers",) and change.old is ABSENT
        return change.is_structural or (is_new and change.name in self.module.state_dict())

    def _pass_on(self, changes: list[Change]) -> list[Change]:
        """Make edits of all the changes or of none. Returns those that stand in the way."""
        problems = [each for each in changes if self.cannot_follow(each)]
        edits = [
            each
            for each in changes
            if not (each.is_structural or each.path[-1] == "training")
            and not (each.is_in_place and id(each.new) in self.layout.name_of)
            and each.name not in self.layout.buffers.places
        ]
        problems += [each for each in edits if not is_data((each.path, each.new))]
        for change in () if problems else edits:
            add_edit(self.edits, change)
        return problems

    def _end_write(self, only_trained: bool) -> None:
        # A version is never repeated, not even by the object that replaces this one at a restore.
        self.version = self.weights.version if self.weights else new_id()
        kept = self._checksums.items() if only_trained else ()
        self._checksums = {name: each for name, each in kept if not self.own[name].requires_grad}
        if self.weights is not None:
            self.weights.end_write(self.own, only_trained)


_UNDONE = (
    "a change to {!r} of {!r} cannot reach the workers, so it was undone, with all other changes "
    "to attributes at that time. Add hooks and layers in the function that builds the module."
)
