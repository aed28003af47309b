"""One supervisor on this machine, in a fresh interpreter. The user's process is never forked."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from coordinator.clusters.base import HostProvider
from coordinator.runtime.loop import Runtime
from workers.common.machine import gpus
from workers.common.machine.cores import usable_cores
from workers.common.machine.hashing import HASH_SEED, with_hash_seed
from workers.supervisor.local import CLEAN_UP
from workers.wire.transport.link import Link

RESTART_SECONDS = 0.1
EXIT_SECONDS = 5.0  # A supervisor gets this long to clean up, before we do it.
KEEPER_SECONDS = 1.0  # The keeper, which is the supervisor's parent, gets this long after that.

# The supervisor gets this process's `sys.path`, so that it can import the user's own modules.
_PROGRAM = """\
import sys
_, fd, parent, scratch, *sys.path[:] = sys.argv
del sys.argv[1:]
from workers.supervisor.local import main
main(int(fd), int(parent), scratch)"""


class LocalHost(HostProvider):
    starts_at_once = is_one_machine = True

    def __init__(self, gpus_per_worker: float | None, env: Mapping[str, str]) -> None:
        self._gpus_per_worker, self._env = gpus_per_worker, env

    def default_workers(self) -> int:
        return gpus.fitting({**os.environ, **self._env}, self._gpus_per_worker, usable_cores())

    def open(self, workers: int | None) -> None:
        self._launch()

    async def serve(self, runtime: Runtime) -> None:
        import anyio

        core = runtime.core
        while True:
            await self._attend(runtime)
            await anyio.sleep(RESTART_SECONDS)
            # A supervisor that failed to start is tried again only when there is new work.
            while core.is_closed or not (self._had_started or core.needs_hosts):
                await anyio.sleep(RESTART_SECONDS)
            self._launch()

    async def close(self) -> None:
        import anyio

        self._link.close()
        with anyio.move_on_after(EXIT_SECONDS if self._had_started else 0):
            while self._process.poll() is None:
                await anyio.sleep(0.002)
        self._clean_up()

    def _launch(self) -> None:
        self._had_started = self._is_cleaned_up = False
        self._scratch = tempfile.mkdtemp(prefix="coordinator-")
        ours, theirs = socket.socketpair()
        self._link = Link(ours)
        arguments = [theirs.fileno(), os.getpid(), self._scratch, *sys.path]
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
        chosen = {name: value for name, value in self._env.items() if name == HASH_SEED}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _PROGRAM, *map(str, arguments)],
                env=with_hash_seed({**os.environ, **chosen}),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the user's process alone.
            )

    async def _attend(self, runtime: Runtime) -> None:
        import anyio

        ended = anyio.Event()

        def on_offer() -> None:
            self._had_started = True

        def on_close() -> None:
            self._clean_up()
            ended.set()
            if not self._had_started:
                code = self._process.returncode
                problem = f"the supervisor ended with code {code} before it was ready"
                runtime.core.fail_start(f"{problem}; see its output above")

        runtime.call(runtime.connections.add_host, [self._link], on_close, on_offer)
        await ended.wait()

    def _clean_up(self) -> None:
        """Kill leftover processes and remove scratch files, in case the supervisor could not."""
        if self._is_cleaned_up:
            return
        self._is_cleaned_up = True
        keeper = self._process
        keeper.send_signal(CLEAN_UP)
        with suppress(subprocess.TimeoutExpired):
            keeper.wait(KEEPER_SECONDS)
        if keeper.returncode is None or keeper.returncode < 0:  # It is frozen, or was killed.
            _kill_family(keeper.pid, is_alive=keeper.returncode is None)
            keeper.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _kill_family(leader: int, is_alive: bool) -> None:
    import psutil

    family = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and (is_alive or process.pid != leader):
                family += [process, *process.children(recursive=True)]
    for process in family:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
