"""Real places to save to: a tiny file system, and an S3 server on loopback."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support import reserved_port

SMALL_DISK_BYTES = 1 << 20
S3_START_SECONDS = 60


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


@dataclasses.dataclass(frozen=True)
class S3:
    url: str  # An empty folder.
    options: dict  # For `storage_options`.
    env: dict  # The same for a subprocess that takes no options.

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def files(self):
        """The paths of the objects under `url`, relative to it."""
        root = self.url.removeprefix("s3://") + "/"
        return {path.removeprefix(root) for path in self.fs.find(root)}


@pytest.fixture
def s3(s3_server):
    """A new folder on the S3 server. Mark the tests that use it as slow."""
    return dataclasses.replace(s3_server, url=f"{s3_server.url}/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, request):
    lack = pytest.fail if os.environ.get("CI") else pytest.skip
    if (weed := shutil.which("weed")) is None:
        lack("needs SeaweedFS: install seaweedfs from conda-forge and put `weed` on PATH")
    if importlib.util.find_spec("s3fs") is None:
        lack("needs s3fs")

    services = ["master", "volume", "filer", "s3"]
    flags = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    request.addfinalizer((held := contextlib.ExitStack()).close)
    ports = {flag: held.enter_context(reserved_port()) for flag in flags}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    server = S3(
        "s3://checkpoints",
        {"key": "test-key", "secret": "test-secret", "endpoint_url": endpoint},
        {
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        },
    )
    data = tmp_path_factory.mktemp("seaweedfs")
    command = [weed, "server", f"-dir={data}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-volume.max=100"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    with pytest.MonkeyPatch.context() as patch, (data / "log").open("w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        process = subprocess.Popen(command, env=os.environ | server.env, stdout=log, stderr=log)
        try:
            wait_until_listening(ports["s3.port"], process, data / "log")
            server.fs.mkdir("checkpoints")
            wait_for_volumes(ports["master.port"])
            yield server
        finally:
            process.kill()  # A polite stop takes half a minute.
            process.wait()
            # It makes these in /tmp whatever TMPDIR says.
            for port in ports.values():
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


def wait_for_volumes(port):
    """A new server holds up writes for about 15 s, which is longer than the tests' leases last."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, S3_START_SECONDS)) as master:
        master.request("GET", "/vol/grow?collection=checkpoints&count=7")
        assert json.load(master.getresponse()) == {"count": 7}


def wait_until_listening(port, process, log):
    deadline = time.monotonic() + S3_START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
