"""A *slot* is an arena that holds one flat. A server owns them, and uses them again and again.

    free -> leased to a worker, which writes it -> reported -> accepted, and added in place -> free

A slot is free once no tensor views it, so nothing has to give it back. An optimizer that keeps a
gradient simply keeps the slot. A slot whose worker is lost before it has reported is never used
again, since that worker's kernels may still be writing.
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from workers.arenas.flats import Flat, size_of
from workers.arenas.memory import HOST, Arena, Device, new_id, window
from workers.wire.protocol.steps import Form

# A GPU has a slot for each of its workers, and this many more. Further sums move to the host.
SPARE_SLOTS = 2
# Until the optimizer has made its state, spare slots leave room for this many gradients.
UNBORN_STATE = 3


@dataclass(eq=False)
class _Slot:
    arena: Arena
    in_use: "weakref.ref[torch.UntypedStorage] | None" = None

    @property
    def is_free(self) -> bool:
        return self.in_use is None or self.in_use() is None


class _Lease(NamedTuple):
    ticket: int
    slot: _Slot
    flat: Flat


class Slots:
    """Owns the slots of one model shard. `home` is its optimizer's device."""

    def __init__(self, home: Device) -> None:
        self.home = home
        self.has_stepped = False
        self._slots: list[_Slot] = []
        self._leases: dict[tuple[int, Form], _Lease] = {}  # Each key begins with a worker's id.
        self._devices: dict[int, Device] = {}  # Of each worker.
        self._reported: weakref.WeakKeyDictionary[Flat, None] = weakref.WeakKeyDictionary()

    @property
    def ids(self) -> list[int]:
        return [each.arena.name.id for each in self._slots]

    def take(self, form: Form, device: Device) -> Flat:
        """A flat for the server's own use. It is in the host's memory if the device is full."""
        return self._flat(form, self._free_slot(size_of(form), device))

    def lease(self, worker: int, form: Form, device: Device) -> tuple[int, Arena]:
        """Returns a ticket. A worker that has not reported its last slot gets the same again."""
        self._devices[worker] = device
        if (lease := self._leases.get((worker, form))) is None:
            slot = self._free_slot(size_of(form), device)
            lease = _Lease(0, slot, self._flat(form, slot))
        lease = self._leases[worker, form] = lease._replace(ticket=new_id())
        self.wait()  # The sum that has freed the slot may still be reading it.
        return lease.ticket, lease.slot.arena

    def written(self, worker: int, form: Form, ticket: int, *, is_whole: bool) -> Flat | None:
        """None if the ticket is not this server's. A report of the whole slot ends the lease."""
        if (lease := self._leases.get((worker, form))) is None or lease.ticket != ticket:
            return None
        flat = replace(lease.flat)
        if is_whole:
            del self._leases[worker, form]
            self._reported[flat] = None
        return flat

    def abandon(self, workers: Iterable[int]) -> None:
        for worker in self._devices.keys() & set(workers):
            del self._devices[worker]
            for key in [key for key in self._leases if key[0] == worker]:
                self._slots.remove(self._leases.pop(key).slot)

    def make_room(self, worker: int, form: Form) -> None:
        """If a sum must move for the worker's next slot, let it do so while the worker computes."""
        if (device := self._devices.get(worker, HOST)) is not HOST:
            self._free_slot(size_of(form), device)

    def wait(self) -> None:
        for device in {each.arena.device for each in self._slots}:
            device.wait()

    def _flat(self, form: Form, slot: _Slot) -> Flat:
        memory = window(slot.arena.memory, 0, slot.arena.name.size, torch.uint8)
        slot.in_use, device = weakref.ref(memory.untyped_storage()), slot.arena.device
        return Flat(form, memory, device, 0 if device is self.home else 2 if device is HOST else 1)

    def _free_slot(self, size: int, device: Device) -> _Slot:
        # Slots of another size date from before a change of the trained parameters.
        self._slots = [it for it in self._slots if it.arena.name.size == size or not it.is_free]
        own = [each for each in self._slots if each.arena.device is device]
        if (slot := next((each for each in own if each.is_free), None)) is not None:
            return slot
        if device is HOST:
            self._slots.append(slot := _Slot(Arena(HOST, size)))
            self.home.speed_up(slot.arena.memory)
            return slot
        if self._may_add(size, device, len(own)):
            with suppress(torch.OutOfMemoryError):
                self._slots.append(slot := _Slot(Arena(device, size)))
                return slot
        # The oldest sum is the widest, and is the last to be needed again.
        if oldest := next(
            (it for it in self._reported if it.is_accepted and it.device is device), None
        ):
            oldest.move_to(self.take(oldest.form, HOST))
        freed = (each for each in own if each.is_free and each.arena.name.size == size)
        return next(freed, None) or self._free_slot(size, HOST)

    def _may_add(self, size: int, device: Device, count: int) -> bool:
        is_expecting = device is self.home and not self.has_stepped
        needed = size * (1 + UNBORN_STATE * is_expecting)
        most = SPARE_SLOTS + max([*self._devices.values()].count(device), 1)
        return not count or (count < most and device.free_bytes() >= needed)
