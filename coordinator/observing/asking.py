"""Questions for hosts' supervisors. They decide nothing, so they go around the core."""

from collections.abc import Awaitable, Callable, Mapping

from coordinator.runtime.loop import Runtime
from workers.wire.messages import Reply, Request

Until = Callable[[Callable[[], bool], float], Awaitable[object]]  # for a test, or so many seconds


async def ask_hosts(
    runtime: Runtime, until: Until, questions: Mapping[int, Callable[[int], Request]], limit: float
) -> dict[int, Reply]:
    """Ask each host its question, given a number. One that is lost or late has no reply."""
    machine, awaited = runtime.machine, runtime.peers.awaited
    replies: dict[int, Reply] = {}
    numbers: list[int] = []

    def send() -> None:
        for host, question in questions.items():
            numbers.append(number := next(machine.ids))
            awaited[number] = replies
            machine.effects.send(host, question(number))

    def forget() -> None:
        for number in numbers:
            del awaited[number]

    def is_over() -> bool:
        return all(host in replies or host not in machine.fleet.hosts for host in questions)

    runtime.post(send)
    try:
        await until(is_over, limit)
    finally:
        runtime.post(forget)
    return replies.copy()
