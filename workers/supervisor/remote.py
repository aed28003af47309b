"""A host that dials its coordinator: the process behind `coordinator worker` and `server`.

It holds the keep-alive connection, and forks a supervisor for each session with a coordinator. So
nothing of one session, not even an imported module, is there in the next. It also cleans up after
a supervisor that was killed.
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

from workers.common.machine import gpus, process_tree
from workers.common.machine.cores import usable_cores
from workers.supervisor import notices
from workers.supervisor.doorway import Doorway
from workers.supervisor.forks import Forks
from workers.supervisor.loop import Supervisor
from workers.supervisor.modules import OwnModules
from workers.supervisor.route import Route
from workers.wire.transport import admission, handshake, tcp
from workers.wire.transport.admission import Goodbye, Join, Resume, Welcome
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.handshake import Channel

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.05, 1.0  # The pauses between tries to connect.
EXIT_SECONDS = 5.0  # A supervisor gets this long to clean up, before we do it.


class CannotServe(Exception):
    """The host gives up, and the text says why."""


@dataclass
class Host:
    """Joins a coordinator and serves it. Takes over this process's signals and child processes."""

    coordinator: tcp.Address
    credentials: Credentials
    workers: int | None  # None means as many as the cores and GPUs have room for.
    takes_servers: bool
    timeout: float  # How long to keep trying, each time the host has to reach the coordinator.
    log: Callable[[str], object]
    ready_file: Path | None = None
    label: str = ""
    machine: str | None = None  # Hosts that name the same machine keep one replica between them.
    until_success: bool = False  # If true, exit with 0 only once the script has succeeded.
    stay: bool = False  # If true, serve one run after another.
    doorway: Doorway | None = None
    watch_cloud: Callable[[], None] | None = None  # It is called once SIGTERM has its handler.
    _has_run_ended: bool = field(default=False, init=False)  # The latest, and without a failure.
    _supervisor: int | None = field(default=None, init=False)
    _signal: int = field(default=0, init=False)  # The signal that told it to leave, or 0.
    _lost_at: float | None = field(default=None, init=False)  # When a break that lasts began.
    _ticket: bytes = field(default=b"", init=False)  # The ticket of the latest session.

    def serve(self) -> None:
        """Serve until the run ends, or until a signal has made this host leave."""
        process_tree.adopt_orphans()
        notices.outlive()
        notices.handle(notices.LEAVE, lambda number, _: self._leave(number))
        if self.watch_cloud is not None:
            self.watch_cloud()
        while True:
            self._mark_ready(False)
            keep_alive, welcome = self._join()
            self._ticket = welcome.ticket
            self.log(f"joined the coordinator at {self.coordinator}")
            with keep_alive.socket:
                goodbye = self._run_session(keep_alive, welcome)
            if goodbye is not None and goodbye.problem and not self._signal:
                raise CannotServe(goodbye.problem)
            if goodbye is not None and self._is_final(goodbye):
                return
            if self._signal:
                self._exit()
            self._has_run_ended = goodbye is not None and _is_success(goodbye)
            what = "lost the coordinator" if goodbye is None else _news(goodbye)
            self.log(f"{what}, and stopped everything here; calling again")

    def _is_final(self, goodbye: Goodbye) -> bool:
        is_retried = self.until_success and goodbye.has_script_failed
        return not (self.stay or is_retried or goodbye.is_pause)

    def _exit(self) -> NoReturn:
        raise SystemExit(128 + self._signal if self.until_success else 0)

    def _leave(self, number: int) -> None:
        self._signal = number
        if self._supervisor is None:
            self._exit()
        with suppress(ProcessLookupError):
            os.kill(self._supervisor, number)

    def _join(self) -> tuple[Channel, Welcome]:
        join = Join(socket.gethostname(), admission.versions(), self.label, self._ticket)
        if self.workers != 0 and not self.label:  # Ray has chosen its hosts by their GPUs.
            join.gpus, join.gpu_problem = gpus.working()
        deadline, pause = (self._lost_at or time.monotonic()) + self.timeout, FIRST_PAUSE_SECONDS
        self._lost_at = None
        while True:
            try:
                keep_alive, answer = self._dial(join)
                if isinstance(answer, Welcome):
                    return keep_alive, answer
                if answer.problem:
                    raise handshake.Refused(answer.problem)
                if self._is_final(answer):  # The run has only just ended.
                    raise SystemExit(0)
                self._has_run_ended = _is_success(answer)
                cause: object = (
                    f"its script has {'failed' if answer.has_script_failed else 'ended'}"
                )
                if answer.is_pause and not answer.has_script_failed:
                    cause = "the script is running, but is not ready for hosts"
                    deadline = time.monotonic() + self.timeout + MAX_PAUSE_SECONDS
            except handshake.Refused as error:
                raise CannotServe(f"cannot join {self.coordinator}: {error}") from None
            except OSError as error:
                cause = error.strerror or error
            if time.monotonic() >= deadline:
                if self._has_run_ended:
                    raise SystemExit(0)
                raise CannotServe(
                    f"could not reach a coordinator at {self.coordinator} in {self.timeout:g} s "
                    f"({cause}). Check that it is running and listens on that address, and that "
                    "no firewall is in between; or wait longer with --timeout."
                )
            if pause == FIRST_PAUSE_SECONDS:
                self.log(f"waiting up to {self.timeout:g} s for {self.coordinator} ({cause})")
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def _dial(self, note: Join | Resume) -> tuple[Channel, Welcome | Goodbye]:
        keep_alive = tcp.dial(self.coordinator, self.credentials)
        try:
            admission.send(keep_alive, note)
            answer = admission.receive(keep_alive, Welcome, Goodbye)
            assert isinstance(answer, Welcome | Goodbye)
            if isinstance(answer, Welcome):
                tcp.keep_alive(keep_alive.socket, answer.heartbeat_timeout)
            else:
                keep_alive.socket.close()
        except BaseException:
            keep_alive.socket.close()
            raise
        return keep_alive, answer

    def _run_session(self, keep_alive: Channel, welcome: Welcome) -> Goodbye | None:
        # Spare existing children: a shell may have started them before it ran us with `exec`.
        others = {child.pid for child in psutil.Process().children()}
        parent_pipe, child_pipe = socket.socketpair()  # When either end closes, the other sees it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, notices.LEAVE)
        scratch = tempfile.mkdtemp(prefix="coordinator-")
        if (pid := os.fork()) == 0:
            parent_pipe.close()
            notices.handle(notices.LEAVE, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._supervise(keep_alive, welcome, child_pipe, scratch)
        self._supervisor = pid
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        child_pipe.close()
        try:
            self._mark_ready(True)
            return self._await_end(keep_alive, welcome, parent_pipe)
        finally:
            with parent_pipe, suppress(OSError):
                parent_pipe.shutdown(socket.SHUT_WR)
                select.select([parent_pipe], [], [], EXIT_SECONDS)
            process_tree.kill_adopted(own=others)
            shutil.rmtree(scratch, ignore_errors=True)
            self._mark_ready(False)
            self._supervisor = None

    def _await_end(
        self, keep_alive: Channel, welcome: Welcome, parent_pipe: socket.socket
    ) -> Goodbye | None:
        """Wait for the session to end. A keep-alive connection that breaks is replaced."""
        while True:
            with keep_alive.socket:
                has_ended = (
                    parent_pipe in select.select([keep_alive.socket, parent_pipe], [], [])[0]
                )
                expects_no_goodbye = has_ended and (self._signal or self._was_killed(keep_alive))
                try:
                    keep_alive.allow(0 if expects_no_goodbye else handshake.SECONDS)
                    return admission.receive(keep_alive, Goodbye)
                except handshake.HungUp:  # Most likely the script has died.
                    patience = welcome.heartbeat_timeout
                except OSError:
                    patience = max(self.timeout, welcome.heartbeat_timeout)
            if (resumed := self._resume(welcome, parent_pipe, patience)) is None:
                return None
            keep_alive = resumed

    def _was_killed(self, keep_alive: Channel) -> bool:
        """Whether a signal has ended the supervisor. Its status comes after its pipe closes."""
        select.select([keep_alive.socket], [], [], FIRST_PAUSE_SECONDS)
        with suppress(ChildProcessError):
            end = os.waitid(os.P_PID, self._supervisor or 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return end is not None and end.si_code != os.CLD_EXITED
        return False

    def _resume(
        self, welcome: Welcome, parent_pipe: socket.socket, patience: float
    ) -> Channel | None:
        """Redial while the supervisor lives. After a break, it lives on only if it has servers."""
        began = time.monotonic()
        while not select.select([parent_pipe], [], [], FIRST_PAUSE_SECONDS)[0]:
            if time.monotonic() - began > patience:
                self._lost_at = began
                break
            with suppress(OSError):
                keep_alive, answer = self._dial(Resume(welcome.ticket))
                if isinstance(answer, Welcome):
                    return keep_alive
                break
        return None

    def _supervise(
        self, keep_alive: Channel, welcome: Welcome, child_pipe: socket.socket, scratch: str
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)  # Leave the host's group, so as to survive its killing and clean up.
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            route = Route(keep_alive, self.credentials, welcome, self.machine, self.doorway)
            keep_alive.socket.close()
            modules = OwnModules(route.fetch, welcome.own_modules, f"{scratch}/modules")
            sys.meta_path.insert(0, modules)
            supervisor = Supervisor(
                route.dial_twice(None),
                scratch,
                partial(Forks, drains=True, has_no_workers=self.workers == 0),
                network=route,
                workers=usable_cores() if self.workers is None else self.workers,
                fits_gpus=self.workers is None,
                takes_servers=self.takes_servers,
                machine=self.machine,
                has_own_gpus=bool(self.label),  # Ray has reserved them for this host alone.
            )
            supervisor.poller.watch(child_pipe, supervisor.uplink.close)
            supervisor.serve()
        except ConnectionRefusedError:
            pass  # The coordinator has gone, and the keep-alive connection will say why.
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


def _is_success(goodbye: Goodbye) -> bool:
    return not (goodbye.has_script_failed or goodbye.is_pause)


def _news(goodbye: Goodbye) -> str:
    if goodbye.has_script_failed:
        return "saw the script fail"
    return "saw the script stop training" if goodbye.is_pause else "saw the run end"
