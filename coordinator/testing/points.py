"""Named moments in a worker's or server's life, at which a test can step in."""

from greenlet import getcurrent

from coordinator.testing.processes import Thread, current_process, wait
from coordinator.testing.sockets import SimulatedLink
from workers.wire.protocol.base import Message, Reply
from workers.wire.protocol.replicas import CopyState, Entry, Fetch, Posted, Reduce, ShareState
from workers.wire.protocol.server import Capture, Fence, Invoke
from workers.wire.protocol.steps import Accept, BucketsReady, Contribution
from workers.wire.protocol.worker import BatchResult, RunBatch

_ON_ARRIVAL: dict[type, str] = {
    RunBatch: "start",
    Fence: "fence",
    Reduce: "reduce",
    Posted: "fetch",
    Accept: "accept",
    Entry: "apply",
    ShareState: "share",
    CopyState: "copy",
    Capture: "capture",
}


def point(name: str) -> None:
    """Mark a line of a closure or hosted method for `SimulatedCluster.at` and `.reached`.

    Outside a simulated cluster this does nothing.
    """
    process = current_process.get()
    if process is None or not process.is_alive:
        return
    process.world.points_seen.add(name)
    if not (hooks := process.world.points.get(name)):
        return
    for hook in tuple(hooks):
        hook(process)
    if isinstance(getcurrent(), Thread):
        wait(lambda: False, 0)  # A process that the hook has killed or frozen stops on this line.


class MarkedLink(SimulatedLink):
    """Has the points that every closure and every server passes."""

    _last_write = _last_entry = -1

    def send(self, message: Message) -> None:
        if type(message) is BatchResult:
            point("finish")
        elif type(message) is Reply and message.number == self._last_entry:
            point("applied")
        super().send(message)
        if isinstance(message, Invoke | Contribution) and message.stamp is not None:
            self._last_write = message.number
            point("write")
        elif type(message) is BucketsReady:
            point("stream")
        elif type(message) is Fetch:
            point("fetch")

    def receive(self) -> list[Message] | None:
        messages = super().receive()
        for message in messages or ():
            if type(message) is Entry:
                self._last_entry = message.number
            if type(message) in _ON_ARRIVAL:
                point(_ON_ARRIVAL[type(message)])
            elif type(message) is Reply and message.number == self._last_write:
                point("written")
            elif type(message) is Reply and message.descriptors:
                point("map")
        return messages
