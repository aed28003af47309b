"""One contestant's own process: `heat CONTESTANT FD EFFORT WORKLOAD...`.

It writes a line of JSON to the descriptor for each workload, and ends at the first failure.
"""

import gc
import json
import sys
import time
from contextlib import closing

from tests.benchmarks import contestants, workloads
from tests.benchmarks.stage import muster
from tests.benchmarks.trials import Trial

# The least warm-up, then the least that counts: each as a number of samples and as seconds.
EFFORTS = {"full": ((1, 0.5), (3, 1.0)), "quick": ((1, 0.0), (1, 0.0))}
# These start processes or touch fresh memory, and some peers need this many times the warm-up.
MORE_WARM_UP = {"array": 4, "server": 4}


def take(samples, count, seconds):
    taken, end = [], time.monotonic() + seconds
    while len(taken) < count or time.monotonic() < end:
        taken.append(next(samples))
    return taken


def measure(contestant, workload, effort):
    if isinstance(contestant, Trial):
        return contestant.measure(workload, effort == "quick")
    if (samples := workloads.WORKLOADS.get(workload)) is None:
        from tests.benchmarks import growth  # It imports this library, which a peer must not.

        samples = growth.WORKLOADS[workload]
    (count, seconds), counted = EFFORTS[effort]
    muster(contestant)
    gc.collect()
    with closing(samples(contestant)) as samples:
        take(samples, count, seconds * MORE_WARM_UP.get(workload.split("-")[0], 1))
        return take(samples, *counted)


def main(name, fd, effort, *names):
    with open(int(fd), "w") as out, closing(contestants.start(name)) as contestant:
        for workload in names:
            print(json.dumps(measure(contestant, workload, effort)), file=out, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
