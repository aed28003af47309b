"""Ways for a test and its closures to wait for each other, with no guess at how long it takes."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

import coordinator
from coordinator.core.effects import Topic

PATIENCE = 60  # seconds; only a test that is failing ever waits this long
ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "coordinator"]


def wait_until(condition, seconds=PATIENCE):
    """Poll for a state that another process brings about, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} never held"
        time.sleep(0.002)
    return result


class Flag:
    """An event that works across processes, and remembers who set it."""

    def __init__(self, path):
        self.path = str(path)

    def set(self):
        Path(draft := f"{self.path}.{os.getpid()}").write_text(str(os.getpid()))
        os.replace(draft, self.path)

    def is_set(self):
        return os.path.exists(self.path)

    def wait(self):
        """Returns the pid of the setter."""
        wait_until(self.is_set)
        return int(Path(self.path).read_text())

    def clear(self):
        os.remove(self.path)


def block(started, release=None, value=None):
    """A closure that says that it has started, and runs until it is released or cancelled."""
    started.set()
    if release is None:
        time.sleep(999)
    release.wait()
    return value


def fail(error=None):
    raise error or ValueError("on purpose")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ready_workers(c, count):
    """Wait until there are exactly `count` workers, all idle, and return them."""

    def ready():
        workers = c.statistics().workers
        return [worker.state for worker in workers] == ["idle"] * count and workers

    return wait_until(ready)


@contextmanager
def reserved_port():
    """A port on loopback that refuses calls until the test listens on it.

    It stays bound, so the kernel hands it to nobody else meanwhile.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run(*command, **options):
    """Run `command` to a clean end, and return what it printed."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def script(folder, source, **options):
    """Start `source` as a user's main script. The end of the block waits for it."""
    path = Path(folder, "train.py")
    path.write_text(textwrap.dedent(source))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([sys.executable, str(path)], cwd=folder, **options) as process:
        try:
            yield process
        except BaseException:
            process.kill()  # or a failing test would hang
            raise


def run_script(folder, source, **options):
    """Run `source` to a clean end, and return what it printed."""
    with script(folder, source, **options) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    return out


class Tally:
    """A hosted object that counts the writes that it has applied."""

    def __init__(self):
        self.count = 0

    def add(self, seconds=0, began=None):
        if began is not None:
            began.set()
        time.sleep(seconds)
        self.count += 1
        return self.count

    @coordinator.read_only
    def read(self):
        return self.count


def die_once():
    """In a closure: kill the worker, unless this is a retry."""
    if coordinator.current().attempt == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def waiting_calls(c):
    """How many calls are waiting on the queue. No public name tells a test that."""
    runtime = c._session.runtime
    return runtime.read(lambda: len(runtime._watchers._by_topic.get(Topic.PHASE, ())))


def tcp_bytes(pid):
    """What a process has sent and received on its open TCP connections, as the kernel counts."""
    rows = re.split(r"\n(?=\S)", run("ss", "--tcp", "--info", "--processes", "--numeric"))
    own = " ".join(row for row in rows if f"pid={pid}," in row)
    return sum(map(int, re.findall(r"bytes_(?:acked|received):(\d+)", own)))
