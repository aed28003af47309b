"""The digits example on a cluster. Every recipe here runs it; put your own script in its place.

python -m deploy.train FOLDER [--ray]
"""

import argparse
import logging
import sys

import coordinator
from examples.digits import PLANNED_UPDATES, train

parser = argparse.ArgumentParser(description="Train the digits example on a cluster.")
parser.add_argument("folder", help="for checkpoints; only this process needs to see it")
parser.add_argument("--ray", action="store_true", help="have Ray place the hosts")
arguments = parser.parse_args()

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
if arguments.ray:
    cluster = coordinator.RayCluster()
else:
    cluster = coordinator.ListeningCluster.from_environment()
accuracy, updates = train(arguments.folder, cluster=cluster, workers=None)  # all that there are
print(f"Test accuracy {accuracy:.1%} after {updates} of {PLANNED_UPDATES} planned updates")
sys.exit(not (accuracy >= 0.97 and updates == PLANNED_UPDATES))
