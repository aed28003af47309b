"""The files in deploy/, and what a run of theirs must print."""

import functools
import os
import re
import shutil
import sys

from tests.support import ROOT

TRAINING_PATIENCE = 300  # seconds, for a whole run on a crowded machine
DEPLOY = ROOT / "deploy"
PATH = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # with this environment active
# Runs a command so that no descendant outlives it, not even a daemon.
CONTAINED = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "sh"]


def manifests(name):
    import yaml

    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def app_folder(path):
    """Lay out the images' working directory, as the Dockerfile does."""
    after_workdir = (DEPLOY / "Dockerfile").read_text().partition("WORKDIR")[2]
    for source, folder in re.findall(r"^COPY (\S+) (\S+)$", after_workdir, re.MULTILINE):
        (path / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / source, path / folder)
    return path


def with_quick_script(folder):
    """Put the digits in the place of the recipes' Trainer script."""
    source = (ROOT / "tests/clusters/digits_job.py").read_text()
    (folder / "examples/trainer.py").write_text(source.replace("examples.digits", "digits"))
    return folder


@functools.cache
def calm_digest():
    from examples import digits

    return digits.report("calm", digits.train_calmly())[1]


def assert_trained(output):
    found = re.search(r"test accuracy ([\d.]+)%, digest of the weights (\w+)", output)
    assert found, output
    assert float(found[1]) >= 97 and found[2] == calm_digest()
