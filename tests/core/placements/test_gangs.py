from tests.core.world import World, states


def test_a_waiting_gang_does_not_starve_other_work():
    world = World(2)
    endless = world.put()
    members, later = world.put_gang(2), world.put()
    world.wait(0.6)
    world.finish(later)
    assert states(endless, *members, world.put()) == ["running", "queued", "queued", "running"]


def test_a_stream_of_long_closures_does_not_starve_a_gang():
    world = World(2)
    running = [world.put(), world.put()]
    members = world.put_gang(2)
    stream = [world.put() for _ in range(20)]
    while states(*members) != ["running"] * 2:
        world.wait(3)
        world.finish(running.pop(0))
        running += [each for each in stream if states(each) == ["running"] and each not in running]
    assert states(*stream).count("queued") >= 10
