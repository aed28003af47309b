"""A real S3 server, which is SeaweedFS."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support import reserved_port

S3_START_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class S3:
    url: str  # An empty folder.
    options: dict  # For `storage_options`.
    env: dict  # The same for a subprocess that takes no options.
    loop: asyncio.AbstractEventLoop

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, loop=self.loop, use_listings_cache=False)

    def files(self):
        """The paths of the objects under `url`, relative to it."""
        root = self.url.removeprefix("s3://") + "/"
        return {path.removeprefix(root) for path in self.fs.find(root)}


@contextlib.contextmanager
def own_loop():
    """fsspec's own thread stays in the network namespace of whichever test first needs it."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextlib.contextmanager
def running_s3(data, bucket, ip="127.0.0.1"):
    lack = pytest.fail if os.environ.get("CI") else pytest.skip
    if (weed := shutil.which("weed")) is None:
        lack("needs SeaweedFS: install seaweedfs from conda-forge and put `weed` on PATH")
    if importlib.util.find_spec("s3fs") is None:
        lack("needs s3fs")

    services = ["master", "volume", "filer", "s3"]
    flags = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    held = contextlib.ExitStack()
    ports = {flag: held.enter_context(reserved_port()) for flag in flags}
    endpoint = f"http://{ip}:{ports['s3.port']}"
    server = S3(
        f"s3://{bucket}",
        {"key": "test-key", "secret": "test-secret", "endpoint_url": endpoint},
        {
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        },
        held.enter_context(own_loop()),
    )
    command = [weed, "server", f"-dir={data}", f"-ip={ip}", f"-ip.bind={ip}", "-s3"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-volume.max=100"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    with held, pytest.MonkeyPatch.context() as patch, (data / "log").open("w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        process = subprocess.Popen(command, env=os.environ | server.env, stdout=log, stderr=log)
        try:
            wait_until_listening((ip, ports["s3.port"]), process, data / "log")
            held.callback(server.fs.close_session, server.loop, server.fs.s3)
            server.fs.mkdir(bucket)
            wait_for_volumes(ip, ports["master.port"], bucket)
            yield server
        finally:
            process.kill()  # A polite stop takes half a minute.
            process.wait()
            # It makes these in /tmp whatever TMPDIR says.
            for port in ports.values():
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


def wait_for_volumes(ip, port, bucket):
    """A new server holds up writes for about 15 s, which is longer than the tests' leases last."""
    with contextlib.closing(HTTPConnection(ip, port, S3_START_SECONDS)) as master:
        master.request("GET", f"/vol/grow?collection={bucket}&count=7")
        assert json.load(master.getresponse()) == {"count": 7}


def wait_until_listening(address, process, log):
    deadline = time.monotonic() + S3_START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address, 1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
