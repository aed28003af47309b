"""Starting a gang, and hearing closures' reports."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from coordinator.api import checks
from coordinator.api.session import Session
from coordinator.api.streams import END, Source, own
from coordinator.api.values import BaseValue
from coordinator.core.closure import Closure, Options
from coordinator.core.gangs import Gang, Member
from workers.wire.serialization import unpack


async def start_gang(
    session: Session,
    size: int,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Any,
    options: Options,
    rendezvous: bool,
) -> list[Closure]:
    size, most = checks.size("n", size, 1), session.machine.fleet.target
    if most is not None and size > most:
        raise ValueError(
            f"a gang of {size} needs {size} workers, and there are {most}; "
            "`resize` first, or make it smaller"
        )
    gang = Gang(rendezvous)
    try:
        for rank in range(size):
            gang.members.append(
                session.prepare_placed(fn, args, kwargs, options, Member(gang, rank))
            )
        while not session.call(lambda: session.queue.put_all(gang.members)):
            await session.until_or_error(lambda: session.queue.has_room(gang.members[0].size))
    except BaseException:
        for closure in gang.members:
            session.discard(closure)
        raise
    return gang.members


class Reports(Source):
    def __init__(self, session: Session, handles: Iterable[BaseValue[Any]]) -> None:
        self._session = session
        self._handles = {own(session, handle)._closure: handle for handle in handles}

    async def take(self) -> Any:
        session, talk = self._session, self._session.machine.dispatcher.talk
        while True:
            with session.runtime.lock:
                self._handles = {
                    closure: handle
                    for closure, handle in self._handles.items()
                    if closure.reports or not closure.is_settled
                }
                unread = [(each.reports, each) for each in self._handles if each.reports]
                if unread:
                    reports, closure = min(unread, key=lambda pair: pair[0][0][0])
                    data = reports.popleft()[1]
                seen, has_failed = talk.reports, session.queue.error is not None
            if unread:
                return self._handles[closure], unpack(data)
            if has_failed:
                await session.until_or_error(lambda: True)
            if not self._handles:
                return END
            await session.until(partial(self._has_news, seen))

    def _has_news(self, seen: int) -> bool:
        if self._session.queue.error:
            return True
        return self._session.machine.dispatcher.talk.reports != seen or all(
            closure.is_settled for closure in self._handles
        )
