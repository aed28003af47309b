"""Servers fetching single values from each other: a copy of the state, or the totals of a step.

One server makes a value `Fetchable`, and another asks for it by key, perhaps before it is there.
"""

from collections.abc import Callable, Generator
from typing import Any

from workers.server.ledger import Answer
from workers.server.peers import Peers, Question, Send
from workers.wire.protocol.base import Failure, Reply
from workers.wire.protocol.replicas import Fetch
from workers.wire.serialization import failures
from workers.wire.serialization.payloads import Buffers, pack, unpack

# Work that yields a server's address and a key, and is then sent the value that is kept there.
Job = Generator[tuple[str, str], Any, Reply]


class Fetchable:
    """Owns the values that other servers may fetch, and the questions that have come too early."""

    def __init__(self) -> None:
        self.answers: dict[str, Answer] = {}
        self._early: dict[str, list[tuple[int, Send]]] = {}

    def offer(self, key: str, make: Callable[[], object], buffers: Buffers = Buffers.KEEP) -> None:
        """If `make` raises, whoever fetches the key gets that error."""
        try:
            self.answers[key] = pack(make(), buffers)
        except Exception as error:
            self.answers[key] = failures.capture(error, "Raised on the server.")
        for number, send in self._early.pop(key, ()):
            send(self._reply(number, key))

    def ask(self, fetch: Fetch, send: Send) -> None:
        if fetch.key in self.answers:
            send(self._reply(fetch.number, fetch.key))
        else:
            self._early.setdefault(fetch.key, []).append((fetch.number, send))

    def clear(self, is_stale: Callable[[str], bool]) -> None:
        for table in (self.answers, self._early):
            for key in [*filter(is_stale, table)]:
                del table[key]

    def _reply(self, number: int, key: str) -> Reply:
        answer = self.answers[key]
        return (
            Reply(number, failure=answer) if isinstance(answer, Failure) else Reply(number, answer)
        )


def run(job: Job, peers: Peers, done: Send, fetched: Reply | None = None) -> None:
    """Run the job until it needs a value, and go on when that has come. `done` gets its reply."""
    try:
        address, key = job.send(fetched and unpack(fetched.value or b""))
    except StopIteration as end:
        done(end.value)
        return
    except BaseException as error:
        done(Reply(0, failure=failures.capture(error, "Raised on the server.")))
        return

    def go_on(reply: Reply) -> None:
        if reply.failure is None:
            run(job, peers, done, reply)
        else:
            done(reply)
        peers.withdraw(question)

    peers.ask(question := Question(address, Fetch(0, key), go_on, go_on))
