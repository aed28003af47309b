"""Training while a worker gets SIGKILL every so many seconds. `trainers` has the jobs."""

import itertools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.benchmarks.stage import check
from tests.benchmarks.trials import Trial, trainers
from tests.benchmarks.trials.trainers import ACCELERATOR_SECONDS, RANKS

SECONDS, QUICK_SECONDS = 30, 3

_ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
}
_BIN = shlex.quote(os.path.dirname(sys.executable))
_TORCHRUN = f"{_BIN}/torchrun --max-restarts=1000 --local-addr=127.0.0.1"


class Step(NamedTuple):
    time: float
    held: float  # How many records the weights hold.
    reached: float  # One more than the highest of those.
    digest: float


class Kills(Trial):
    """A workload is `kills-PERIOD-FIGURE`, where a period of 0 means no kill."""

    def __init__(self):
        self._runs = {}

    def command(self, folder):
        raise NotImplementedError

    def measure(self, workload, is_quick):
        _, period, figure = workload.split("-")
        seconds = QUICK_SECONDS if is_quick else SECONDS
        calm, steps = self._run(0, seconds), self._run(int(period), seconds)
        if figure == "share":
            ideal = RANKS * seconds / ACCELERATOR_SECONDS
            return [max(steps[-1].held - steps[0].held, 0) / ideal]
        if figure == "skipped":
            return [steps[-1].reached - steps[-1].held]
        if figure == "lost":
            return [max(step.held for step in steps) - steps[-1].held]
        digests = {step.reached: step.digest for step in calm if step.digest}
        last = [step for step in steps if step.reached in digests][-1]
        return [float(last.digest == digests[last.reached])]

    def _run(self, period, seconds):
        if period not in self._runs:
            with tempfile.TemporaryDirectory() as folder:
                self._runs[period] = self._train(Path(folder), period, seconds)
        return self._runs[period]

    def _train(self, folder, period, seconds):
        job = psutil.Popen(self.command(folder), env=os.environ | _ENV, stdin=subprocess.DEVNULL)
        try:
            while not (steps := _steps(folder)):  # The runner's time-out bounds this.
                check(job.poll() is None, "the job did not start")
                time.sleep(0.02)
            end = (began := steps[0].time) + seconds
            for kill in range(seconds // period) if period else ():
                _sleep_until(began + (kill + 0.5) * period)
                _kill_one(job, folder, first=kill)
            _sleep_until(end)
            check(job.poll() is None, "the job gave up")
            return [step for step in _steps(folder) if step.time <= end]
        finally:
            _end(job)


class Steps(Kills):
    trainer = "steps"

    def command(self, folder):
        return [sys.executable, "-m", trainers.__name__, self.trainer, folder]


class StepsCold(Steps):
    trainer = "steps_cold"


class Torchrun(Kills):
    def command(self, folder):
        job = f"--standalone --nproc-per-node={RANKS} -m {trainers.__name__} torchrun {folder}"
        return _in_own_network(f"exec {_TORCHRUN} {job}")


class Torchft(Kills):
    def command(self, folder):
        tuning = "--heartbeat_timeout_ms 500 --join_timeout_ms 1000 --quorum_tick_ms 10"
        lines = [f"{_BIN}/torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 1 {tuning}"]
        for group in range(RANKS):
            env = f"GROUP={group} TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510"
            where = f"--master-addr=127.0.0.1 --master-port={29600 + group}"
            lines.append(f"{env} {_TORCHRUN} {where} -m {trainers.__name__} torchft {folder}")
        return _in_own_network(f"unset TORCHFT_USE_OTEL; {' & '.join(lines)} & wait")


def _in_own_network(script):
    """Both peers listen on every interface."""
    return [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        f"ip link set lo up || exit; {script}",
    ]


def _steps(folder):
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [Step(*map(float, line.split())) for line in lines]


def _sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


def _kill_one(job, folder, first):
    """The workers take turns. One that is between two lives is passed over."""
    family = {process.pid: process for process in job.children(recursive=True)}
    for rank in itertools.islice(itertools.cycle(range(RANKS)), first, first + RANKS):
        with suppress(KeyError, psutil.NoSuchProcess):
            victim = family[int((folder / f"pid-{rank}").read_text())]
            if victim.status() != psutil.STATUS_ZOMBIE:
                victim.kill()
                return


def _end(job):
    """Parents are stopped first, or they would start new workers meanwhile."""
    family = set()
    with suppress(psutil.NoSuchProcess):
        while new := [each for each in [job, *job.children(recursive=True)] if each not in family]:
            family.update(new)
            for process in new:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
