"""Large buffers, and the pool of shared memory that carries them within a host.

A sender copies its buffers into a *segment*, an anonymous file, and passes the descriptor.
The receiver maps it copy-on-write, so what it gets is its own to change, and a retry
still finds the original. The segment's first byte says that it is on loan: the sender
sets it, and the receiver clears it when its last view dies. No message is needed, and a
receiver that is killed only leaves a segment that the pool will evict in time.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Sequence

ALIGNMENT = 64
MIN_SHARED_BYTES = 256 * 1024  # below this a socket is quicker than a mapping
MAX_OPEN_SEGMENTS = 128  # each takes descriptors; further blocks use private memory
MAX_POOLED_SEGMENTS = 32
MAX_POOLED_BYTES = 4 * 2**30

_HEADER = mmap.PAGESIZE
_ON_LOAN, _RETURNED = b"\1", b"\0"


class Descriptor:
    """An open file that a message can carry, closed with its last reference."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False


class Segment(Descriptor):
    def __init__(self, fd: int, capacity: int) -> None:
        super().__init__(fd)
        self.capacity = capacity
        self.loans = 0
        self.block: weakref.ref[Block] | None = None
        _open.add(self)

    def lend(self) -> int:
        self.loans += 1
        os.pwrite(self.fd, _ON_LOAN, 0)
        return self.fd

    def is_reusable(self) -> bool:
        # One byte cannot speak for two borrowers, so a segment lent twice is never reused.
        unowned = self.block is None or self.block() is None
        return unowned and self.loans <= 1 and os.pread(self.fd, 1, 0) == _RETURNED

    def map(self, size: int) -> mmap.mmap:
        return mmap.mmap(self.fd, size, flags=mmap.MAP_PRIVATE, offset=_HEADER)


class Block:
    """`size` bytes that travel beside a message: in a segment, or as chunks of memory."""

    __slots__ = ("__weakref__", "_chunks", "segment", "size")

    def __init__(
        self, size: int, chunks: Sequence[memoryview] = (), segment: Segment | None = None
    ) -> None:
        self.size = size
        self.segment = segment
        self._chunks = chunks

    def chunks(self) -> Sequence[memoryview]:
        if self.segment is not None and not self._chunks:
            return [memoryview(self.segment.map(self.size))]
        return self._chunks

    def view(self) -> memoryview:
        (whole,) = self.chunks()
        return whole


def offsets(sizes: Sequence[int]) -> list[int]:
    """Where each piece starts within a block, and then the block's size."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    return starts


def private_block(size: int) -> Block:
    if size < MIN_SHARED_BYTES:
        return Block(size, [memoryview(bytearray(size))])
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return Block(size, [memoryview(memory)])


def borrowed_block(pieces: Sequence[memoryview]) -> Block:
    """A block of the caller's own memory, for one who sends it before anything changes."""
    chunks = []
    for piece in pieces:
        chunks += [piece, memoryview(bytes(-len(piece) % ALIGNMENT))]
    return Block(sum(map(len, chunks)), chunks)


def copied_block(pieces: Sequence[memoryview], *, shared: bool, pooled: bool) -> Block:
    """A snapshot of the pieces. One that receivers will pass on must not be `pooled`."""
    *starts, size = offsets([len(piece) for piece in pieces])
    block = (shared and _shared_block(size, pooled)) or private_block(size)
    for start, piece in zip(starts, pieces, strict=True):
        if block.segment is None:
            block.view()[start : start + len(piece)] = piece
            continue
        written = 0
        while written < len(piece):
            written += os.pwrite(block.segment.fd, piece[written:], _HEADER + start + written)
    return block


def received_block(fd: int, size: int) -> Block:
    """Take over a lent segment. It goes back when nothing views it any more."""
    segment = Segment(fd, size)
    mapping = segment.map(size)
    weakref.finalize(mapping, _give_back, segment, _forks).atexit = False
    if len(_open) <= MAX_OPEN_SEGMENTS:
        return Block(size, [memoryview(mapping)], segment)
    block = private_block(size)
    block.view()[:] = mapping
    return block


def empty_pool() -> None:
    with _lock:
        _pool.clear()


def _shared_block(size: int, pooled: bool) -> Block | None:
    if size < MIN_SHARED_BYTES or not hasattr(os, "memfd_create"):
        return None
    with _lock:
        segment = (_reuse(size) if pooled else None) or _create(size)
        if segment is None:
            return None
        block = Block(size, segment=segment)
        segment.block, segment.loans = weakref.ref(block), 0
        if pooled:
            _pool.append(segment)
            while len(_pool) > MAX_POOLED_SEGMENTS or _pooled_bytes() > MAX_POOLED_BYTES:
                del _pool[0]
        return block


def _reuse(size: int) -> Segment | None:
    for segment in reversed(_pool):  # the last one used may still be in the cache
        if size <= segment.capacity < 2 * size and segment.is_reusable():
            _pool.remove(segment)
            return segment
    return None


def _create(size: int) -> Segment | None:
    if len(_open) >= MAX_OPEN_SEGMENTS:
        return None
    capacity = size + size // 8  # slack for the next, slightly larger, value; free until touched
    segment = Segment(os.memfd_create("coordinator"), capacity)
    os.ftruncate(segment.fd, _HEADER + capacity)
    return segment


def _pooled_bytes() -> int:
    return sum(segment.capacity for segment in _pool)


def _give_back(segment: Segment, forks: int) -> None:
    # After a fork, either process may outlive the other's view of the mapping.
    if forks == _forks:
        os.pwrite(segment.fd, _RETURNED, 0)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _leave_pool_to_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _pool.clear()


_lock = threading.Lock()
_pool: list[Segment] = []
_open: weakref.WeakSet[Segment] = weakref.WeakSet()
_forks = 0
os.register_at_fork(before=_count_fork, after_in_child=_leave_pool_to_parent)
