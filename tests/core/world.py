"""The core with nothing around it: a test plays every host, worker and server by hand."""

import pickle

from coordinator.core.closure import (
    QUEUED,
    RUNNING,
    STATE_NAMES,
    BatchSize,
    Closure,
    Function,
    Options,
)
from coordinator.core.queue import Phase
from coordinator.core.settings import Settings
from coordinator.core.state import CoordinatorState
from workers.wire.protocol.server import Create, Fenced, Listening
from workers.wire.protocol.supervisor import (
    BatchClosed,
    Claim,
    Exited,
    Flushed,
    Heartbeat,
    Offer,
    Spawn,
)
from workers.wire.protocol.worker import BatchResult, Ending, Prepared
from workers.wire.serialization import failures


def closure(size=1, batch_size=None, datasets=(), **options):
    function = Function(0, "step", b"code", batch_size or BatchSize())
    return Closure(function, b"arguments", size, Options(**options), datasets=datasets)


def batches_of(count):
    batch_size = BatchSize()
    batch_size.count = count
    return batch_size


def failure(text="on purpose"):
    return failures.capture(ValueError(text))


def states(*closures):
    return [STATE_NAMES[each.state] for each in closures]


class World:
    def __init__(self, workers=1, *, ready=True, **settings):
        self.now = 0.0
        self.core = CoordinatorState(Settings(workers=workers, **settings))
        self.queue, self.fleet = self.core._queue, self.core._fleet
        self.sent, self.events, self.closures, self.barriers = [], [], [], []
        self.managers_cancelled = self.managers_renewed = 0
        self.host = self.core.peers.new_host_id()
        self.receive(self.host, Offer("here", None, True))
        if ready:
            self.start_workers()

    def advance(self):
        effects = self.core.effects
        self.core.set_time(self.now)
        self.core.advance()
        self.sent += effects.sends
        self.events += effects.events
        self.managers_renewed += effects.renew_manager
        effects.sends, effects.events, effects.settled, effects.changed = [], [], [], []
        effects.renew_manager = False
        if effects.cancel_manager:
            effects.cancel_manager = False
            self.managers_cancelled += 1
            self.core.manager_cancelled()
            self.advance()
        self.check()

    def receive(self, peer, message):
        self.core.set_time(self.now)
        self.core.peers.receive(peer, message)
        self.advance()

    def take_sent(self, kind):
        taken = [message for _, message in self.sent if isinstance(message, kind)]
        self.sent = [pair for pair in self.sent if not isinstance(pair[1], kind)]
        return taken

    def wait(self, seconds):
        """Let time pass as the runtime would, with the host's heartbeats coming."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.core.deadline)
            self.receive(self.host, Heartbeat())

    @property
    def workers(self):
        return sorted(self.fleet.workers.values(), key=lambda worker: worker.seat.index)

    def worker_of(self, closure):
        return self.fleet.workers[closure.worker]

    def start_workers(self):
        for worker in self.workers:
            if self.core.peers.expects(worker.id):
                self.core.peers.connected(worker.id)
            while worker.preparing and not worker.is_doomed:
                self.receive(worker.id, Prepared())

    def start_server(self):
        self.core.place("object", {1: b""})
        self.core.ask_servers([Create(0, 1, b"")])
        self.advance()
        (server,) = [spawn.id for spawn in self.take_sent(Spawn) if spawn.is_server]
        self.core.peers.connected(server)
        self.receive(server, Listening("address"))
        self.confirm(server)
        return server

    def confirm(self, server):
        self.receive(server, Fenced(self.core._servers._fences))

    def put(self, **options):
        new = closure(**options)
        assert self.core.submit(new)
        self.closures.append(new)
        self.advance()
        return new

    def put_gang(self, size, rendezvous=False, **options):
        members = [closure(**options) for _ in range(size)]
        if self.core.submit_gang(members, rendezvous):
            self.closures += members
        self.advance()
        return members

    def add_barrier(self):
        earlier = self.closures.copy()
        self.barriers.append((self.core.add_barrier(), earlier))
        return self.barriers[-1][0]

    def cancel(self, closure):
        self.core.cancel([closure])
        self.advance()

    def cancel_all(self):
        self.core.cancel_all()
        self.advance()

    def resize(self, workers):
        self.core.resize(workers)
        self.advance()

    def answer(self, worker, values=0, seconds=1.0, **rest):
        pickled = [pickle.dumps(at) for at in range(values)]
        self.receive(worker.id, BatchResult(pickled, seconds, **rest))

    def finish(self, closure, **rest):
        self.answer(self.worker_of(closure), 1, **rest)

    def fail(self, closure, text="on purpose"):
        self.answer(self.worker_of(closure), ending=Ending.RAISED, failure=failure(text))

    def interrupt(self, closure):
        self.answer(self.worker_of(closure), ending=Ending.INTERRUPTED)

    def claim(self, worker, started, **rest):
        return Claim(worker.batch, started, [pickle.dumps(at) for at in range(started - 1)], **rest)

    def close_batch(self, worker, started=1, **rest):
        self.receive(self.host, BatchClosed(worker.id, self.claim(worker, started, **rest)))

    def kill(self, worker, started=1, evicted=False):
        claim = self.claim(worker, started)
        self.receive(self.host, Exited(worker.id, claim, "was killed by SIGKILL", evicted, ""))
        self.receive(self.host, Flushed(worker.id))

    def report(self):
        reported = self.core.report_error(self.core.errors_reported)
        return reported and reported.text

    def check(self):
        """What must hold after every event."""
        queue, backlog = self.queue, self.core._backlog
        queued = [each for each in self.closures if each.state == QUEUED]
        running = [each for each in self.closures if each.state == RUNNING]
        assert backlog.count == len(queued)
        assert backlog.bytes == sum(each.size for each in queued)
        assert queue.inflight == sum(each.generation == queue.generation for each in running)
        assert queue.draining == len(running) - queue.inflight
        assert queue.totals.settled.total() == queue.totals.scheduled - len(queued) - len(running)
        held = [each.number for each in self.core._attempts()]
        assert sorted(held) == [each.number for each in running], "each attempt has one holder"
        for barrier, earlier in self.barriers:
            assert barrier.has_passed == all(each.is_settled for each in earlier)
        assert all(worker.state == "idle" for worker in self.fleet.idle.values())
        if queue.phase is Phase.ACCEPTING:
            assert queue.error is None and self.managers_cancelled == self.managers_renewed
        elif queue.phase is not Phase.WINDING_DOWN:
            assert not (queued or queue.inflight)
        assert self.core.is_draining or not queue.draining
        if self.fleet.idle and all(each.placement is self.core._any_worker for each in queued):
            assert not queued, "a worker is idle while there is work"
