"""What a supervisor makes of a worker's slate, from one look to the next."""

from collections.abc import Iterator

from workers.slate import CLAIM, RESTARTS, WATCHED, Slate
from workers.wire.messages import Message, Sealed, Timing

LOOKS_AT_A_BATCH = 5


class BatchWatch:
    """A batch is slow if one closure spans two looks, or the batch five. It is then sealed, so
    that other workers can take the rest, and the coordinator starts the closure's `timeout`.
    """

    def __init__(self, worker: int, slate: Slate) -> None:
        self.is_active = False  # whether the last look found it working
        self._worker = worker
        self._slate = slate
        self._claimed = self._watched = self._restarts = 0
        self._looks = 0  # at this batch, after the first
        self._reported = 0  # the last batch whose running closure the coordinator has heard of

    def look(self) -> Iterator[Message]:
        """What to tell the coordinator."""
        words = self._slate.words
        claimed, watched, restarts = words[CLAIM], words[WATCHED], words[RESTARTS]
        if self._watched and self._watched == self._reported:
            if watched != self._watched:  # The result may take long to arrive.
                yield Timing(self._worker, self._watched, is_running=False)
            elif restarts != self._restarts:
                yield Timing(self._worker, watched, is_running=True)
        self.is_active = claimed != self._claimed or bool(watched)
        self._looks = self._looks + 1 if watched == self._watched else 0
        is_slow = self._looks >= (1 if claimed == self._claimed else LOOKS_AT_A_BATCH)
        if is_slow and watched > self._reported:
            claim = self._slate.seal(watched)
            yield Sealed(self._worker, claim)
            if not claim.loading:  # Otherwise its time-out has yet to start.
                self._reported = watched
        self._claimed, self._watched, self._restarts = claimed, watched, restarts
