"""The script's copies of the hosted tensors, which are fetched when first used after a step.

Each is guarded. Its first use fetches it, notes its checksum and lifts the guard: it is then
*lent*. Before the next step or evaluation, the lent tensors whose checksums have changed are sent
back. So any write is seen, and code that uses no tensor costs no transfer.

A guard cannot see a use of an alias, such as a `state_dict` that a callback has kept. A tensor that
has an alias is *held*: it is fetched and lent after every step.

A trained parameter that goes unused for a whole step gives its memory back, until it is fetched.
"""

import ctypes
import mmap
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coordinator.transformers import guards, server

MAX_MESSAGE_BYTES = 2**24  # A larger tensor goes alone.
MIN_EMPTIED_BYTES = 2**16
FETCHED_SINGLY = (
    4  # Code that uses more tensors than this after one step gets all the rest at once.
)

_GLOBAL_HOOKS = "forward", "forward_pre", "backward", "backward_pre"
_LIBC = ctypes.CDLL(None)
_HOOKED = (
    "a parameter has a hook from `register_hook`, which cannot be sent to a worker. Change the "
    "gradient in a step hook of the optimizer instead."
)


class Weights:
    """Owns the guards of `tensors`, which are in the hosted module's order."""

    def __init__(
        self, tensors: list[Tensor], call: Callable[[Any], Any], on_use: guards.Guard
    ) -> None:
        self.tensors = tensors
        self.places = {id(each): at for at, each in enumerate(tensors)}
        self._written: set[int] = set()
        self.on_use = on_use
        self._call = call
        self._lock = threading.RLock()
        self._stale: set[int] = set()
        self._emptied: set[int] = set()
        self._forms = [(each.shape, each.dtype) for each in tensors]
        self._small = {at for at, each in enumerate(tensors) if each.nbytes < MIN_EMPTIED_BYTES}
        self._lent: dict[int, object] = {}  # Their checksums, or None while they are only read.
        self._held: list[int] = []
        self._fetches = 0
        self._is_read_only = False
        # Some parameters share their memory with each other, or with an attribute of their own.
        own = [part for each in tensors for part in (each, *vars(each).values())]
        self._sharers = Counter(_memory(each) for each in own if isinstance(each, Tensor))

    def guard(self) -> None:
        """From here on, the hosted tensors are the ones that count."""
        self._take_back(range(len(self.tensors)))
        self.lend_held()

    def close(self) -> None:
        """A weight that could not be fetched becomes NaN, so that nobody takes it for trained."""
        for each in self.tensors:
            guards.lift(each)
        for at in self._emptied:
            self.tensors[at].data.fill_(torch.nan)

    def send(self, places: Iterable[int]) -> None:
        for part in self.in_messages(places):
            self._call(partial(server.write, {at: self.tensors[at].detach() for at in part}))

    def are_as_hosted(self) -> bool:
        """Whether none has been resized or cast."""
        lent = [(self.tensors[at], self._forms[at]) for at in self._lent]
        refuse_hooks(each for each, _ in lent)
        return all((each.shape, each.dtype) == form for each, form in lent)

    def push(self) -> None:
        with self._lock, guards.unseen():
            now = {at: checksum(self.tensors[at]) for at in self._lent}
            self.send(written := [at for at in now if now[at] != self._lent[at]])
            self._written.update(written)
            self._lent = now

    def changed(self) -> set[int]:
        """Those that differ from what was first hosted, or may."""
        lent = self._lent.items()
        now = {
            at for at, known in lent if known is not None and known != checksum(self.tensors[at])
        }
        return self._written | now

    def note_step(self, changed: Iterable[int]) -> None:
        with self._lock, guards.unseen():
            for at in self._stale - self._emptied - self._small:
                self._empty(at)
            self._stale.update(changed)
            self._written |= self._stale
            self._take_back({*self._lent, *self._held})

    def lend_held(self) -> None:
        self.fetch(self._held)
        for at in self._held:
            self._lend(at)

    def fetch(self, places: Iterable[int] | None = None) -> None:
        with self._lock, guards.unseen(), torch.inference_mode(False):
            wanted = self._stale if places is None else self._stale.intersection(places)
            for part in self.in_messages(sorted(wanted)):
                for at, value in zip(part, self._call(partial(server.read, part)), strict=True):
                    self.tensors[at].data.copy_(value)
                self._stale.difference_update(part)
                self._emptied.difference_update(part)

    @contextmanager
    def read_only(self) -> Iterator[None]:
        """A save uses every tensor, and a large frozen model's checksums would take seconds."""
        self.fetch()
        self._is_read_only = True
        try:
            yield
        finally:
            self._is_read_only = False
            for at in [at for at, known in self._lent.items() if known is None]:
                del self._lent[at]
                self._lend(at) if self._is_held(at) else guards.put(self.tensors[at], self._use)

    def in_messages(self, places: Iterable[int], times: int = 1) -> Iterator[list[int]]:
        part, size = list[int](), 0
        for at in places:
            shape, dtype = self._forms[at]
            own = times * shape.numel() * dtype.itemsize
            if part and size + own > MAX_MESSAGE_BYTES:
                yield part
                part, size = [], 0
            part.append(at)
            size += own
        yield from [part] if part else ()

    def _use(self, tensor: Tensor, is_gradient: bool) -> None:
        self.on_use(tensor, is_gradient)
        if is_gradient:
            return
        with self._lock:
            if (at := self.places[id(tensor)]) not in self._lent:
                self._fetches += at in self._stale
                self.fetch([at] if self._fetches <= FETCHED_SINGLY else None)
                self._lend(at)

    def _lend(self, at: int) -> None:
        guards.lift(tensor := self.tensors[at])
        if at not in self._lent:
            self._lent[at] = None if self._is_read_only else checksum(tensor)

    def _take_back(self, places: Iterable[int]) -> None:
        self._held, self._lent, self._fetches = [], {}, 0
        for at in places:
            self._held += [at] * self._is_held(at)
            guards.put(self.tensors[at], self._use)

    def _empty(self, at: int) -> None:
        """Its pages then read as zeros. Freeing the storage would let a stray read crash."""
        tensor = self.tensors[at]
        is_alone = (
            self._sharers[memory := _memory(tensor)] == 1 and memory and not self._is_held(at)
        )
        if is_alone and tensor.is_cpu and tensor.requires_grad and tensor.is_contiguous():
            start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            self._emptied.add(at)
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)

    def _is_held(self, at: int) -> bool:
        with guards.unseen():
            memory = _memory(self.tensors[at])
        # Python's object for the storage is one more user.
        users = torch._C._storage_Use_Count(memory) if memory else 0  # noqa: SLF001
        return bool(users > max(self._sharers[memory], 1) + 1)


def refuse_hooks(tensors: Iterable[Tensor]) -> None:
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in tensors):  # noqa: SLF001
        raise ValueError(_HOOKED)
    if any(vars(torch.nn.modules.module)[f"_global_{each}_hooks"] for each in _GLOBAL_HOOKS):
        raise ValueError(
            "a hook is registered for all modules, which cannot be sent to a worker. Register it "
            "on the model's layers instead."
        )


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _memory(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not _is_wrapper(tensor)
    return tensor.untyped_storage()._cdata if is_plain else 0  # noqa: SLF001


def checksum(tensor: Tensor) -> object:
    if _is_wrapper(tensor):
        return [checksum(each) for each in vars(tensor).values() if isinstance(each, Tensor)]
    with guards.unseen():
        flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
        return zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0
