import pytest

from coordinator.core.effects import Effects
from coordinator.core.queue import ClosureQueue
from tests.core.world import World, closure, paced, states
from workers.wire.messages import EVERY_POSITION, Fence, Install, Prepared, Recall, Settled


def test_free_workers_take_the_oldest_closures_one_at_a_time():
    world = World(2)
    a, b, c, d = (world.put() for _ in range(4))
    assert states(a, b, c, d) == ["running", "running", "queued", "queued"]
    world.finish(b)
    assert states(a, b, c, d) == ["running", "succeeded", "running", "queued"]


def test_only_waiting_closures_count_towards_the_bound():
    world = World(1, max_queued=2)
    running, *_ = (world.put() for _ in range(3))
    assert not world.queue.put(closure())
    world.finish(running)
    world.put()


def test_the_queue_is_bounded_in_bytes_but_lets_one_giant_through():
    world = World(0, max_queued_bytes=100)
    giant = world.put(size=500)
    assert not world.queue.put(closure(size=1))
    world.cancel(giant)
    world.put(size=60)
    assert not world.queue.put(closure(size=60))


@pytest.mark.parametrize("how", ["mark_cancelled", "put_back"])
def test_an_attempt_cannot_come_back_twice(how):
    queue = ClosureQueue(Effects(), 10, 10)
    queue.put(only := closure())
    queue.mark_finished(queue.get(only, worker=1), [b""])
    with pytest.raises(AssertionError, match="already succeeded"):
        getattr(queue, how)([only] if how == "put_back" else only)


def test_a_retry_goes_to_the_front_and_needs_no_room():
    world = World(1, max_queued=1)
    lost, waiting = world.put(), world.put()
    world.kill(world.worker_of(lost))
    assert world.queue.queued == 2
    world.start_workers()
    assert states(lost, waiting) == ["running", "queued"]


def test_the_first_error_starts_a_generation_at_once():
    world = World(2)
    bad, other, waiting = world.put(), world.put(), world.put()
    manager = world.queue.cancellation_manager
    world.fail(bad)
    assert states(bad, other, waiting) == ["failed", "running", "cancelled"]
    assert (world.queue.generation, world.queue.inflight, world.queue.draining) == (1, 0, 1)
    assert manager.is_cancelled
    assert [recall.position for recall in world.take_sent(Recall)] == [EVERY_POSITION]


def test_an_error_is_reported_once_and_only_after_the_drain():
    world = World(2)
    bad, other = world.put(), world.put()
    old = world.queue.cancellation_manager
    world.fail(bad, "first")
    assert world.report() is None
    assert world.queue.cancellation_manager is old
    world.interrupt(other)
    assert not world.queue.put(closure())
    assert world.report() == "first"
    assert world.report() is None
    assert old.is_cancelled and not world.queue.cancellation_manager.is_cancelled
    assert states(world.put()) == ["running"]


def test_every_call_that_was_waiting_hears_the_error():
    world = World(1)
    since = world.queue.reports
    world.fail(world.put(), "first")
    assert world.queue.report(since) is world.queue.report(since) is not None
    assert world.report() is None


def test_draining_attempts_settle_themselves_and_nothing_else():
    world = World(4)
    first, second, finishing, lost = (world.put() for _ in range(4))
    world.fail(first, "first")
    world.fail(second, "second")
    world.finish(finishing)
    world.kill(world.worker_of(lost))
    assert states(first, second, finishing, lost) == ["failed", "failed", "succeeded", "cancelled"]
    assert (second.failure.text, world.queue.generation) == ("second", 1)
    assert world.report() == "first"


def test_an_isolated_error_stays_on_its_closure():
    world = World(1)
    bad, other = world.put(isolate=True), world.put()
    world.fail(bad)
    assert states(bad, other) == ["failed", "running"]
    assert (world.queue.generation, world.report()) == (0, None)


def test_a_barrier_covers_only_earlier_closures():
    world = World(2)
    early = world.put()
    barrier = world.queue.barrier()
    world.finish(world.put())
    world.put()
    assert barrier.remaining == 1
    world.finish(early)
    assert barrier.remaining == 0


def test_cancelled_closures_do_not_pile_up_behind_a_stuck_one():
    queue = ClosureQueue(Effects(), 10, 10)
    queue.put(closure())
    for _ in range(5000):
        queue.put(unwanted := closure())
        queue.mark_cancelled(unwanted)
    assert len(queue._main) < 1100


def test_a_resource_is_built_before_shared_work_and_is_no_part_of_a_drain():
    world = World(1)
    world.machine.residents.install(7, b"resident")
    waiting = world.put()
    assert [install.handle for install in world.take_sent(Install)] == [7]
    assert states(waiting) == ["queued"]
    world.cancel_all()
    assert not world.queue.is_recovering and not world.take_sent(Recall)
    world.receive(world.workers[0].id, Prepared())
    assert states(world.put()) == ["running"]


def test_a_replacement_gets_live_resources_in_creation_order():
    world = World(1)
    for handle in (3, 4, 5):
        world.machine.residents.install(handle, b"resident")
    world.machine.residents.forget(4)
    world.start_workers()
    world.take_sent(Install)
    world.kill(world.workers[0])
    world.start_workers()
    assert [install.handle for install in world.take_sent(Install)] == [3, 5]


def test_the_error_waits_for_the_servers_to_refuse_the_old_generation():
    world = World(1)
    server = world.start_server()
    world.fail(world.put(), "first")
    assert world.take_sent(Fence)[-1].generation == 1
    assert world.report() is None
    world.confirm(server)
    assert world.report() == "first"


def test_a_server_that_cannot_confirm_is_lost():
    world = World(1, server_timeout=30)
    world.start_server()
    world.fail(world.put(), "first")
    world.wait(29.9)
    assert world.report() is None
    world.wait(0.2)
    assert world.report() == "first"
    assert not world.machine.servers.by_id


def test_a_retry_waits_for_the_lost_worker_to_be_banned():
    world = World(2)
    server = world.start_server()
    lost = world.put()
    world.kill(worker := world.worker_of(lost))
    assert world.take_sent(Fence)[-1].banned == [worker.id]
    assert lost.worker == worker.id
    world.confirm(server)
    assert (lost.attempt, lost.worker != worker.id) == (1, True)
    world.finish(lost)
    world.wait(0.1)
    assert [settled.closures for settled in world.take_sent(Settled)] == [[lost.number]]


def test_closing_settles_everything_even_if_a_worker_never_answers():
    world = World(1, grace=1, heartbeat_timeout=2)
    closures = [world.put(pace=paced(1)) for _ in range(3)]
    world.machine.close(world.now)
    world.advance()
    assert not world.queue.put(closure())
    while not world.machine.is_finished:
        world.wait(0.01)
    assert states(*closures) == ["cancelled"] * 3
    assert world.now == pytest.approx(4, abs=0.02)
    assert world.queue.cancellation_manager.is_cancelled
