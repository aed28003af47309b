"""Asynchronous parameter-server training that shrugs off three faults.

    python examples/digits.py [FOLDER]

Stop it at any point and run it again with the same folder, and it resumes.
"""

import logging
import os
import signal
import sys
from functools import partial

import numpy as np
from rich.logging import RichHandler
from rich.progress import Progress

import coordinator

EPOCHS, SHARDS, BATCHES = 40, 4, 44
PLANNED_UPDATES = EPOCHS * BATCHES
FAULTS = {5: "kill a worker", 10: "compute a NaN", 15: "kill the server"}  # by epoch


class Adam:
    """An ordinary class. It lives on a server, where its methods run one at a time."""

    def __init__(self, weights):
        self.weights, self.steps = weights, 0
        self.mean = [np.zeros_like(w) for w in weights]
        self.square = [np.zeros_like(w) for w in weights]

    @coordinator.read_only
    def params(self):
        return self.weights

    @coordinator.read_only
    def updates(self):
        return self.steps

    def apply(self, grads):
        self.steps += 1
        rate = 0.01 * (1 - self.steps / PLANNED_UPDATES)
        rate *= (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for w, g, mean, square in zip(self.weights, grads, self.mean, self.square, strict=True):
            mean += 0.1 * (g - mean)
            square += 0.001 * (g * g - square)
            w -= rate * mean / (np.sqrt(square) + 1e-8)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


def initial_weights():
    normal = np.random.default_rng(0).normal
    return [normal(0, 0.15, (64, 128)), np.zeros(128), normal(0, 0.1, (128, 10)), np.zeros(10)]


def forward(weights, x):
    w1, b1, w2, b2 = weights
    hidden = np.maximum(x @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def loss_and_grads(weights, x, y):
    hidden, logits = forward(weights, x)
    p = np.exp(logits - logits.max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    error = (p - np.eye(10)[y]) / len(y)
    back = error @ weights[2].T * (hidden > 0)
    loss = -np.log(p[np.arange(len(y)), y]).mean()
    return loss, [x.T @ back, back.sum(0), hidden.T @ error, error.sum(0)]


def batches(x, y, shard):
    """One shard's part of an epoch: the same batches whenever it is made again."""
    rng = np.random.default_rng(shard.seed)
    rows = rng.permutation(np.arange(shard.index, len(x), shard.count))
    for number, batch in enumerate(np.array_split(rows, BATCHES // shard.count)):
        yield number, x[batch] + rng.normal(0, 0.1, (len(batch), 64)), y[batch]


def step(opt, data, fault):
    """Runs on a worker, where the handles `opt` and `data` arrive ready to use."""
    number, x, y = next(data)
    if (data.shard.index, number, coordinator.current().attempt) != (0, 5, 0):
        fault = None
    if fault == "kill the server":
        opt.die()
    loss, grads = loss_and_grads(opt.params(), x * np.nan if fault == "compute a NaN" else x, y)
    if not np.isfinite(loss):
        raise FloatingPointError("the loss is not finite")
    opt.apply(grads)  # applied once, even though this step is about to be killed and retried
    if fault == "kill a worker":
        os.kill(os.getpid(), signal.SIGKILL)
    return loss


def train(folder, **options):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.25, random_state=0, stratify=y)
    faults, rollbacks = dict(FAULTS), 0

    with coordinator.Coordinator(**{"workers": 2, **options}) as c, Progress() as progress:
        opt = c.host(Adam, initial_weights())
        data = c.dataset(partial(batches, x, y), shards=SHARDS)
        saves = c.checkpoints(folder, keep=3)
        if (meta := saves.restore()) is None:
            saves.save(meta := {"epoch": 0})
        if epoch := meta["epoch"]:
            print(f"Resuming after epoch {epoch} of {EPOCHS}. To start afresh, delete {folder}")
        bar = progress.add_task("training", total=EPOCHS, completed=epoch)

        while epoch < EPOCHS:
            if fault := faults.pop(epoch, None):
                print(f"Epoch {epoch}: one step will {fault}")
            try:
                losses = c.epoch(step, opt, data, fault)
                saves.save({"epoch": (epoch := epoch + 1)})
                progress.update(bar, completed=epoch, description=f"loss {np.mean(losses):.3f}")
            except (FloatingPointError, coordinator.ServerLost) as error:
                if (rollbacks := rollbacks + 1) > 5:
                    raise
                epoch = saves.restore()["epoch"]  # nothing is still running, nothing can write
                print(f"Caught {type(error).__name__}; back to the start of epoch {epoch}")

        _, logits = forward(opt.params(), x_test)
        return np.mean(logits.argmax(1) == y_test), opt.updates()


if __name__ == "__main__":
    events = logging.getLogger("coordinator")  # silent until it is given a handler
    events.addHandler(RichHandler(show_path=False, show_time=False))
    events.addFilter(lambda record: not record.event.startswith("checkpoint"))
    events.setLevel(logging.INFO)
    accuracy, updates = train(sys.argv[1] if len(sys.argv) > 1 else "run")
    print(f"Test accuracy {accuracy:.1%} after {updates} of {PLANNED_UPDATES} planned updates")
    sys.exit(not (accuracy >= 0.97 and updates == PLANNED_UPDATES))
