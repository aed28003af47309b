"""Runs on shaped links as figures. A workload is `CASE/FIGURE`."""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.machines import site, traces
from tests.benchmarks.machines.setting import Setting, read_steps
from tests.benchmarks.stage import check
from tests.benchmarks.trials import Trial

STEPS, PERIOD, KILLS, CALM_SECONDS, TRACE_SECONDS = 8, 15, 4, 20, 150
TRACE = "BENCH_TRACE"  # The variable that names the trace's file.

CALM = {
    "4": {},
    "8": {"machines": 8},
    "fast": {"mbit": 4000},
    "tls": {"is_encrypted": True},
    "fast-tls": {"mbit": 4000, "is_encrypted": True},
    "workers": {"each": 4, "workers": 2},
    "narrow": {"is_narrow": True},
    "slow": {"each": 4, "mbit": 4000, "slowness": 3},
} | {f"{count}x3": {"machines": count, "each": 3} for count in range(2, 9)}


def stormy(case, contestant):
    """Three micro-batches each make a step that one to four machines can share evenly."""
    if case == "trace":
        seconds = TRACE_SECONDS
        counts = traces.scale(traces.read(os.environ[TRACE]), 4, seconds)
    else:
        moments = [(kill + 0.5) * PERIOD for kill in range(KILLS)]
        seconds, counts = KILLS * PERIOD, tuple(itertools.product(moments, (3, 4)))
    return Setting(contestant, each=3, saves=case == "trace", seconds=seconds, counts=counts)


@functools.cache
def train(setting):
    """The steps while the clock ran, from the one that started it, and the bytes that were sent."""
    with tempfile.TemporaryDirectory() as name:
        setting.save(folder := Path(name))
        apart = ["unshare", "--map-root-user", "--net", *site.OWN_PROCESSES]
        subprocess.run([*apart, sys.executable, "-m", site.__name__, folder], check=True)
        began, ended, sent = json.loads((folder / "outcome").read_text())
        return [each for each in read_steps(folder) if began <= each.time <= ended], sent


def gaps(steps):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(steps)]


def share(setting):
    """The micro-batches in the weights, over what the machines that were alive could have done."""
    steps, _ = train(setting)
    changes = [(0, setting.machines), *setting.counts, (setting.seconds, 0)]
    alive = sum((end - start) * count for (start, count), (end, _) in itertools.pairwise(changes))
    return (steps[-1].held - steps[0].held) * setting.micro_batch_seconds / alive


class Ours(Trial):
    contestant = "ours"

    def measure(self, workload, is_quick):
        case, figure = workload.split("/")
        if case not in CALM:
            return [self._under_faults(stormy(case, self.contestant), figure)]
        steps, sent = train(Setting(self.contestant, steps=1 if is_quick else STEPS, **CALM[case]))
        check(steps[-1].held == steps[-1].reached, "a record is missing from the weights")
        return gaps(steps) if figure == "step" else [sent / (len(steps) - 1)]

    def _under_faults(self, setting, figure):
        calm = setting._replace(seconds=CALM_SECONDS, counts=())
        if figure == "calm":  # Its last step is not cut short, or it would flatter the other runs.
            return setting.sleep / statistics.mean(gaps(train(calm)[0]))
        steps, _ = train(setting)
        if figure == "share":
            return share(setting)
        if figure == "stall":
            usual = statistics.median(gaps(train(calm)[0]))
            return max(gaps(steps), default=setting.seconds) - usual
        if figure == "lost":
            return steps[-1].reached - steps[-1].held
        return float(steps[-1].held == steps[-1].reached and self._has_calm_weights(steps, calm))

    def _has_calm_weights(self, steps, calm):
        """At the run's last digest. The calm run to that step can do without sleeps."""
        last = next((each for each in reversed(steps) if each.digest), None)
        check(last is not None, "too few steps were made to compare the weights")
        quick = calm._replace(sleep=0, mbit=40_000, seconds=0, steps=last.reached // calm.ranks)
        digests = {each.reached: each.digest for each in train(quick)[0]}
        return last.digest == digests[last.reached]


class Ddp(Ours):
    contestant = "ddp"


class Torchft(Ours):
    contestant = "torchft"


class Torchrun(Ours):
    contestant = "torchrun"
