"""Everything that deletes: leftovers, checkpoints beyond `keep`, and old ones on a full disk.

Two rules hold throughout. Only files that one of our manifests lists are removed, and the newest
whole checkpoint never is.
"""

import contextlib
import errno
from collections.abc import Container, Iterable, Iterator, Mapping

from coordinator.checkpoints.manifest import Bytes, Damaged, Manifest, NewerFormat
from coordinator.checkpoints.slot import Slot
from coordinator.logs import log
from workers.errors import CheckpointError

BLOCK_BYTES = 4096  # Files take whole blocks. Where blocks are larger, a failed write tells us.


def sweep(slots: Iterable[Slot]) -> None:
    for slot in slots:
        if (slot.pending or not slot.committed) and not slot.store.is_link(slot.directory):
            with tolerating("checkpoint_leftovers_not_swept", slot.path):
                slot.sweep()


def prune(older: list[Slot], keep: int, damaged: Container[int]) -> None:
    """After a save, leaves `keep` of the older checkpoints, sound ones before damaged ones."""
    kept = 0
    for slot in sorted(older, key=lambda slot: (slot.number in damaged, -slot.number)):
        with tolerating("checkpoint_not_deleted", slot.path):
            if (manifest := _manifest_if_ours(slot)) is None:
                continue
            if kept < keep:
                kept += 1
                continue
            slot.store.confirm()
            slot.delete(manifest)
            log.info("checkpoint_deleted", path=slot.path)


def write_making_room(
    slot: Slot, manifest: bytes, contents: Mapping[str, Bytes], older: list[Slot]
) -> None:
    """Writes a checkpoint, giving up as few of the `older` ones as that takes."""
    needed = _footprint(memoryview(data).nbytes for data in [manifest, *contents.values()])
    spare = None
    while True:  # Every round but the last deletes a checkpoint.
        free, refusal = slot.store.free_bytes(), None
        if free is None or free >= needed:
            try:
                return slot.write(manifest, contents)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                refusal = error
        if spare is None:
            spare = _spare(older)
        # History is not given up for a save that cannot fit anyway.
        if not spare or (free is not None and free + _regained(spare) < needed):
            raise _no_room(slot.store.location, needed, free, refusal) from refusal
        old, its_manifest = spare.pop(0)
        slot.store.confirm()
        old.delete(its_manifest)
        log.warning("checkpoint_deleted_for_room", path=old.path, needed=needed, free=free)


@contextlib.contextmanager
def tolerating(event: str, path: str) -> Iterator[None]:
    """Logs a failure to tidy up, which is no reason to fail a save or a shutdown."""
    try:
        yield
    except (OSError, CheckpointError) as error:
        log.warning(event, path=path, error=str(error))


def _spare(slots: list[Slot]) -> list[tuple[Slot, Manifest]]:
    """What may go: the damaged ones after the last good one, then the rest from the oldest."""
    # Read back rather than trusted, since it may be about to become the only one.
    for index in reversed(range(len(slots))):
        if slots[index].problem() is None:
            slots = slots[index + 1 :] + slots[:index]
            break
    return [(slot, manifest) for slot in slots if (manifest := _manifest_if_ours(slot))]


def _manifest_if_ours(slot: Slot) -> Manifest | None:
    """None where we cannot tell that we wrote the files: a link, or no manifest we can read."""
    if not slot.store.is_link(slot.directory):
        with contextlib.suppress(Damaged, NewerFormat):
            return slot.manifest()
    return None


def _footprint(sizes: Iterable[int]) -> int:
    return sum(size + -size % BLOCK_BYTES for size in sizes)


def _regained(spare: list[tuple[Slot, Manifest]]) -> int:
    return sum(
        _footprint([len(manifest.encode()), *(file.size for file in manifest.files)])
        for _, manifest in spare
    )


def _no_room(path: str, needed: int, free: int | None, refusal: OSError | None) -> CheckpointError:
    room = "the free space is unknown" if free is None else f"{free:,} bytes are free"
    if refusal is not None:
        room += f", but writing failed with {refusal.strerror!r}"
    return CheckpointError(
        f"no room for a checkpoint in {path}: it needs {needed:,} bytes and {room}. Giving up "
        "old checkpoints cannot make enough, and the last good one is kept. Free some space or "
        "save elsewhere; training can go on."
    )
