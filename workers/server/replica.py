"""A server among others: following the log, adding up steps, and copying objects.

Every replica applies the same entries in the same order. One that took no part in a step fetches
that step's totals from one that did. Any server can also hand all its objects to another, which is
how a new replica starts, and how objects leave a host that is being taken away.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pickle import PickleBuffer

from workers.common.errors import CheckpointError, ServerLost
from workers.common.machine import memory
from workers.common.machine.cores import SpareCores
from workers.server import digests, fetching
from workers.server.fetching import Fetchable, Job
from workers.server.flows import Flows
from workers.server.objects import Objects
from workers.server.peers import Peers, Send
from workers.server.rounds import Rounds
from workers.steps.contributions import Totals
from workers.wire.protocol.base import Failure, Reply, Request, payload_size
from workers.wire.protocol.replicas import (
    Change,
    CopyState,
    Entry,
    Fetch,
    Forfeit,
    Reduce,
    ReleaseState,
    Roster,
    ShareState,
)
from workers.wire.protocol.server import Commit, Invoke
from workers.wire.protocol.steps import ApplyStep, DiscardSteps
from workers.wire.serialization import failures
from workers.wire.serialization.payloads import Buffers, pack

Later = Callable[[Send], object]  # It begins some work, and passes on its reply when it ends.

# For replicas that are catching up, a server keeps this many steps' totals, or more if they fit.
MIN_KEPT_STEPS, MAX_KEPT_BYTES = 4, 2**30
COPY_HEADROOM = 2.5  # A copy arrives whole, and is then unpacked beside a newly built object.


class Replica:
    """Owns the place in the log, and all that other servers may fetch from this one."""

    def __init__(self, objects: Objects, peers: Peers, flows: Flows, cores: SpareCores) -> None:
        self._objects = objects
        self._peers = peers
        self._fetchable = Fetchable()
        self.rounds = Rounds(objects.reducer, flows, self._prepare, cores)
        self._applied = 0
        self._handover: int | None = None
        self._totals: Totals = {}  # Those of the step that was prepared last.
        self._kept: dict[int, int] = {}  # The bytes of each step that is kept, by entry.
        self._writes: Counter[int] = Counter()

    def must_wait(self, request: Request) -> bool:
        """Whether a worker's request cannot be answered yet."""
        is_early = isinstance(request, Invoke) and request.after > self._applied
        return is_early or (self._handover is not None and not isinstance(request, Fetch))

    def serve_peer(self, fetch: Fetch, send: Send) -> None:
        kind, number, *_ = fetch.key.split()
        if kind == "step" and int(number) <= self._applied and int(number) not in self._kept:
            lost = ServerLost("it fell too far behind the other replicas")
            send(Reply(fetch.number, failure=failures.capture(lost)))
        else:
            self._fetchable.ask(fetch, send)

    def answer(self, request: Request) -> Reply | Later | None:
        """None leaves the request to the objects."""
        match request:
            case Entry():
                return partial(fetching.run, self._apply(request), self._peers)
            case CopyState():
                return partial(fetching.run, self._copy(request), self._peers)
            case Reduce(_, round):
                return partial(self.rounds.reduce, round)
            case Forfeit(_, round):
                self._objects.reducer.open(round).forfeit()
            case Roster():
                self.rounds.join(request)
            case ShareState():
                self._share(request)
            case ReleaseState(_, copy):
                self._fetchable.clear(lambda key: key.startswith(f"copy {copy} "))
                self._handover = None if self._handover == copy else self._handover
            case DiscardSteps(_, below):
                self._discard(below)
                return None
            case _:
                return None
        return Reply(request.number, pack(None))

    # Steps

    def _prepare(self, round: int, totals: Totals) -> Reply:
        self._totals = totals
        return Reply(0, pack(self._objects.reducer.prepare(round, totals)))

    def _apply(self, entry: Entry) -> Job:
        change = entry.change
        if isinstance(change, ApplyStep):
            if entry.source is not None:
                self._prepare(change.round, (yield entry.source, f"step {entry.index}"))
            self._keep_totals(entry)
        changed = self._changed_by(change)
        reply = self._objects.answer(change)
        assert isinstance(reply, Reply)
        self._applied = entry.index
        if isinstance(change, ApplyStep):
            self._discard(below=change.round + 1)
        self._writes.update(changed)
        if entry.wants_digests:
            reply.kernels = digests.kernels()
            for handle in changed & self._objects.by_handle.keys():
                hosted = self._objects.by_handle[handle]
                reply.digests[handle] = digests.digest(hosted, self._writes[handle])
        return reply

    def _changed_by(self, change: Change) -> set[int]:
        if isinstance(change, ApplyStep):
            return {target.handle for target in self._totals}
        return set(change.handles) if isinstance(change, Commit) else {change.handle}

    def _keep_totals(self, entry: Entry) -> None:
        """This comes before the step is applied, as a method may change the total that it gets."""
        kept, key = self._kept, f"step {entry.index}"
        if entry.keep_from is not None:
            self._fetchable.offer(key, lambda: self._totals)
            answer = self._fetchable.answers[key]
            kept[entry.index] = 0 if isinstance(answer, Failure) else payload_size(answer)
        size = sum(kept.values())
        for index in list(kept):
            is_needed = entry.keep_from is not None and index >= entry.keep_from
            if is_needed and (len(kept) <= MIN_KEPT_STEPS or size <= MAX_KEPT_BYTES):
                break
            size -= kept.pop(index)
            del self._fetchable.answers[f"step {index}"]

    def _discard(self, below: int) -> None:
        self.rounds.discard(below)
        self._totals = {}

    # Copies

    def _share(self, request: ShareState) -> None:
        name, files, checks = f"copy {request.copy}", {}, {}
        self._handover = request.copy if request.is_handover else None

        def capture() -> int:
            for handle, hosted in self._objects.by_handle.items():
                checks[handle] = digests.digest(hosted, None)
                captured = self._objects.transfers.capture_for_copy(handle, request.must_be_whole)
                files[handle] = {name: PickleBuffer(data) for name, data in captured.items()}
            return sum(each.raw().nbytes for own in files.values() for each in own.values())

        self._fetchable.offer(f"{name} size", capture)
        self._fetchable.offer(
            f"{name} state", lambda: (files, checks, self._writes), Buffers.BORROW
        )

    def _copy(self, request: CopyState) -> Job:
        if request.source is not None:
            size = yield request.source, f"copy {request.copy} size"
            if (needed := COPY_HEADROOM * size) > (available := memory.available_bytes()):
                raise MemoryError(
                    f"it needs {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} GiB are free"
                )
            files, checks, self._writes = yield request.source, f"copy {request.copy} state"
            # An object that has no recipe has been dropped, and that news is on its way.
            for handle in sorted(files.keys() & request.recipes.keys()):
                recipe = request.recipes[handle]
                copied = self._objects.transfers.take_over(handle, recipe, files.pop(handle))
                if digests.digest(copied, None) != checks[handle]:
                    raise CheckpointError(
                        f"a copy of the {type(copied).__name__} differs from the original. "
                        "Pickling it, or loading its `state_dict`, must give back the same state"
                    )
        self._applied = request.index
        return Reply(0, pack(None))
