"""A shard's parameters in an arena, which the optimizer writes and the host's workers read.

Only the server writes, and only while no step is being computed. In case something else does, a
*clock* in shared memory moves before each write. A reader that finds it moved has to start over.

Every other GPU of the host gets a *mirror* of the arena, which is refreshed when it is asked for.
"""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from workers.arenas.memory import HOST, Arena, Device, combine, new_id
from workers.torch.layout import ModuleLayout
from workers.torch.tensors import places_of


class SharedWeights:
    """Owns the arena, the clock and the mirrors. They outlast a restore."""

    def __init__(self, layout: ModuleLayout, shard: int, device: Device) -> None:
        self._specs = layout.specs
        self._starts, size = layout.weight_places(shard)
        self.arena, self.clock = Arena(device, size or 1), Arena(HOST, 8)
        self.absent: frozenset[str] = frozenset()
        self.version = new_id()
        self._time = self.clock.memory.view(torch.int64).numpy()
        self._places = places_of(
            [self._specs[at].view(self.arena.memory, it) for at, it in self._starts.items()]
        )
        self._storages: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        self._mirrors: dict[Device, Arena] = {}
        self._stale: dict[
            Device, int
        ] = {}  # How many of each mirror's first bytes are out of date.

    def admit(self, parameters: Mapping[str, Tensor]) -> None:
        """Move the parameters into the arena."""
        for name in self._starts:
            parameters[name].data = self._view(name).copy_(parameters[name].detach())

    def begin_write(self) -> None:
        self.version += 1
        self._time[0] = self.version

    def end_write(self, parameters: Mapping[str, Tensor], only_trained: bool) -> None:
        now, self.absent = places_of([parameters[name] for name in self._starts]), frozenset()
        if now != self._places:
            pairs = zip(
                self._starts, zip(*now, strict=True), zip(*self._places, strict=True), strict=True
            )
            self._take_back(parameters, {name for name, new, old in pairs if new != old})
        for device in self._mirrors:
            written = (
                it for it in self._starts if parameters[it].requires_grad or not only_trained
            )
            ends = (self._starts[name] + self._specs[name].nbytes for name in written)
            self._stale[device] = max([self._stale[device], *ends])
        self.arena.device.wait()

    def on(self, device: Device | None) -> Arena | None:
        """The arena from which a worker on that device should read."""
        home = self.arena.device
        if device is None or device is home or HOST in (device, home):
            return self.arena if home is HOST or device is home else None
        if device not in self._mirrors:
            self._mirrors[device] = Arena(device, self.arena.name.size)
            self._stale[device] = self.arena.name.size
        if end := self._stale[device]:
            combine(Tensor.copy_, self._mirrors[device].memory[:end], self.arena.memory[:end])
            self._stale[device] = 0
            home.wait()
            device.wait()
        return self._mirrors[device]

    def _view(self, name: str) -> Tensor:
        view = self._specs[name].view(self.arena.memory, self._starts[name])
        self._storages[name] = weakref.ref(view.untyped_storage())
        return view

    def _take_back(self, parameters: Mapping[str, Tensor], away: set[str]) -> None:
        """A parameter leaves the arena when its `data` is assigned.

        The user's code may have kept the old tensor or the new one, and count on what that holds.
        Such a parameter stays where it is, and is sent to the workers by value.
        """
        left = {}
        for name in [name for name in away if self._storages[name]() is None]:
            each = parameters[name]
            left[name] = weakref.ref(each.untyped_storage()), each.storage_offset(), each.stride()
            each.data = self._view(name).copy_(each.detach())
        for name, (storage, offset, strides) in left.items():
            if (kept := storage()) is None:
                away.remove(name)
            else:
                each = parameters[name]
                each.data = each.new_empty(0).set_(kept, offset, each.shape, strides)
        self.absent = frozenset(away)
