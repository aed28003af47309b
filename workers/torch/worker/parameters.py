"""One shard's parameters in a worker. They are the server's own memory, or else a private copy.

Mapping is free, but a write to a mapped parameter is a fault of the process, and the optimizer
must not run meanwhile. So any block that may write, or may overlap the optimizer, gets a copy.
"""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from workers.arenas import devices
from workers.arenas.memory import HOST, Device
from workers.common.machine import gpus, heap
from workers.common.remote.methods import Sharing
from workers.torch.layout import ModuleLayout
from workers.torch.messages import Weights, Wish
from workers.torch.tensors import checksums, copy_all, parts_of


class Delivery(Enum):
    """How a block gets the parameters. Where one way is closed, it takes the next."""

    MAP = "They are read-only views of the server's arena."
    COPY = "They are copied from that arena."
    FETCH = "They come in a message."


class ShardParameters:
    """For each block: `begin`, then `wish` and `receive` until there is no wish, then `load`.

    `built` has the values that the builder gave to parameters which now are placeholders.
    """

    def __init__(
        self, layout: ModuleLayout, shard: int, where: torch.device, built: dict[str, Tensor]
    ) -> None:
        self.latest: Weights | None = None
        self.device: Device | None = devices.at(where)
        self.names = [name for name in layout.order if layout.shard_of[name] == shard]
        self.trained = set(layout.names_in(layout.trained_as_built))
        self.private: list[str] = []  # Those that the block has in the worker's own memory.
        self.bindings = 0  # It rises whenever a parameter gets other memory.
        self._layout, self._shard, self._where = layout, shard, where
        self._built = {name: built[name] for name in self.names if name in built}
        self._arena = 0
        self._views: dict[str, Tensor] = {}
        self._is_on_device = False
        self._clock: Any = None
        self._mapped: dict[str, Tensor] = {}
        self._checksums: dict[str, int] = {}  # Of the frozen parameters in private memory.
        self._round: int | None = None

    @property
    def is_near(self) -> bool:
        """Whether the server's memory is within reach."""
        return self._clock is not None

    @property
    def is_mapped(self) -> bool:
        return bool(self._mapped)

    @property
    def is_current(self) -> bool:
        return self.latest is not None and self.is_near and self._clock[0] == self.latest.version

    def begin(self, access: Delivery, with_tables: bool, round: int | None) -> list[str]:
        """Returns the frozen parameters that an earlier block has written to."""
        self._access, self._with_tables = access, with_tables
        # Within a round, only a write that moves the clock can change anything.
        self._must_ask = round is None or round != self._round or not self.is_current
        self._round, self._asked_round = None, round
        own = [name for name in self.private if name not in self.trained]
        known, parameters = self._checksums, self._layout.parameters
        self._checksums = dict(zip(own, checksums([parameters[it] for it in own]), strict=True))
        return [name for name, now in self._checksums.items() if known.get(name, now) != now]

    def wish(self) -> Wish | None:
        """None once the latest answer has all that the block needs."""
        latest, (mapped, shared) = self.latest, self._plan()
        private = (
            [name for name in self.names if name not in mapped]
            if len(mapped) < len(self.names)
            else []
        )
        if latest is not None:
            self._bind(mapped, private)
        frozen = {it: self._checksums.get(it) for it in private if it not in self.trained}
        by_value = frozenset(it for it in private if it not in shared and not self.is_lazy(it))
        if latest is None or frozen.keys() - latest.checksums.keys():
            version = None
        else:
            lacking = (it for it in by_value if it not in latest.values)
            is_enough = all(frozen.get(it, -1) == latest.checksums.get(it) for it in lacking)
            version = latest.version if is_enough else None
        if version is not None and not self._must_ask:
            return None
        return Wish(version, (self.device or HOST).name, self._arena, frozen, by_value)

    def receive(self, answer: Weights | Sharing | None) -> None:
        self._must_ask = False
        if answer is None:
            return
        weights, descriptors = answer if isinstance(answer, Sharing) else (answer, [None])
        if weights.signature != self._layout.signature:
            raise RuntimeError(
                "the worker's module has other parameters than the server's. The function that "
                "builds it must give the same names, shapes and dtypes everywhere."
            )
        if self.latest is None or weights.trained != self.latest.trained:
            self.trained = set(self._layout.names_in(weights.trained))
        self.latest = weights
        if (arena := weights.arena.id if weights.arena else 0) != self._arena:
            self._views, self._clock = {}, None
            if None not in descriptors:
                self._map(weights, *descriptors)
            self._arena = arena

    def load(self) -> bool:
        """False if the arena has changed during the copy. The values must then be fetched."""
        assert self.latest is not None
        latest, parameters, targets, sources = self.latest, self._layout.parameters, [], []
        has_read = False
        for name in self.private:
            if name not in self.trained:
                if self._checksums.pop(name, None) == latest.checksums[name]:
                    continue
            elif self.is_lazy(name):
                continue
            value = latest.values.get(name)
            has_read |= value is None
            targets += parts_of(parameters[name])
            sources += [self._views[name]] if value is None else parts_of(value)
        copy_all(targets, sources)
        if has_read:
            (self.device or HOST).wait()
            if not self.is_current:
                self._access, self._must_ask = Delivery.FETCH, True
                return False
        self._checksums = {at: it for at, it in latest.checksums.items() if at not in self._mapped}
        for name in self._checksums:
            latest.values.pop(name, None)
        self._round = self._asked_round
        return True

    def is_lazy(self, name: str) -> bool:
        """Whether it is a sparse table of which a block fetches only the rows that it uses."""
        is_table = name in self._layout.tables and name in self.trained
        return is_table and not (self._with_tables or name in self._mapped)

    def _plan(self) -> tuple[dict[str, Tensor], Any]:
        """The views to compute on, and the names of all that the arena can give."""
        if self._access is Delivery.FETCH:
            return {}, ()
        if self.latest is None:  # Most likely the server is on this host.
            hoped: Any = {name: None for name in self.names if name in self._layout.specs}
            return hoped if self._access is Delivery.MAP else {}, hoped
        shared, absent = self._views, self.latest.absent
        shared = {at: it for at, it in shared.items() if at not in absent} if absent else shared
        return shared if self._access is Delivery.MAP and self._is_on_device else {}, shared

    def _map(self, weights: Weights, arena: Any, clock: Any) -> None:
        if weights.arena is not None and arena is not clock:
            self._is_on_device = (
                self.device is not None and self.device.name == weights.arena.device
            )
            device = self.device if self.device and self._is_on_device else HOST
            memory, specs = (
                device.map(arena, weights.arena.size, is_writable=False),
                self._layout.specs,
            )
            starts, _ = self._layout.weight_places(self._shard)
            self._views = {name: specs[name].view(memory, at) for name, at in starts.items()}
        self._clock = HOST.map(clock, 8, is_writable=False).view(torch.int64).numpy()

    def _bind(self, mapped: dict[str, Tensor], private: list[str]) -> None:
        if self.bindings and (mapped is self._mapped or not (mapped or self._mapped)):
            return
        parameters, specs, fresh = self._layout.parameters, self._layout.specs, []
        self.bindings += 1
        for name, view in mapped.items():
            parameters[name].data = view
            self._checksums.pop(name, None)
        for name in private:
            if name in self._built:
                parameters[name].data = self._built[name].to(self._where)
            elif name in self._mapped:
                dtype, shape, strides = specs[name]
                own = torch.empty_strided(shape, strides, dtype=dtype, device=self._where)
                parameters[name].data = own
            if (
                name not in self.trained
                and name not in self._mapped
                and not self._checksums.get(name)
            ):
                fresh.append(name)
        self._checksums |= zip(fresh, checksums([parameters[it] for it in fresh]), strict=True)
        self._mapped, self.private, self._built = mapped, private, {}
        gpus.release_cache()  # The server's slots can use what a private copy has taken.
        heap.release_freed_memory()
