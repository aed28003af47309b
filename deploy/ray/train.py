"""The digits example on Ray, which places the hosts. Put your own script in its place.

python -m deploy.ray.train FOLDER
"""

import logging
import signal
import sys

import coordinator
from examples.digits import STEPS, micro_batch, report, setting

# As a container's first process, this one would ignore a SIGTERM that it did not handle.
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
cluster = coordinator.RayCluster()

# `workers=None` takes all that there are. However many that is, the weights are the same.
with coordinator.Coordinator(workers=None, cluster=cluster, seed=0, threads_per_worker=1) as c:
    opt, data = setting(c, replicated=True)  # So only this script needs a reliable machine.
    saving = {"checkpoints": c.checkpoints(sys.argv[1]), "save_on": signal.SIGTERM}
    for step in c.steps(micro_batch, opt, data, accumulate=4, stop=STEPS, **saving):
        if step.number % 20 == 0:
            logging.info("step %d: loss %.3f", step.number, sum(step.values) / len(step.values))
    accuracy, _ = report(f"After step {c.global_step}", opt.params())
    if accuracy < 0.97:
        sys.exit("the model has not learnt")
