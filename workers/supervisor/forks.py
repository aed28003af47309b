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
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from workers.common.machine import gpus, heap, limits, process_tree
from workers.common.machine.cores import spare_cores, thread_caps
from workers.common.remote.handles import this_thread
from workers.process import inheritance
from workers.process.arguments import SpawnArguments
from workers.server.loop import Server
from workers.supervisor import notices
from workers.supervisor.loop import Supervisor
from workers.supervisor.pipes import Pipe
from workers.supervisor.preload import preload
from workers.supervisor.stacks import DUMP, StackPipe
from workers.wire.protocol.supervisor import Configure, Output, Spawn
from workers.worker.batches import BatchRunner
from workers.worker.loop import Worker

# Closures have their own uses for SIGUSR1 and SIGUSR2, so take a real-time signal if there is one.
INTERRUPT = getattr(signal, "SIGRTMIN", signal.SIGUSR2 - 3) + 3
CRASH_BYTES = 64 * 1024  # Enough for the 100 frames at which faulthandler stops.
MAX_OUTPUT_BACKLOG = 4 * 2**20  # Beyond this many unsent bytes, a worker's `print` blocks.


@dataclass
class _Process:
    id: int
    stdout: Pipe
    stderr: Pipe
    crash: Pipe  # After a crash, faulthandler writes the Python stack here.
    stack: StackPipe  # The process writes its stack here when it is asked to.
    is_stopped: bool = False
    # If we killed it, this is the cause and whether it was evicted.
    verdict: tuple[str, bool] | None = None

    @property
    def pipes(self) -> tuple[Pipe, ...]:
        return self.stdout, self.stderr, self.crash, self.stack


