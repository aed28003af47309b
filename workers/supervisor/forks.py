"""Workers and servers as forks of the supervisor, which makes a replacement cheap."""

import faulthandler
import gc
import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from workers import gpus, limits
from workers.birth import Birth
from workers.cores import thread_caps
from workers.server.loop import Server
from workers.supervisor import kin
from workers.supervisor.loop import Supervisor
from workers.supervisor.pipes import Pipe
from workers.supervisor.preload import preload
from workers.supervisor.stacks import DUMP, StackPipe
from workers.wire.messages import Configure, Output, Spawn
from workers.wire.switchboard import Switchboard
from workers.worker.context import here
from workers.worker.loop import Worker

# Closures have their own uses for SIGUSR1 and SIGUSR2, so take a real-time signal if there is one.
INTERRUPT = getattr(signal, "SIGRTMIN", signal.SIGUSR2 - 3) + 3
CRASH_BYTES = 64 * 1024  # faulthandler stops at 100 frames
MAX_OUTPUT_BACKLOG = 4 * 2**20  # beyond this, workers wait to print

_LEAVE = (signal.SIGTERM, signal.SIGINT)


@dataclass
class _Process:
    id: int
    stdout: Pipe
    stderr: Pipe
    crash: Pipe  # faulthandler writes the Python stack here
    stack: StackPipe  # and here when it is asked
    is_stopped: bool = False
    verdict: tuple[str, bool] | None = None  # if we killed it: the cause, and whether evicted

    @property
    def pipes(self) -> tuple[Pipe, ...]:
        return self.stdout, self.stderr, self.crash, self.stack


