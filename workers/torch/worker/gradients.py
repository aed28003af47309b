"""Writing a block's dense gradients into a flat, which is a slot of the server's if that is near.

Between hosts, a hook on each parameter writes every bucket as soon as the backward pass has filled
it. The block may yet change a gradient, by clipping it or by a second `backward()`. So what was
streamed is compared at the end. If it differs, the flat is written again under a new origin.
"""

import bisect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.arenas.flats import Flat, buckets, size_of
from workers.arenas.memory import HOST, Device, new_id
from workers.common.remote.methods import Sharing
from workers.torch.layout import GradientLayout
from workers.torch.messages import Grant
from workers.torch.tensors import are_equal, copy_all, widened
from workers.worker.attempts import Draft

OWN = 0  # It stands in place of a slot's id, for a flat in the worker's own memory.


class FlatWriter:
    """Owns a worker's mappings of the slots of one shard and one layout."""

    def __init__(self, places: GradientLayout, device: Device) -> None:
        self.places = places
        self._device = device
        self._flats: dict[int, Flat] = {}
        self._views: dict[int, list[Tensor]] = {}  # The keys are the flats' addresses.

    @property
    def mapped(self) -> list[int]:
        return [*self._flats]

    def draft(self, answer: Grant | Sharing | None) -> Draft:
        """With no lease, or one whose memory is out of reach, the flat goes in a message."""
        grant, (descriptor,) = answer if isinstance(answer, Sharing) else (answer, [None])
        form, living = self.places.form, [OWN, *grant.living] if grant else self._flats
        for id in self._flats.keys() - living:
            del self._views[self._flats.pop(id).memory.data_ptr()]
        if grant and descriptor:
            device = self._device if grant.arena.device == self._device.name else HOST
            memory = device.map(descriptor, grant.arena.size, is_writable=True)
            self._add(grant.arena.id, memory)
        if grant and grant.arena.id in self._flats:
            return Draft(replace(self._flats[grant.arena.id]), grant.ticket)
        if OWN not in self._flats:
            self._add(OWN, torch.zeros(size_of(form), dtype=torch.uint8, device="cpu"))
        return Draft(replace(self._flats[OWN]))

    def write(
        self, draft: Draft, gradients: Sequence[Tensor | None], weight: float, streamed: set[int]
    ) -> None:
        """`gradients` are in the layout's order. Those at `streamed` are in the flat, or were."""
        flat, views = draft.flat, self.views(draft)
        given = {at: each for at, each in enumerate(gradients) if each is not None}
        if draft.is_written:  # It is the attempt's second block.
            for at, each in given.items():
                views[at].add_(_scaled(each, weight).to(views[at]))
        elif not (streamed and all(_is_in(views[at], given.get(at), weight) for at in streamed)):
            streamed = set()
        if not draft.is_written:
            self.copy(
                draft,
                {at: given[at] for at in given.keys() - streamed} if streamed else given,
                weight,
            )
            for at in range(len(views)) if len(given) < len(views) else ():
                if at not in given:
                    views[at].fill_(-0.0)
        flat.origin = flat.origin if streamed and not draft.is_written else new_id()
        is_full = len(given) == len(views)
        flat.present |= (1 << len(views)) - 1 if is_full else sum(1 << at for at in given)
        draft.is_written = True
        self._device.wait()

    def copy(self, draft: Draft, gradients: Mapping[int, Tensor], weight: float) -> None:
        views = self.views(draft)
        if weight == 1:
            copy_all([views[at] for at in gradients], [*gradients.values()])
        else:  # One product at a time takes no room for a second gradient.
            for at, each in gradients.items():
                views[at].copy_(_scaled(each, weight))

    def views(self, draft: Draft) -> list[Tensor]:
        return self._views[draft.flat.memory.data_ptr()]

    def _add(self, id: int, memory: Tensor) -> None:
        self._flats[id] = flat = Flat(self.places.form, memory, self._device)
        self._views[memory.data_ptr()] = self.places.views(flat)


class BucketStream:
    """One backward pass, as it fills the buckets. `send` writes gradients and announces buckets."""

    def __init__(
        self, places: GradientLayout, send: Callable[[dict[int, Tensor], list[int]], object]
    ) -> None:
        self.streamed: set[int] = set()
        self._places, self._send = places, send
        starts = [each.start for each in buckets(places.form)]
        self._buckets_of = [
            range(bisect.bisect(starts, each.start) - 1, bisect.bisect_left(starts, each.stop))
            for each in places.extents
        ]
        self._missing = [0] * len(starts)
        for own in self._buckets_of:
            for bucket in own:
                self._missing[bucket] += 1
        self._unwritten: dict[int, Tensor] = {}

    @contextmanager
    def hooked(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as hooks:
            for at, name in enumerate(self._places.names):
                register: Any = parameters[name].register_post_accumulate_grad_hook
                hooks.enter_context(register(partial(self._add, at)))
            yield

    def _add(self, at: int, parameter: Tensor) -> None:
        is_new = at not in self.streamed and at not in self._unwritten
        if not (is_new and are_dense([gradient := parameter.grad])):
            return
        assert gradient is not None
        self._unwritten[at] = gradient
        for bucket in self._buckets_of[at]:
            self._missing[bucket] -= 1
        if full := [bucket for bucket in self._buckets_of[at] if not self._missing[bucket]]:
            gradients, self._unwritten = self._unwritten, {}
            self.streamed.update(gradients)
            with torch.no_grad():
                self._send(gradients, full)


def are_dense(gradients: Sequence[Tensor | None]) -> bool:
    are_plain = set(map(type, gradients)) == {Tensor}
    return are_plain and set(map(operator.attrgetter("layout"), gradients)) == {torch.strided}


def _scaled(gradient: Tensor, weight: float) -> Tensor:
    return gradient if weight == 1 else widened(gradient) * weight


def _is_in(view: Tensor, gradient: Tensor | None, weight: float) -> bool:
    return gradient is not None and are_equal(_scaled(gradient, weight).to(view.dtype), view)
