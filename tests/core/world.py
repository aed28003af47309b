"""The core with nothing around it: a test plays every host, worker and server by hand."""

import pickle

from coordinator.core.closure import (
    QUEUED,
    RUNNING,
    STATE_NAMES,
    Closure,
    Function,
    Options,
    Pace,
)
from coordinator.core.effects import Effects
from coordinator.core.machine import Machine
from coordinator.core.settings import Settings
from workers.wire import failures
from workers.wire.messages import (
    Claim,
    Create,
    Ending,
    Exited,
    Fenced,
    Flushed,
    Heartbeat,
    Listening,
    Offer,
    Prepared,
    Ran,
    Sealed,
    Spawn,
)


def closure(size=1, pace=None, placement=None, **options):
    function = Function(0, "step", b"code", pace or Pace())
    return Closure(function, b"arguments", size, Options(**options), placement=placement)


def paced(batch):
    pace = Pace()
    pace.batch = batch
    return pace


def failure(text="on purpose"):
    return failures.capture(ValueError(text))


def states(*closures):
    return [STATE_NAMES[each.state] for each in closures]


class World:
    def __init__(self, workers=1, *, ready=True, **settings):
        self.now = 0.0
        self.machine = Machine(Settings(workers=workers, **settings), Effects())
        self.queue = self.machine.queue
        self.sent, self.events, self.closures = [], [], []
        self.host = next(self.machine.ids)
        self.receive(self.host, Offer("here", None, True))
        if ready:
            self.start_workers()

    def advance(self):
        effects = self.machine.effects
        while True:
            self.machine.advance(self.now)
            self.sent += effects.sends
            self.events += effects.events
            calls = effects.calls
            effects.sends, effects.events, effects.calls = [], [], []
            if not calls:
                return self.check()
            for call in calls:
                call()

    def receive(self, peer, message):
        self.machine.receive(peer, message, self.now)
        self.advance()

    def take_sent(self, kind):
        taken = [message for _, message in self.sent if isinstance(message, kind)]
        self.sent = [pair for pair in self.sent if not isinstance(pair[1], kind)]
        return taken

    def wait(self, seconds):
        """Let time pass as the runtime would, with the host's heartbeats coming."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.machine.effects.deadline)
            self.receive(self.host, Heartbeat())

    @property
    def workers(self):
        return sorted(self.machine.fleet.workers.values(), key=lambda worker: worker.slot.index)

    def worker_of(self, closure):
        return self.machine.fleet.workers[closure.worker]

    def start_workers(self):
        for worker in self.workers:
            if self.machine.expects(worker.id):
                self.machine.connected(worker.id)
            while worker.preparing and not worker.is_doomed:
                self.receive(worker.id, Prepared())

    def start_server(self):
        self.machine.servers.ask(0, lambda number: Create(number, 1, b""), self.now)
        self.advance()
        (server,) = [spawn.id for spawn in self.take_sent(Spawn) if spawn.is_server]
        self.machine.connected(server)
        self.receive(server, Listening("address"))
        self.confirm(server)
        return server

    def confirm(self, server):
        self.receive(server, Fenced(self.machine.servers.fences))

    def put(self, **options):
        new = closure(**options)
        assert self.queue.put(new)
        self.closures.append(new)
        self.advance()
        return new

    def cancel(self, closure):
        self.machine.dispatcher.cancel(closure, self.now)
        self.advance()

    def cancel_all(self):
        self.queue.cancel_all()
        self.advance()

    def answer(self, worker, values=0, seconds=1.0, **rest):
        self.receive(worker.id, Ran([pickle.dumps(at) for at in range(values)], seconds, **rest))

    def finish(self, closure, **rest):
        self.answer(self.worker_of(closure), 1, **rest)

    def fail(self, closure, text="on purpose"):
        self.answer(self.worker_of(closure), ending=Ending.RAISED, failure=failure(text))

    def interrupt(self, closure):
        self.answer(self.worker_of(closure), ending=Ending.INTERRUPTED)

    def claim(self, worker, started, **rest):
        return Claim(worker.batch, started, [pickle.dumps(at) for at in range(started - 1)], **rest)

    def seal(self, worker, started=1, **rest):
        self.receive(self.host, Sealed(worker.id, self.claim(worker, started, **rest)))

    def kill(self, worker, started=1, evicted=False):
        claim = self.claim(worker, started)
        self.receive(self.host, Exited(worker.id, claim, "was killed by SIGKILL", evicted, ""))
        self.receive(self.host, Flushed(worker.id))

    def report(self):
        reported = self.queue.report(self.queue.reports)
        return reported and reported.text

    def check(self):
        """What must hold after every event."""
        queue, fleet = self.queue, self.machine.fleet
        queued = [each for each in self.closures if each.state == QUEUED]
        running = [each for each in self.closures if each.state == RUNNING]
        assert queue.queued == len(queued)
        assert queue.queued_bytes == sum(each.size for each in queued)
        assert queue.inflight == sum(each.generation == queue.generation for each in running)
        assert queue.draining == len(running) - queue.inflight
        assert sum(queue.totals.values()) == queue.scheduled - len(queued) - len(running)
        held = [each.number for each in self.machine._attempts()]
        assert sorted(held) == [each.number for each in running], "each attempt has one holder"
        for barrier in queue.barriers:
            older = [each for each in queued + running if each.number < barrier.number]
            assert barrier.remaining == len(older)
        assert all(worker.state == "idle" for worker in fleet.idle.values())
        if queue.is_recovering or queue.error:
            assert not queue.is_accepting
            assert queue.is_winding_down or not (queue.queued or queue.inflight)
        else:
            assert not queue.draining
        if not (queue.is_recovering or queue.is_closed):
            assert not queue.cancellation_manager.is_cancelled
        if fleet.idle and all(each.placement is None for each in queued):
            assert not queued, "a worker is idle while there is work"
