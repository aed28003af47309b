"""Running `coordinator worker` or `coordinator server` as a child process."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

from workers.common.machine import gpus
from workers.common.machine.hashing import with_hash_seed
from workers.wire.transport.credentials import TLS, TOKEN, TOKEN_FILE

TAIL_BYTES = 2000


class HostProcess:
    """A child that dies with the thread that started it. With `hides_gpus`, it sees no GPU."""

    def __init__(self, arguments: list[str], token: str, hides_gpus: bool) -> None:
        env = {name: value for name, value in os.environ.items() if name not in (TOKEN_FILE, TLS)}
        if hides_gpus:
            env |= gpus.hidden(env)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "coordinator", *arguments, f"--parent={os.getpid()}"],
            env=with_hash_seed(env) | {TOKEN: token},
            stderr=self._errors,
            process_group=0,  # Ctrl-C is for the user's process alone.
        )
        self.pid, self.drain = self._process.pid, self._process.terminate

    def has_ended(self, seconds: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def close(self) -> str | None:
        """Kill the process if it still runs. If it had failed, return the end of its stderr."""
        self._process.kill()
        with self._errors as errors:
            errors.seek(max(errors.tell() - TAIL_BYTES, 0))
            tail = errors.read().decode(errors="replace").strip()
        return f"on {socket.gethostname()}: {tail}" if self._process.wait() > 0 else None
