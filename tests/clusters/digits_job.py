"""A loop that names no cluster and no checkpoints. It is far quicker to start than a Trainer."""

import logging

import coordinator
from examples.digits import STEPS, micro_batch, report, setting

logging.basicConfig(level=logging.INFO, format="%(message)s")
with coordinator.Coordinator(seed=0, threads_per_worker=1) as c:
    opt, data = setting(c, replicated=True)
    for step in c.steps(micro_batch, opt, data, accumulate=4, stop=STEPS):
        if step.number % 20 == 0:
            logging.info("step %d: loss %.3f", step.number, sum(step.values) / len(step.values))
    report(f"After step {c.global_step}", opt.params())