class Forks:
    """Launches workers and servers as forks. With `drains`, the `notices.LEAVE` signals make the
    host leave. A local supervisor ignores them, since the script may trap them and carry on.
    """

    def __init__(
        self, supervisor: Supervisor, *, drains: bool, has_no_workers: bool = False
    ) -> None:
        self._supervisor = supervisor
        self._has_no_workers = has_no_workers
        self._processes: dict[int, _Process] = {}
        self._pids: dict[int, int] = {}
        self._users_env: dict[str, str] = {}
        self._hosts_env = dict(os.environ)
        self._has_forked = False
        process_tree.adopt_orphans()
        limits.raise_file_limit()
        poller = supervisor.poller
        signal.signal(signal.SIGCHLD, lambda *_: poller.call_soon(self._reap))
        notices.outlive()
        if drains:
            notices.handle(notices.LEAVE, self._leave)
        # Children inherit this until they have their own handler.
        signal.signal(DUMP, signal.SIG_IGN)
        signal.set_wakeup_fd(poller.wake_up_socket.fileno(), warn_on_full_buffer=False)

    def configure(self, config: Configure, workers: int) -> str | None:
        inheritance.inherit(config.inheritance)
        self._users_env = {**os.environ, **config.env}
        os.environ.update(
            config.env | thread_caps(self._users_env, workers, config.threads_per_worker)
        )
        if config.gpus_per_worker:
            gpus.count()  # Each fork then knows the answer.
        return None if config.defers_preload else preload(config.preload)

    def launch(self, arguments: SpawnArguments, spawn: Spawn) -> int:
        poller = self._supervisor.poller
        out, err = (
            Pipe(poller, partial(self._forward, spawn.label, flag)) for flag in (False, True)
        )
        crash = Pipe(poller, lambda _: None, CRASH_BYTES)
        process = _Process(arguments.id, out, err, crash, StackPipe(poller))
        supervisor = os.getpid()
        sys.stdout.flush()
        if not self._has_forked:
            self._has_forked = True
            gc.freeze()  # Freezing what `preload` has made keeps the collections below short.
        # Dead children's links are reference cycles, and little else here triggers a collection.
        gc.collect()
        # Until the child has its own handlers, a signal for it would act on the supervisor.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*notices.ALL, signal.SIGCHLD))
        try:
            if (pid := os.fork()) == 0:
                self._live(arguments, spawn, process, supervisor, mask)
        except OSError:
            for pipe in process.pipes:
                os.close(pipe.childs_fd)
                pipe.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        arguments.close()
        for pipe in process.pipes:
            os.close(pipe.childs_fd)
            pipe.watch(True)
        self._processes[pid], self._pids[arguments.id] = process, pid
        return pid

    def interrupt(self, id: int) -> None:
        os.kill(self._pids[id], INTERRUPT)

    def kill(self, id: int, cause: str, *, evicted: bool = False) -> None:
        process = self._processes[self._pids[id]]
        process.verdict = process.verdict or (cause, evicted)
        os.kill(self._pids[id], signal.SIGKILL)

    def is_stopped(self, id: int) -> bool:
        return self._processes[self._pids[id]].is_stopped

    def dump_stack(self, id: int, answer: Callable[[str], object]) -> None:
        pid = self._pids[id]
        self._processes[pid].stack.ask(pid, lambda stack: answer(_closures_part(stack)))

    def poll(self) -> None:
        now = time.monotonic()
        self._throttle()
        for process in self._processes.values():
            for pipe in process.pipes:
                pipe.poll(now)

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for pid, process in self._processes.items():
            process_tree.kill_group(pid)
            for pipe in process.pipes:
                pipe.close()
        process_tree.kill_adopted(own=())

    def _leave(self, number: int, _: object) -> None:
        leave = partial(self._supervisor.leave, is_hurried=number == signal.SIGINT)
        self._supervisor.poller.call_soon(leave)

    def _environment(self, spawn: Spawn) -> dict[str, str]:
        config = self._supervisor.config
        caps = thread_caps(self._users_env | spawn.env, spawn.workers, config.threads_per_worker)
        env, per_worker = spawn.env | caps, config.gpus_per_worker
        if per_worker is not None and not spawn.is_server:
            env |= gpus.assign(self._users_env | env, per_worker, spawn.local_rank)
        elif self._supervisor.deals_gpus and not (spawn.is_server or gpus.named(spawn.env)):
            env |= gpus.deal(self._users_env, spawn.local_rank)
        return env

    def _as_server(self, arguments: SpawnArguments, spawn: Spawn) -> SpawnArguments:
        """Give this process a server's GPUs, its threads, and its use of memory."""
        heap.keep_freed_memory()
        if self._has_no_workers and (given := gpus.named(self._hosts_env)):
            os.environ.update(given)
        else:
            gpus.leave_to_workers()
        if (threads := self._supervisor.config.threads_per_server) is None:
            workers = 0 if self._has_no_workers else spawn.workers
            return replace(arguments, spare_cores=spare_cores(workers, os.environ))
        os.environ.update(thread_caps({}, 1, threads))
        if "torch" in sys.modules:  # It was preloaded, and has read the workers' number.
            sys.modules["torch"].set_num_threads(threads)
        return arguments

    def _forward(self, label: str, is_error: bool, lines: bytes) -> None:
        self._supervisor.uplink.send(Output(label, is_error, lines))
        if self._supervisor.uplink.connections.backlog_bytes > MAX_OUTPUT_BACKLOG:
            self._throttle()

    def _throttle(self) -> None:
        has_room = self._supervisor.uplink.connections.backlog_bytes <= MAX_OUTPUT_BACKLOG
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
                self._reap_one(pid, os.waitstatus_to_exitcode(status))

    def _reap_one(self, pid: int, code: int) -> None:
        process = self._processes.pop(pid)
        del self._pids[process.id]
        process_tree.kill_group(pid)
        process_tree.kill_adopted(own={*self._processes, *self._supervisor.probes.pids})
        for pipe in process.pipes:
            pipe.close()
        verdict = process.verdict if code == -signal.SIGKILL else None
        cause, evicted = verdict or (_cause(code), code == -signal.SIGTERM)
        crash, said = (
            each.tail.decode(errors="replace") for each in (process.crash, process.stderr)
        )
        last_words = (_closures_part(crash) or said).strip()
        self._supervisor.exited(process.id, cause, evicted, last_words, code == -signal.SIGSEGV)

    def _live(
        self, arguments: SpawnArguments, spawn: Spawn, process: _Process, supervisor: int, mask: Any
    ) -> NoReturn:
        try:
            gc.freeze()  # Otherwise our first collection would copy the supervisor's pages.
            os.setpgid(0, 0)
            process_tree.die_with(supervisor)
            process_tree.adopt_orphans()
            signal.set_wakeup_fd(-1)
            signal.signal(INTERRUPT, signal.SIG_IGN)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if arguments.is_server:
                notices.outlive()
                os.register_at_fork(after_in_child=notices.restore_defaults)
            else:
                notices.handle(notices.LEAVE, signal.SIG_DFL)
                notices.restore_defaults()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._supervisor.abandon()
            for other in (*self._processes.values(), process):
                for pipe in other.pipes:
                    os.close(pipe.fd)
            _redirect_output(process)
            inheritance.begin(spawn.label)
            os.environ.update(self._environment(spawn))
            if arguments.is_server:
                arguments = self._as_server(arguments, spawn)
            if (config := self._supervisor.config).defers_preload:
                for module in config.preload:
                    importlib.import_module(module)
            _reseed_preloaded()
            if arguments.is_server:
                Server(replace(arguments, is_own_process=True)).serve()
            else:
                _work(Worker(replace(arguments, is_own_process=True)))
            inheritance.end()
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(1)


def _work(worker: Worker) -> None:
    type(this_thread).worker = worker
    signal.signal(INTERRUPT, worker.guard.on_signal)
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: worker.guard.on_unraisable(lost.exc_value) or report(lost)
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
    # Forks would all draw the same numbers. `random` reseeds itself after a fork, but these do not.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _closures_part(stack: str) -> str:
    """Cut this library's frames off a stack dump, which lists the innermost frame first."""
    return stack.partition(f'  File "{BatchRunner.run.__code__.co_filename}')[0]


def _cause(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", as the kernel does when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"
