"""A host that dials its coordinator: the process behind `coordinator worker` and `server`.

It holds the lifeline and forks a supervisor for each stay, so that nothing of one stay, not
even an imported module, is there in the next. It also buries a supervisor that was killed.
"""

import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from workers.supervisor import kin
from workers.supervisor.forks import Forks
from workers.supervisor.loop import Supervisor
from workers.supervisor.modules import OwnModules
from workers.supervisor.route import Route
from workers.wire import admission, handshake, tcp
from workers.wire.admission import Goodbye, Join, Resume, Welcome
from workers.wire.credentials import Credentials
from workers.wire.handshake import Channel

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.05, 1.0  # between calls
EXIT_SECONDS = 5.0  # for a supervisor to clean up before we do it

_LEAVE = (signal.SIGTERM, signal.SIGINT)


class CannotServe(Exception):
    """The host gives up, and the text says why."""


@dataclass
class Host:
    """Takes over its process: the signals, and every child that it gains."""

    coordinator: tcp.Address
    credentials: Credentials
    workers: int
    takes_servers: bool
    timeout: float  # for each spell of calling
    report: Callable[[str], object]
    ready_file: Path | None = None
    label: str = ""
    _supervisor: int | None = field(default=None, init=False)
    _is_leaving: bool = field(default=False, init=False)
    _ticket: bytes = field(default=b"", init=False)  # of the latest stay

    def serve(self) -> None:
        """Until the run ends, or SIGTERM or SIGINT has drained this host."""
        kin.adopt_orphans()
        for number in _LEAVE:
            signal.signal(number, lambda number, _: self._leave(number))
        while True:
            self._mark_ready(False)
            lifeline, welcome = self._join()
            self._ticket = welcome.ticket
            self.report(f"joined the coordinator at {self.coordinator}")
            with lifeline.socket:
                goodbye = self._stay(lifeline, welcome)
            if goodbye is not None and goodbye.problem and not self._is_leaving:
                raise CannotServe(goodbye.problem)
            if goodbye is not None or self._is_leaving:
                return
            self.report("lost the coordinator, and stopped everything here; calling again")

    def _leave(self, number: int) -> None:
        self._is_leaving = True
        if self._supervisor is None:
            raise SystemExit(0)
        with suppress(ProcessLookupError):
            os.kill(self._supervisor, number)

    def _join(self) -> tuple[Channel, Welcome]:
        join = Join(socket.gethostname(), admission.versions(), self.label, self._ticket)
        deadline, pause = time.monotonic() + self.timeout, FIRST_PAUSE_SECONDS
        while True:
            try:
                lifeline, answer = self._call(join)
                if isinstance(answer, Welcome):
                    return lifeline, answer
                # With no problem, the run has only just ended.
                raise handshake.Refused(answer.problem) if answer.problem else SystemExit(0)
            except handshake.Refused as error:
                raise CannotServe(f"cannot join {self.coordinator}: {error}") from None
            except OSError as error:
                cause = error.strerror or error
            if time.monotonic() >= deadline:
                raise CannotServe(
                    f"could not reach a coordinator at {self.coordinator} in {self.timeout:g} s "
                    f"({cause}). Check that it is running and listens on that address, and that "
                    "no firewall is in between; or wait longer with --timeout."
                )
            if pause == FIRST_PAUSE_SECONDS:
                self.report(f"waiting up to {self.timeout:g} s for {self.coordinator} ({cause})")
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def _call(self, note: Join | Resume) -> tuple[Channel, Welcome | Goodbye]:
        lifeline = tcp.dial(self.coordinator, self.credentials)
        try:
            admission.say(lifeline, note)
            answer = admission.hear(lifeline, Welcome, Goodbye)
            assert isinstance(answer, Welcome | Goodbye)
            if isinstance(answer, Welcome):
                tcp.keep_alive(lifeline.socket, answer.heartbeat_timeout)
            else:
                lifeline.socket.close()
        except BaseException:
            lifeline.socket.close()
            raise
        return lifeline, answer

    def _stay(self, lifeline: Channel, welcome: Welcome) -> Goodbye | None:
        others = {child.pid for child in psutil.Process().children()}  # a shell's, before `exec`
        leash, collar = socket.socketpair()  # when either end lets go, the other knows
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEAVE)
        scratch = tempfile.mkdtemp(prefix="coordinator-")
        if (pid := os.fork()) == 0:
            leash.close()
            for number in _LEAVE:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._supervise(lifeline, welcome, collar, scratch)
        self._supervisor = pid
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        collar.close()
        try:
            self._mark_ready(True)
            return self._hold(lifeline, welcome, leash)
        finally:
            with leash, suppress(OSError):
                leash.shutdown(socket.SHUT_WR)
                select.select([leash], [], [], EXIT_SECONDS)
            kin.kill_adopted(own=others)
            shutil.rmtree(scratch, ignore_errors=True)
            self._mark_ready(False)
            self._supervisor = None

    def _hold(self, lifeline: Channel, welcome: Welcome, leash: socket.socket) -> Goodbye | None:
        """Wait for the end of the stay, and replace a lifeline that is merely reset."""
        while True:
            with lifeline.socket:
                has_ended = leash in select.select([lifeline.socket, leash], [], [])[0]
                try:
                    lifeline.allow(0 if self._is_leaving and has_ended else handshake.SECONDS)
                    return admission.hear(lifeline, Goodbye)
                except OSError as error:
                    is_reset = isinstance(error, ConnectionError)  # and not a long silence
            if not is_reset or (resumed := self._resume(welcome, leash)) is None:
                return None
            lifeline = resumed

    def _resume(self, welcome: Welcome, leash: socket.socket) -> Channel | None:
        """Try for as long as the supervisor lives, which it does only to keep servers."""
        while not select.select([leash], [], [], FIRST_PAUSE_SECONDS)[0]:
            with suppress(OSError):
                lifeline, answer = self._call(Resume(welcome.ticket))
                if isinstance(answer, Welcome):
                    return lifeline
                break
        return None

    def _supervise(
        self, lifeline: Channel, welcome: Welcome, collar: socket.socket, scratch: str
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that it is there to clean up when our whole group is killed
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            route = Route(lifeline, self.credentials, welcome)
            lifeline.socket.close()
            modules = OwnModules(route.fetch, welcome.own_modules, f"{scratch}/modules")
            sys.meta_path.insert(0, modules)
            supervisor = Supervisor(
                route.dial_twice(None),
                scratch,
                partial(Forks, drains=True),
                network=route,
                workers=self.workers,
                takes_servers=self.takes_servers,
            )
            supervisor.board.watch(collar, supervisor.uplink.close)
            supervisor.serve()
        except ConnectionRefusedError:
            pass  # the coordinator has gone already, and the lifeline will tell how
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _mark_ready(self, is_ready: bool) -> None:
        if self.ready_file is None:
            return
        try:
            if is_ready:
                self.ready_file.touch()
            else:
                self.ready_file.unlink(missing_ok=True)
        except OSError as error:
            raise CannotServe(f"cannot write --ready-file: {error}. Pick another folder.") from None
