"""Four machines with the default settings, on a switch that drops packets without a word."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coordinator
from tests.clusters.machines import ADDRESS
from tests.hosts import TOKEN
from tests.support import wait_until

pytestmark = [
    pytest.mark.alone,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

SIZE, RANKS = 100_000, 4


class Model:
    def __init__(self):
        self.w = np.zeros(SIZE)

    @coordinator.read_only
    def read(self):
        return self.w

    @coordinator.accumulated(op="sum")
    def apply(self, gradient):
        self.w = self.w - gradient


def gradient_of(w, step, rank):
    return 0.1 * w + np.random.default_rng([step, rank]).random(SIZE)


def micro_batch(model):
    me = coordinator.current()
    model.apply(gradient_of(model.read(), me.step, me.rank))


def calm_weights(steps):
    w = np.zeros(SIZE)
    for step in range(1, steps + 1):
        a, b, c, d = (gradient_of(w, step, rank) for rank in range(RANKS))
        w = w - ((a + b) + (c + d))
    return w


def nft(rules):
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


def drop(**matches):
    """The hook "forward" has what passes between machines, and the others the script's link."""
    chains = (
        f"chain {hook} {{ type filter hook {hook} priority 0; {match} drop; }}"
        for hook, match in matches.items()
    )
    nft("table bridge faults {\n" + "\n".join(chains) + "\n}")


class Run:
    def __init__(self, start, machine):
        self.c = c = start(cluster=coordinator.ListeningCluster(ADDRESS, token=TOKEN))
        self.machines = [machine("worker --workers=1") for _ in range(4)]
        wait_until(lambda: len(c.statistics().workers) == 4)
        self.model, self.numbers = c.host(Model, replicated=True), []
        self._loop = c.steps(micro_batch, self.model, accumulate=RANKS)
        while c.statistics().replicas < 4 or len(self.numbers) < 3:
            self.step()

    def step(self):
        self.numbers.append(next(self._loop).number)

    def check(self):
        for _ in range(3):
            self.step()
        assert self.numbers == [*range(1, len(self.numbers) + 1)]
        assert (self.model.read() == calm_weights(len(self.numbers))).all()


@pytest.fixture
def run(start, machine):
    return Run(start, machine)


def for_release(*values):
    return pytest.param(*values, marks=pytest.mark.release)


@pytest.mark.parametrize(
    ("seconds", "links"),
    [
        (12, "all"),
        *(
            for_release(seconds, links)
            for seconds in (2, 8, 30, 120)
            for links in ("all", "script")
        ),
    ],
)
def test_an_outage_loses_no_step_and_changes_no_bit(run, seconds, links):
    def outage():
        drop(input="", output="", **({"forward": ""} if links == "all" else {}))
        time.sleep(seconds)
        nft("delete table bridge faults")
        return time.monotonic()

    with ThreadPoolExecutor(1) as beside:
        ended = beside.submit(outage)
        while not ended.done():
            run.step()
    print(f"steps went on {time.monotonic() - ended.result():.1f} s after the outage")
    run.check()
    assert not any("calling again" in each.host.log for each in run.machines)


@pytest.mark.parametrize(
    "match",
    [
        "ip saddr { 10.77.0.2, 10.77.0.3 } ip daddr { 10.77.0.2, 10.77.0.3 }",
        for_release("ip saddr 10.77.0.2 ip daddr 10.77.0.5"),
    ],
    ids=["both ways", "one way"],
)
def test_steps_go_on_after_a_cut_with_a_warning_that_names_the_hosts_and_the_port(run, match):
    drop(forward=match)
    began = time.monotonic()
    with pytest.warns(RuntimeWarning, match=r"machine-\d cannot reach host machine-\d at 10.*:\d+"):
        run.step()
    print(f"steps went on {time.monotonic() - began:.1f} s after the cut")
    run.check()
