"""Any order of events keeps the invariants in `World.check`, and leaves nothing unsettled."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.core.world import World, batches_of, closure, failure
from workers.wire.protocol.worker import Ending, Reading, RunBatch

PICK = st.integers(0, 100)


class Events(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(3, max_queued=8, grace=1)
        self.server = self.world.start_server()
        self.batch_size = batches_of(4)
        self.world.core.add_dataset(1, shards=2, seed=0)
        self.outcomes = {}
        self.closed = {}  # by worker and batch: how many closures had started

    def busy(self):
        return [worker for worker in self.world.workers if worker.is_busy]

    def pick_busy(self, pick):
        return self.busy()[pick % len(self.busy())]

    def started(self, worker, pick):
        """A claim that the supervisor could have read: closing a batch stops the worker."""
        most = worker.finished + len(worker.closures)
        fresh = worker.finished + pick % (len(worker.closures) + 1)
        return min(self.closed.get((worker.id, worker.batch), fresh), most)

    def add(self, closure):
        if self.world.core.submit(closure):
            self.world.closures.append(closure)

    @rule(count=st.integers(1, 6), isolate=st.booleans(), timeout=st.sampled_from([None, 0.5]))
    def schedule(self, count, isolate, timeout):
        self.batch_size.count = 4
        for _ in range(count):
            self.add(
                closure(batch_size=self.batch_size, isolate=isolate, timeout=timeout, retries=1)
            )
        self.world.advance()

    @rule(in_epoch=st.booleans())
    def schedule_reader(self, in_epoch):
        self.add(closure(datasets=(1,), in_epoch=in_epoch))
        self.world.advance()

    @rule(size=st.integers(1, 3), rendezvous=st.booleans(), isolate=st.booleans())
    def schedule_gang(self, size, rendezvous, isolate):
        self.world.put_gang(size, rendezvous, isolate=isolate)

    @precondition(busy)
    @rule(pick=PICK, far=PICK, ending=st.sampled_from(Ending), read=st.sampled_from("-tte"))
    def answer(self, pick, far, ending, read):
        worker = self.pick_busy(pick)
        started = self.started(worker, far)
        if started == worker.finished:
            ending = Ending.NOT_STARTED
        is_reader = bool(worker.closures) and bool(worker.closures[0].datasets)
        self.world.answer(
            worker,
            values=started - (ending != Ending.NOT_STARTED),
            seconds=1e-6,
            ending=ending,
            failure=failure() if ending == Ending.RAISED else None,
            readings=[Reading(int(read == "t"), read == "e")] if is_reader and started else [],
        )

    @precondition(busy)
    @rule(pick=PICK, far=PICK)
    def close_batch(self, pick, far):
        worker = self.pick_busy(pick)
        started = self.closed[worker.id, worker.batch] = self.started(worker, far)
        self.world.close_batch(worker, started)

    @precondition(lambda self: self.world.workers)
    @rule(pick=PICK, far=PICK, evicted=st.booleans())
    def lose_worker(self, pick, far, evicted):
        worker = self.world.workers[pick % len(self.world.workers)]
        self.world.kill(worker, self.started(worker, far), evicted)

    @precondition(lambda self: self.world.closures)
    @rule(pick=PICK)
    def cancel(self, pick):
        self.world.cancel(self.world.closures[-1 - pick % len(self.world.closures)])

    @rule(workers=st.integers(1, 4))
    def resize(self, workers):
        self.world.core.resize(workers)
        self.world.advance()

    @rule(what=st.sampled_from(["cancel_all", "add_barrier", "wait", "next_epoch"]))
    def meddle(self, what):
        if what == "wait":
            self.world.wait(0.6)
        elif what == "next_epoch":
            self.world.core.next_epoch([1])
        else:
            getattr(self.world, what)()
        self.world.advance()

    @rule()
    def recover(self):
        self.world.confirm(self.server)
        self.world.start_workers()
        self.world.report()

    @invariant()
    def settled_is_final(self):
        for each in self.world.closures:
            if each in self.outcomes or each.is_settled:
                outcome = each.state, each.value, each.failure
                assert self.outcomes.setdefault(each, outcome) == outcome

    @invariant()
    def work_is_sent_only_in_the_current_generation(self):
        runs = self.world.take_sent(RunBatch)
        assert [run.generation for run in runs] == sorted(run.generation for run in runs)
        assert not (
            runs
            and self.world.queue.draining
            and runs[-1].generation == self.world.queue.generation
        )

    def teardown(self):
        """Once the faults stop, everything settles."""
        world = self.world
        for _ in range(200):
            self.recover()
            for worker in world.workers:
                if worker.is_busy:
                    world.answer(worker, worker.finished + len(worker.closures))
                elif worker.is_doomed:
                    world.kill(worker, started=0)
            world.wait(0.3)
            if all(each.is_settled for each in world.closures) and world.core.is_done():
                return
        raise AssertionError("no progress")


TestEvents = Events.TestCase
TestEvents.settings = settings(
    max_examples=100, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
