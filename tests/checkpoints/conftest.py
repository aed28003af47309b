"""Real places to save to: a tiny file system, and an S3 server on loopback."""

import dataclasses
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.s3 import running_s3

SMALL_DISK_BYTES = 1 << 20


@pytest.fixture
def small_disk(tmp_path):
    """A directory on a tmpfs of SMALL_DISK_BYTES.

    The mount lives in a helper's private namespace and is reached through /proc, so it needs no
    root and cannot outlive the test.
    """
    if shutil.which("unshare") is None:
        pytest.skip("mounting a small tmpfs needs unshare")
    mount = tmp_path / "small-disk"
    mount.mkdir()
    script = f'mount -t tmpfs -o size={SMALL_DISK_BYTES} tmpfs "$0" && echo mounted && cat'
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        if (answer := holder.stdout.readline().strip()) != "mounted":
            pytest.skip(f"not permitted to mount a small tmpfs: {answer}")
        yield Path(f"/proc/{holder.pid}/root{mount}")


@pytest.fixture
def s3(s3_server):
    """A new folder on the S3 server. Mark the tests that use it as slow."""
    return dataclasses.replace(s3_server, url=f"{s3_server.url}/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("seaweedfs"), "checkpoints") as server:
        yield server
