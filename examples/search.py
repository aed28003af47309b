"""A hyper-parameter search with early stopping, on the async API.

    python examples/search.py

Trials report their score after each epoch. At a few fixed epochs, one that is below the median
of those that got there before it is cancelled, and its worker takes the next.
"""

import itertools
import statistics
import sys
from collections import defaultdict

import anyio
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import coordinator

EPOCHS, RUNGS = 60, (3, 6, 12)
GRID = [
    {"hidden_layer_sizes": width, "learning_rate_init": rate}
    for width, rate in itertools.product([128, 32, 8], [1e-2, 1e-4, 1.0, 1e-3, 1e-5])
]


def trial(settings, data):
    x, x_valid, y, y_valid = data
    model = MLPClassifier(**settings, batch_size=32, random_state=0)
    for epoch in range(1, EPOCHS + 1):
        model.partial_fit(x, y, classes=range(10))
        coordinator.current().report((epoch, score := model.score(x_valid, y_valid)))
    return score, model


async def search(data):
    """Returns the best model, how many trials were stopped, and how many epochs were run."""
    async with coordinator.open_coordinator(workers=2, preload=["sklearn.neural_network"]) as c:
        shared = await c.share(data)
        trials = {await c.schedule(trial, settings, shared): settings for settings in GRID}
        scores, stopped, epochs = defaultdict(list), set(), 0

        async for handle, (epoch, score) in c.reports(trials):
            epochs += 1
            if epoch in RUNGS and handle not in stopped:
                scores[epoch].append(score)
                if score < statistics.median(scores[epoch]):
                    print(f"Stopping {trials[handle]} at epoch {epoch} with {score:.1%}")
                    stopped.add(handle)
                    handle.cancel()

        finished = await c.fetch([handle for handle in trials if handle not in stopped])
        _, best = max(finished, key=lambda result: result[0])
        return best, len(stopped), epochs


def main():
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, random_state=0, stratify=y)
    best, stopped, epochs = anyio.run(search, train_test_split(x, y, random_state=0, stratify=y))
    accuracy, budget = best.score(x_test, y_test), len(GRID) * EPOCHS
    print(f"Test accuracy {accuracy:.1%}; {stopped} trials stopped; {epochs} of {budget} epochs")
    return accuracy > 0.95 and epochs < 0.75 * budget


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