class Forks:
    """With `drains`, SIGTERM and SIGINT make the host leave. Without it they are ignored: the
    supervisor of the script's own machine lasts as long as the script, which may trap them.
    """

    def __init__(self, supervisor: Supervisor, *, drains: bool) -> None:
        self._supervisor = supervisor
        self._processes: dict[int, _Process] = {}
        self._pids: dict[int, int] = {}
        self._users_env: dict[str, str] = {}
        self._has_forked = False
        kin.adopt_orphans()
        limits.raise_file_limit()
        board = supervisor.board
        signal.signal(signal.SIGCHLD, lambda *_: board.post(self._reap))
        for number in _LEAVE:
            leave = partial(supervisor.leave, is_hurried=number == signal.SIGINT)
            signal.signal(number, partial(_post, board, leave) if drains else _ignore)
        signal.signal(DUMP, signal.SIG_IGN)  # for children, until they have their handler
        signal.set_wakeup_fd(board.bell_push.fileno(), warn_on_full_buffer=False)

    def configure(self, config: Configure, workers: int) -> str | None:
        self._users_env = {**os.environ, **config.env}
        os.environ.update(thread_caps(self._users_env, workers) | config.env)
        return None if config.defers_preload else preload(config.preload)

    def launch(self, birth: Birth, spawn: Spawn) -> int:
        board = self._supervisor.board
        out, err = (
            Pipe(board, partial(self._forward, spawn.label, flag)) for flag in (False, True)
        )
        crash = Pipe(board, lambda _: None, CRASH_BYTES)
        process = _Process(birth.id, out, err, crash, StackPipe(board))
        supervisor = os.getpid()
        sys.stdout.flush()
        if not self._has_forked:
            self._has_forked = True
            gc.freeze()  # what `preload` has made, so that the collections below are short
        gc.collect()  # lost children's links are cycles, and little else here would trigger one
        # Until the child has its own handlers, a signal for it would act on the supervisor.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*_LEAVE, signal.SIGCHLD))
        try:
            if (pid := os.fork()) == 0:
                self._live(birth, spawn, process, supervisor, mask)
        except OSError:
            for pipe in process.pipes:
                os.close(pipe.childs_fd)
                pipe.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        birth.close()
        for pipe in process.pipes:
            os.close(pipe.childs_fd)
            pipe.watch(True)
        self._processes[pid], self._pids[birth.id] = process, pid
        return pid

    def interrupt(self, id: int) -> None:
        os.kill(self._pids[id], INTERRUPT)

    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None:
        process = self._processes[self._pids[id]]
        process.verdict = process.verdict or (cause, evicted)
        os.kill(self._pids[id], signal.SIGKILL)

    def is_stopped(self, id: int) -> bool:
        return self._processes[self._pids[id]].is_stopped

    def peek(self, id: int, answer: Callable[[str], object]) -> None:
        pid = self._pids[id]
        self._processes[pid].stack.ask(pid, lambda stack: answer(_closures_part(stack)))

    def look(self) -> None:
        now = time.monotonic()
        self._throttle()
        for process in self._processes.values():
            for pipe in process.pipes:
                pipe.look(now)

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for pid, process in self._processes.items():
            kin.kill_group(pid)
            for pipe in process.pipes:
                pipe.close()
        kin.kill_adopted(own=())

    def _environment(self, spawn: Spawn) -> dict[str, str]:
        env = thread_caps(self._users_env | spawn.env, spawn.workers) | spawn.env
        per_worker = self._supervisor.config.gpus_per_worker
        if per_worker is not None and not spawn.is_server:
            env |= gpus.assign(self._users_env | env, per_worker, spawn.seat)
        return env

    def _forward(self, label: str, is_error: bool, lines: bytes) -> None:
        self._supervisor.uplink.send(Output(label, is_error, lines))
        if self._supervisor.uplink.lines.backlog_bytes > MAX_OUTPUT_BACKLOG:
            self._throttle()

    def _throttle(self) -> None:
        has_room = self._supervisor.uplink.lines.backlog_bytes <= MAX_OUTPUT_BACKLOG
        for process in self._processes.values():
            process.stdout.watch(has_room)
            process.stderr.watch(has_room)

    def _reap(self) -> None:
        for pid, process in list(self._processes.items()):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed:
                continue
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                process.is_stopped = os.WIFSTOPPED(status)
            else:
                self._bury(pid, os.waitstatus_to_exitcode(status))

    def _bury(self, pid: int, code: int) -> None:
        process = self._processes.pop(pid)
        del self._pids[process.id]
        kin.kill_group(pid)
        kin.kill_adopted(own={*self._processes, *self._supervisor.examiners.pids})
        for pipe in process.pipes:
            pipe.close()
        verdict = process.verdict if code == -signal.SIGKILL else None
        cause, evicted = verdict or (_cause(code), code == -signal.SIGTERM)
        crash, said = (
            each.tail.decode(errors="replace") for each in (process.crash, process.stderr)
        )
        self._supervisor.exited(process.id, cause, evicted, (_closures_part(crash) or said).strip())

    def _live(
        self, birth: Birth, spawn: Spawn, process: _Process, supervisor: int, mask: Any
    ) -> NoReturn:
        code = 1
        try:
            gc.freeze()  # or our first collection would copy the supervisor's pages
            os.setpgid(0, 0)
            kin.die_with(supervisor)
            kin.adopt_orphans()
            signal.set_wakeup_fd(-1)
            signal.signal(INTERRUPT, signal.SIG_IGN)
            for number in (*_LEAVE, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            if birth.is_server:
                _outlive_sigterm()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._supervisor.abandon()
            for other in (*self._processes.values(), process):
                for pipe in other.pipes:
                    os.close(pipe.fd)
            _redirect_output(process)
            os.environ.update(self._environment(spawn))
            if (config := self._supervisor.config).defers_preload:
                for module in config.preload:
                    importlib.import_module(module)
            _reseed_preloaded()
            if birth.is_server:
                Server(birth).serve()
            else:
                _work(Worker(birth))
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(code)


def _post(board: Switchboard, job: Callable[[], object], *_: object) -> None:
    board.post(job)


def _ignore(*_: object) -> None:
    """A handler, unlike `SIG_IGN`, is not passed on to the programs that a process starts."""


def _outlive_sigterm() -> None:
    """Slurm and systemd signal every process of a job, and the script may still want to save."""
    signal.signal(signal.SIGTERM, _ignore)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _work(worker: Worker) -> None:
    type(here).worker = worker
    signal.signal(INTERRUPT, worker.gate.on_signal)
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: worker.gate.on_unraisable(lost.exc_value) or report(lost)
    os.register_at_fork(after_in_child=worker.disown)
    worker.serve()


def _redirect_output(process: _Process) -> None:
    for fd, pipe in ((1, process.stdout), (2, process.stderr)):
        os.dup2(pipe.childs_fd, fd)
        os.close(pipe.childs_fd)
    sys.stdout, sys.stderr = (
        open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    faulthandler.enable(process.crash.childs_fd, all_threads=False)
    process.stack.register()


def _reseed_preloaded() -> None:
    # Python's own generator does this by itself after a fork; these do not.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _closures_part(stack: str) -> str:
    """A stack that starts with the innermost frame, down to where our own begin."""
    return stack.partition(f'  File "{Worker.serve.__code__.co_filename}')[0]


def _cause(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", as the kernel does when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"
