import pytest

from coordinator.core.losses import MAX_EXCUSED
from coordinator.core.staffing import START_TRIES
from tests.core.world import World, batches_of, failure, states
from workers.wire.protocol.supervisor import BatchClosed, Claim, Kill, Recall, Spawn
from workers.wire.protocol.worker import Ending, Prepared, RunBatch


def batch_of(count, workers=1, **options):
    """A world in which one worker has `count` closures in hand."""
    world, batch_size = World(1, ready=False), batches_of(count)
    closures = [world.put(batch_size=batch_size, **options) for _ in range(2 * count)]
    world.start_workers()
    for surplus in closures[count:]:  # a worker takes at most half of the queue
        world.cancel(surplus)
    world.core.resize(workers)
    world.advance()
    world.start_workers()
    return world, world.workers[0], closures[:count]


def test_batches_double_while_calls_are_short_and_shrink_when_they_are_not():
    world, batch_size = World(1, ready=False), batches_of(1)
    for _ in range(100):
        world.put(batch_size=batch_size)
    world.start_workers()
    (worker,) = world.workers
    for seconds in (1e-6, 1e-6, 1e-6, 1.0):
        world.answer(worker, len(worker.closures), seconds)
    assert [len(run.calls) for run in world.take_sent(RunBatch)] == [1, 2, 4, 8, 1]


def test_a_slow_closure_holds_back_neither_results_nor_the_rest_of_its_batch():
    world, worker, closures = batch_of(4, workers=2)
    world.close_batch(worker, started=2)
    assert states(*closures) == ["succeeded", "running", "running", "queued"]
    assert closures[2].worker != worker.id
    world.answer(worker, values=2)
    assert states(*closures[:2]) == ["succeeded", "succeeded"]


def test_news_of_a_closed_batch_that_arrives_after_its_result_is_ignored():
    world, worker, _ = batch_of(2)
    late = BatchClosed(worker.id, Claim(worker.batch, 0, []))
    world.answer(worker, values=2)
    following = world.put()
    world.receive(world.host, late)
    assert worker.closures == [following]


def test_an_error_in_a_batch_cancels_only_what_came_after_it():
    world, worker, closures = batch_of(3)
    world.answer(worker, values=1, ending=Ending.RAISED, failure=failure())
    assert states(*closures) == ["succeeded", "failed", "cancelled"]


def test_cancelling_an_unstarted_closure_spares_the_one_that_is_running():
    world, worker, closures = batch_of(3)
    world.cancel(closures[1])
    assert [recall.index for recall in world.take_sent(Recall)] == [1]
    world.close_batch(worker, started=1)
    world.wait(60)
    assert states(*closures) == ["running", "cancelled", "queued"]
    assert not world.take_sent(Kill)


def test_an_error_raised_while_being_cancelled_touches_nothing_else():
    world = World(1)
    unwanted, other = world.put(), world.put()
    world.cancel(unwanted)
    world.fail(unwanted)
    assert states(unwanted, other) == ["failed", "running"]


def test_a_worker_that_is_being_killed_gets_no_more_work():
    world = World(1, grace=5)
    stubborn, following = world.put(), world.put()
    world.cancel(stubborn)
    world.wait(5)
    assert world.take_sent(Kill)
    world.finish(stubborn)
    assert states(stubborn, following) == ["succeeded", "queued"]


def test_a_death_is_charged_only_to_the_closure_that_was_running():
    world, worker, closures = batch_of(4)
    world.kill(worker, started=3)
    assert states(*closures) == ["succeeded", "succeeded", "queued", "queued"]
    assert [each.crashes for each in closures] == [0, 0, 1, 0]


def test_a_worker_that_died_idle_costs_its_next_closure_nothing():
    world = World(1)
    unlucky = world.put(retries=0)
    world.kill(world.workers[0], started=0)
    world.start_workers()
    assert (states(unlucky), unlucky.attempt) == (["running"], 0)


@pytest.mark.parametrize(("evicted", "survived"), [(False, 3), (True, MAX_EXCUSED)])
def test_retries_are_bounded(evicted, survived):
    world = World(1)
    deadly = world.put()
    for _ in range(survived + 1):
        world.start_workers()
        assert states(deadly) == ["running"]
        world.kill(world.workers[0], evicted=evicted)
    assert deadly.failure.kind == "WorkerCrashed"


def test_a_time_out_runs_from_the_start_of_the_call_and_not_its_unpickling():
    world = World(1)
    slow = world.put(timeout=2)
    world.close_batch(world.workers[0], loading=True)
    world.wait(10)
    world.close_batch(world.workers[0])
    world.wait(1.99)
    assert not world.take_sent(Recall)
    world.wait(0.02)
    assert world.queue.generation == 1
    world.finish(slow)  # too late
    assert (states(slow), slow.failure.kind) == (["failed"], "ClosureTimeout")


def test_failed_starts_back_off_and_end_in_one_error():
    world = World(16, ready=False)
    waiting, spawned_at = world.put(), []
    while world.now < 60:
        spawned_at += [world.now for _ in world.take_sent(Spawn)]
        for worker in world.workers:
            world.core.peers.connected(worker.id)
            world.receive(worker.id, Prepared(failure("no such module")))
            world.kill(worker, started=0)
        world.wait(0.05)
    assert len(spawned_at) == 16 * START_TRIES
    assert sorted(set(spawned_at)) == pytest.approx([0, 0.1, 0.3, 0.7, 1.5], abs=0.2)
    assert "no such module" in world.report()
    assert (waiting.failure.kind, world.queue.generation) == ("WorkerStartError", 1)
    world.put()
    world.wait(1)
    assert len(world.take_sent(Spawn)) == 16


def test_with_no_worker_there_is_a_warning_and_then_an_error():
    world = World(0, start_timeout=100)
    world.put()
    world.wait(99)
    assert [event.name for event in world.events].count("no_workers") == 1
    assert world.report() is None
    world.wait(2)
    assert "start_timeout" in world.report()


def test_a_silent_host_is_lost():
    world = World(1, heartbeat_timeout=10)
    running = world.put()
    silent_since = world.now
    while world.core._staffing.hosts:
        world.now = world.core.deadline
        world.advance()
    assert world.now - silent_since == pytest.approx(10, abs=0.3)
    assert (states(running), running.attempt) == (["queued"], 1)


def test_a_retiring_worker_finishes_its_closure_first():
    world = World(2)
    closures = [world.put(), world.put(), world.put()]
    world.core.resize(1)
    last = world.workers[1]
    world.wait(60)
    assert not world.take_sent(Kill)
    world.answer(last, values=1)
    assert sorted(states(*closures)) == ["queued", "running", "succeeded"]
    world.kill(last, started=0)
    assert (len(world.workers), world.core.statistics().workers_lost) == (1, 0)
