import pytest

from tests.core.world import World, batches_of, closure, states
from workers.wire.protocol.server import Fence, Settled
from workers.wire.protocol.supervisor import EVERY_INDEX, Recall
from workers.wire.protocol.worker import Install, Prepared


def test_free_workers_take_the_oldest_closures_one_at_a_time():
    world = World(2)
    a, b, c, d = (world.put() for _ in range(4))
    assert states(a, b, c, d) == ["running", "running", "queued", "queued"]
    world.finish(b)
    assert states(a, b, c, d) == ["running", "succeeded", "running", "queued"]


def test_only_waiting_closures_count_towards_the_bound():
    world = World(1, max_queued=2)
    running, *_ = (world.put() for _ in range(3))
    assert not world.core.submit(closure())
    world.finish(running)
    world.put()


def test_the_queue_is_bounded_in_bytes_but_lets_one_giant_through():
    world = World(0, max_queued_bytes=100)
    giant = world.put(size=500)
    assert not world.core.submit(closure(size=1))
    world.cancel(giant)
    world.put(size=60)
    assert not world.core.submit(closure(size=60))


@pytest.mark.parametrize("how", ["mark_cancelled", "put_back"])
def test_an_attempt_cannot_come_back_twice(how):
    world = World(1)
    world.finish(only := world.put())
    with pytest.raises(AssertionError, match="already succeeded"):
        getattr(world.queue, how)([only] if how == "put_back" else only)


def test_a_retry_goes_to_the_front_and_needs_no_room():
    world = World(1, max_queued=1)
    lost, waiting = world.put(), world.put()
    world.kill(world.worker_of(lost))
    assert world.core.queued == 2
    world.start_workers()
    assert states(lost, waiting) == ["running", "queued"]


def test_the_first_error_starts_a_generation_at_once():
    world = World(2)
    bad, other, waiting = world.put(), world.put(), world.put()
    world.fail(bad)
    assert states(bad, other, waiting) == ["failed", "running", "cancelled"]
    assert (world.queue.generation, world.queue.inflight, world.queue.draining) == (1, 0, 1)
    assert world.managers_cancelled == 1
    assert [recall.index for recall in world.take_sent(Recall)] == [EVERY_INDEX]


def test_an_error_is_reported_once_and_only_after_the_drain():
    world = World(2)
    bad, other = world.put(), world.put()
    world.fail(bad, "first")
    assert world.report() is None
    assert world.managers_renewed == 0
    world.interrupt(other)
    assert not world.core.submit(closure())
    assert world.report() == "first"
    assert world.report() is None
    assert world.managers_cancelled == world.managers_renewed == 1
    assert states(world.put()) == ["running"]


def test_every_call_that_was_waiting_hears_the_error():
    world = World(1)
    since = world.core.errors_reported
    world.fail(world.put(), "first")
    assert world.core.report_error(since) is world.core.report_error(since) is not None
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
    barrier = world.add_barrier()
    world.finish(world.put())
    world.put()
    assert not barrier.has_passed
    world.finish(early)
    assert barrier.has_passed


def test_cancelled_closures_do_not_pile_up_behind_a_stuck_one():
    core = World(0).core
    core.submit(closure())
    for _ in range(5000):
        core.submit(unwanted := closure())
        core.cancel([unwanted])
    assert len(core._backlog._lanes[None]) < 1100


def test_an_impossible_transition_says_how_it_came_about():
    world = World(1)
    world.cancel_all()
    story = "'cancel all' while ACCEPTING.*'drained' while DRAINING.*'drained' while ACCEPTING"
    with pytest.raises(AssertionError, match=story):
        world.queue.finish_draining()


def test_a_resource_is_built_before_shared_work_and_is_no_part_of_a_drain():
    world = World(1)
    world.core.install(7, b"description")
    waiting = world.put()
    assert [install.handle for install in world.take_sent(Install)] == [7]
    assert states(waiting) == ["queued"]
    world.cancel_all()
    assert not world.core.is_draining and not world.take_sent(Recall)
    world.receive(world.workers[0].id, Prepared())
    assert states(world.put()) == ["running"]


def test_a_replacement_gets_live_resources_in_creation_order():
    world = World(1)
    for handle in (3, 4, 5):
        world.core.install(handle, b"description")
    world.core.forget(4)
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
    assert not world.core.statistics().servers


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
    closures = [world.put(batch_size=batches_of(1)) for _ in range(3)]
    world.core.close()
    world.advance()
    assert not world.core.submit(closure())
    while not world.core.is_finished:
        world.wait(0.01)
    assert states(*closures) == ["cancelled"] * 3
    assert world.now == pytest.approx(3 * 1 + 2, abs=0.02)
    assert world.managers_cancelled == 1
