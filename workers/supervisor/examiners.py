"""Diagnostics run in a fresh interpreter, so the supervisor loads nothing and waits for nothing."""

import math
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from workers.supervisor import kin
from workers.wire import failures
from workers.wire.link import Link
from workers.wire.messages import Examine, Message, Reply
from workers.wire.switchboard import Line, Switchboard

if TYPE_CHECKING:
    from subprocess import Popen

MAX_AT_ONCE = 8
SPARE_SECONDS = 20.0  # beyond the probes' own limit, to start up and read the packages' metadata

_PROGRAM = """\
import sys
_, fd, parent, *sys.path[:] = sys.argv
del sys.argv[1:]
from workers.diagnostics.examiner import main
main(int(fd), int(parent))"""


@dataclass
class _Examiner:
    process: "Popen[bytes]"
    line: Line
    deadline: float


class Examiners:
    def __init__(self, board: Switchboard, send: Callable[[Message], object]) -> None:
        self._board = board
        self._send = send
        self._examiners: dict[int, _Examiner] = {}  # by request, until each has been reaped

    @property
    def pids(self) -> list[int]:
        return [examiner.process.pid for examiner in self._examiners.values()]

    def start(self, examine: Examine, preload: list[str], now: float) -> None:
        number = examine.number
        try:
            process, link = self._launch()
        except OSError as error:
            self._send(Reply(number, failure=failures.capture(error)))
            return
        ended = partial(self._fail, number, "the examining process ended without an answer")
        line = self._board.attach(link, partial(self._finish, number), ended)
        deadline = now + examine.seconds + SPARE_SECONDS
        self._examiners[number] = _Examiner(process, line, deadline)
        examine.loaded = _loaded_versions(preload)
        line.send(examine)

    def look(self, now: float) -> None:
        for number, examiner in list(self._examiners.items()):
            if now >= examiner.deadline:
                self._fail(number, "the examining process did not answer in time")
            elif not examiner.line.is_open and examiner.process.poll() is not None:
                del self._examiners[number]

    def close(self) -> None:
        for examiner in self._examiners.values():
            kin.kill_group(examiner.process.pid)
            examiner.process.wait()

    def _launch(self) -> "tuple[Popen[bytes], Link]":
        from subprocess import DEVNULL, Popen

        if sum(examiner.line.is_open for examiner in self._examiners.values()) >= MAX_AT_ONCE:
            raise BlockingIOError(f"the host is already being examined {MAX_AT_ONCE} times over")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            arguments = map(str, [theirs.fileno(), os.getpid(), *sys.path])
            command = [sys.executable, "-P", "-c", _PROGRAM, *arguments]
            process = Popen(command, stdin=DEVNULL, pass_fds=[theirs.fileno()], process_group=0)
            return process, Link(ours.dup())

    def _fail(self, number: int, problem: str) -> None:
        self._finish(number, Reply(number, failure=failures.capture(ChildProcessError(problem))))

    def _finish(self, number: int, reply: Message) -> None:
        examiner = self._examiners[number]
        examiner.deadline = math.inf
        examiner.line.close()
        kin.kill_group(examiner.process.pid)
        self._send(reply)


def _loaded_versions(preload: list[str]) -> dict[str, str]:
    # From the module's own dict: `getattr` would run a lazy module's `__getattr__`.
    names = {name.partition(".")[0] for name in preload}
    found = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in names}
    versions = {name: attributes.get("__version__") for name, attributes in found.items()}
    return {name: str(v) for name, v in versions.items() if isinstance(v, str) and v.isprintable()}
