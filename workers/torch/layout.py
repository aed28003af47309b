"""Where each of a module's parameters lives: on which shard, and at which place in an arena."""

import functools
import heapq
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workers.arenas.flats import Flat, aligned, regions
from workers.arenas.memory import window
from workers.torch.buffers import ModuleBuffers, Rule
from workers.torch.snapshots import Contents
from workers.torch.tensors import is_plain
from workers.wire.protocol.steps import Form

WEIGHT_ALIGNMENT = 512  # As in PyTorch's own allocators. Less could select other kernels.


class TensorSpec(NamedTuple):
    """A parameter as it was built. Its gradient and its place in an arena have the same strides."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def view(self, memory: Tensor, start: int) -> Tensor:
        return window(memory, start, self.nbytes, self.dtype).as_strided(self.shape, self.strides)

    def placeholder(self, device: torch.device) -> Tensor:
        """It has the right shape, and takes no memory."""
        return torch.zeros(1, dtype=self.dtype, device=device).as_strided(
            self.shape, [0] * len(self.shape)
        )


class ModuleLayout:
    """Each server and worker works this out for itself, from the module as it was built.

    A parameter is known by its first name. A tied one has more, and is still one parameter.
    """

    def __init__(self, module: nn.Module, shards: int, rules: Mapping[str, Rule]) -> None:
        self.specs = specs_of(module)
        self._rules = rules
        self.follow(module)
        self.shard_of = _balance({name: self.parameters[name] for name in self.order}, shards)
        self.gradients = functools.lru_cache(4 * shards)(
            functools.partial(GradientLayout, self.specs)
        )
        self.trained_as_built = self.trained()

    def follow(self, module: nn.Module) -> None:
        """Moving a module to some kinds of device replaces its parameters with other objects."""
        self.layers = dict(module.named_modules())
        self.buffers = ModuleBuffers(module, self._rules)
        self.parameters = dict(module.named_parameters())
        self.order = sorted(self.parameters, key=_naturally)
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.name_of = names
        state = module.state_dict(keep_vars=True)
        # For each key of the `state_dict`, this has its parameter's name. ModuleBuffers have None.
        self.keys = {key: names.get(id(value)) for key, value in state.items()}
        # Some layers, such as packed quantized ones, have state that is neither of those.
        known = names.keys() | map(id, module.buffers())
        self.has_other_state = any(
            id(value) not in known and not key.endswith("_extra_state")
            for key, value in state.items()
        )
        self.sparse, self.tables = _sparse_tables(module, names)

    @functools.cached_property
    def signature(self) -> int:
        """Processes can share memory only if they agree on this."""
        built = self.order, [*self.specs.items()], self.trained_as_built, sorted(self.sparse)
        return zlib.crc32(ascii(built).encode())

    def trained(self) -> bytes:
        """A byte for each parameter in `order`."""
        return bytes([self.parameters[name].requires_grad for name in self.order])

    def names_in(self, mask: bytes) -> list[str]:
        return [*itertools.compress(self.order, mask)]

    def weight_places(self, shard: int) -> tuple[dict[str, int], int]:
        """Where each parameter begins in the shard's arena, and its size. The trained go first."""
        trained, starts, end = set(self.names_in(self.trained_as_built)), {}, 0
        for name in sorted(self.specs, key=lambda name: name not in trained):
            if self.shard_of[name] == shard:
                starts[name], end = end, end + aligned(self.specs[name].nbytes, WEIGHT_ALIGNMENT)
        return starts, end

    def gradient_key(self, shard: int, trained: bytes, is_narrow: bool) -> bytes:
        """Which gradients go in a flat. The others take the general route."""
        names = {name for name in self.names_in(trained) if self.shard_of[name] == shard}
        names -= self.sparse
        bits = (name in names and it.dtype.is_floating_point for name, it in self.specs.items())
        mask = sum(bit << at for at, bit in enumerate((is_narrow, *bits)))
        return mask.to_bytes(len(self.specs) // 8 + 1)

    def shard_of_key(self, key: str) -> int:
        name = self.keys.get(key)
        return 0 if name is None else self.shard_of[name]

    def evaluating(self) -> list[str]:
        return [name for name, layer in self.layers.items() if not layer.training]

    def set_modes(self, evaluating: Iterable[str]) -> None:
        names = set(evaluating)
        for name, layer in self.layers.items():
            if layer.training == (name in names):
                layer.training = name not in names


class GradientLayout:
    """The place of each gradient in a flat. Half precision is added up in float32."""

    def __init__(self, specs: Mapping[str, TensorSpec], key: bytes) -> None:
        mask, by_dtype = int.from_bytes(key), dict[torch.dtype, list[str]]()
        for at, (name, spec) in enumerate(specs.items(), 1):
            if mask >> at & 1:
                wide = spec.dtype if spec.dtype.itemsize >= 4 else torch.float32
                by_dtype.setdefault(torch.bfloat16 if mask & 1 else wide, []).append(name)
        self.names = [name for names in by_dtype.values() for name in names]
        self.extents: list[range] = []  # The bytes of each, in the order of `names`.
        self._strided: list[list[tuple[Any, ...]]] = []
        sizes, end = [], 0
        for dtype, names in by_dtype.items():
            first = end
            self._strided.append([])
            for _, shape, strides in map(specs.__getitem__, names):
                self._strided[-1].append((shape, strides, end // dtype.itemsize))
                self.extents.append(range(end, end + shape.numel() * dtype.itemsize))
                end = aligned(self.extents[-1].stop)
            sizes.append((str(dtype).removeprefix("torch."), end - first))
        self.form = Form(key, tuple(sizes))

    def views(self, flat: Flat) -> list[Tensor]:
        """In the order of `names`. The flat's memory must begin where its storage does."""
        typed = (flat[each].as_strided for each in regions(self.form))
        return [view(*it) for view, own in zip(typed, self._strided, strict=True) for it in own]


def specs_of(module: nn.Module) -> dict[str, TensorSpec]:
    """The parameters that can live in an arena, in an order that is the same in every process.

    One that shares its memory with another tensor cannot, since the two would come apart.
    """
    spans = sorted(
        (each.data_ptr(), each.data_ptr() + _reach(each), id(each))
        for each in Contents(module).tensors.values()
    )
    shared, furthest = set(), (0, 0)
    for start, end, key in spans:
        shared |= {key, furthest[1]} if start < furthest[0] else set()
        furthest = max(furthest, (end, key))
    return {
        name: TensorSpec(each.dtype, each.shape, torch.empty_like(each, device="meta").stride())
        for name, each in sorted(module.named_parameters(), key=lambda item: _naturally(item[0]))
        if type(each) in (Tensor, nn.Parameter) and is_plain(each) and id(each) not in shared
    }


def arena_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Those that `specs_of` names. A worker gets their values from a server."""
    return [*map(dict(module.named_parameters()).__getitem__, specs_of(module))]


def _reach(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _naturally(name: str) -> tuple[list[Any], str]:
    """Layer 9 comes before layer 10, so a bucket's gradients are computed at about one time."""
    return [int(it) if at % 2 else it for at, it in enumerate(re.split("([0-9]+)", name))], name


def _balance(parameters: Mapping[str, Tensor], shards: int) -> dict[str, int]:
    """The largest parameter goes first, each to the shard that has the fewest bytes."""
    loads, shard_of = [(0, index) for index in range(shards)], {}
    for name in sorted(parameters, key=lambda name: -parameters[name].nbytes):
        size, shard_of[name] = loads[0]
        heapq.heapreplace(loads, (size + parameters[name].nbytes, shard_of[name]))
    return shard_of


def _sparse_tables(
    module: nn.Module, names: dict[int, str]
) -> tuple[set[str], dict[str, nn.Module]]:
    """The weights that get sparse gradients, and the layers that need only the rows which they
    look up. One with a tied weight needs all.
    """
    users = Counter(id(it) for layer in module.modules() for it in layer.parameters(recurse=False))
    layers = {
        id(each.weight): each
        for each in module.modules()
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse
    }
    sparse = {key: each for key, each in layers.items() if key in names}
    return {names[key] for key in sparse}, {
        names[key]: each
        for key, each in sparse.items()
        if type(each) in (nn.Embedding, nn.EmbeddingBag) and users[key] == 1
    }
