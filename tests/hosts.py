"""The real `coordinator worker` and `coordinator server`, as a test sees them."""

import os
import subprocess
from contextlib import suppress

import psutil

from tests.support import COMMAND, PATIENCE, wait_until

TOKEN = "the-token-of-these-tests"


class HostProcess:
    """It runs in `folder`, which is also where it keeps temporary files."""

    def __init__(self, folder, arguments, env=None, command=COMMAND):
        self.folder, self._log = folder, folder / "log"
        env = {"COORDINATOR_TOKEN": TOKEN} if env is None else env
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*command, *arguments],
                cwd=folder,
                env={**os.environ, "TMPDIR": str(folder), **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    @property
    def scratch(self):
        return list(self.folder.glob("coordinator-*"))

    def says(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times or self.process.poll() is not None)
        assert self.log.count(text) >= times, self.log

    def wait(self, seconds=PATIENCE):
        return self.process.wait(seconds)

    def output(self):
        self.wait()
        return self.log

    def stop(self):
        with suppress(psutil.NoSuchProcess):
            for process in self.family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()
        print(self.log[-20_000:])  # shown if the test has failed


class Journal:
    """A hosted object that shows every write that was applied."""

    def __init__(self):
        self.entries = []

    def add(self, *entries):
        self.entries += entries
        return self.entries
