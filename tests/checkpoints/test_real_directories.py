"""URLs of stores that have real directories. Each is served from the test's own folder."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from coordinator.checkpoints import lock
from coordinator.checkpoints.bucket import Bucket
from coordinator.checkpoints.folder import Folder
from coordinator.checkpoints.mirror import Mirror
from tests.checkpoints.samples import loaded_step, save, steps
from tests.support import Tally
from workers.common.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PASSWORD = "open-sesame"

# Each serves the folder that it is given, and prints its port. SFTP hangs up at a line of input.
SERVERS = {
    "sftp": f"""
import asyncio, sys, asyncssh

class Login(asyncssh.SSHServer):
    def connection_made(self, connection): connections.append(connection)
    def password_auth_supported(self): return True
    def validate_password(self, user, password): return password == "{PASSWORD}"

async def main():
    server = await asyncssh.listen(
        "127.0.0.1", 0, server_factory=Login,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=sys.argv[1]),
    )
    print(server.get_port(), flush=True)
    while await asyncio.to_thread(input):
        while connections:
            connections[-1].close()
            await connections.pop().wait_closed()
        print("hung up", flush=True)

connections = []
asyncio.run(main())
""",
    "ftp": f"""
import sys
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

FTPHandler.authorizer.add_user("me", "{PASSWORD}", sys.argv[1], perm="elradfmw")
server = FTPServer(("127.0.0.1", 0), FTPHandler)
print(server.address[1], flush=True)
server.serve_forever()
""",
}
PACKAGES = {"sftp": ["asyncssh", "paramiko"], "ftp": ["pyftpdlib"]}
SFTP, FTP = (pytest.param(scheme, marks=pytest.mark.slow) for scheme in SERVERS)


@dataclass
class Served:
    url: str
    path: Path  # This is the same folder, which does not exist yet.
    options: dict
    server: subprocess.Popen | None = None


@pytest.fixture(params=["local", SFTP, FTP])
def store(request, tmp_path):
    scheme, path = request.param, tmp_path / "runs/first"
    if scheme == "local":
        yield Served(f"local://{path}", path, {})
        return
    for package in PACKAGES[scheme]:
        pytest.importorskip(package)
    options = {"allow_agent": False, "look_for_keys": False} if scheme == "sftp" else {}
    command = [sys.executable, "-c", SERVERS[scheme], tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            address = f"127.0.0.1:{int(server.stdout.readline())}"
            yield Served(f"{scheme}://me:{PASSWORD}@{address}/runs/first", path, options, server)
        finally:
            server.kill()


@pytest.fixture
def open_folder(store):
    with contextlib.ExitStack() as opened:
        yield lambda keep=3: opened.enter_context(
            contextlib.closing(Folder(store.url, keep, store.options))
        )


def test_directories_are_made_and_those_that_are_emptied_go(store, open_folder):
    writer, reader = open_folder(keep=2), open_folder()
    assert reader.load() is None and not store.path.exists()
    save(writer, 1)
    assert loaded_step(reader) == 1
    (store.path / "ckpt-1/scores").write_text("theirs")
    (store.path / "ckpt-2").mkdir()  # A kill can leave this.
    save(writer, 3, 4, 5)
    assert (loaded_step(reader), steps(reader)) == (5, [4, 5])
    writer.close()
    left = set(os.listdir(store.path)) - {".coordinator-lock"}  # A local folder keeps its lock.
    assert sorted(left) == ["ckpt-1", "ckpt-4", "ckpt-5"]
    assert sorted(os.listdir(store.path / "ckpt-1")) == ["manifest.pending", "scores"]


def test_a_run_saves_and_restores_through_its_servers(store, start):
    c = start(1)
    tally, saves = c.host(Tally), c.checkpoints(store.url, storage_options=store.options)
    tally.add()
    saves.save()
    tally.add()
    saves.restore()
    assert tally.read() == 1


def test_a_trainers_folder_comes_back_unless_a_file_is_missing(store, tmp_path):
    (folder := tmp_path / "checkpoint-1").mkdir()
    (folder / "weights").write_text("trained")
    mirror = Mirror(Bucket(store.url, store.options), print)
    mirror.upload([folder], None)
    mirror.close()
    assert mirror.wait() and mirror.download(folder.name, tmp_path / "back")
    assert (tmp_path / "back/checkpoint-1/weights").read_text() == "trained"
    (store.path / "checkpoint-1/weights").unlink()
    assert not mirror.download(folder.name, tmp_path / "again")


def test_a_large_file_comes_back(open_folder):
    folder, size = open_folder(), 5 << 20
    save(folder, 1, size=size)
    assert loaded_step(folder, size) == 1


def test_renewing_the_lease_disturbs_no_save_and_keeps_others_out(open_folder, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.0005)
    first = open_folder()
    save(first, *range(20))
    with pytest.raises(CheckpointError, match="another run is saving"):
        save(open_folder(), 99)
    assert steps(first) == [17, 18, 19]


def test_two_runs_cannot_begin_the_same_checkpoint(store):
    store.path.mkdir(parents=True)
    bucket = Bucket(store.url, store.options)
    bucket.begin("ckpt-1", "manifest.pending", b"first")
    with pytest.raises(OSError):
        bucket.begin("ckpt-1", "manifest.pending", b"second")
    assert bucket.read("ckpt-1", "manifest.pending") == b"first"


@pytest.mark.parametrize("store", ["local", SFTP], indirect=True)
def test_a_linked_checkpoint_is_read_and_never_deleted(store, open_folder):
    save(folder := open_folder(keep=1), 1)
    (store.path / "ckpt-1").rename(store.path.parent / "best")
    (store.path / "ckpt-1").symlink_to("../best")
    save(folder, 2, 3)
    assert steps(folder) == [1, 3]


@pytest.mark.parametrize("store", [SFTP], indirect=True)
def test_a_path_names_the_machine_and_no_message_has_the_password(store, open_folder):
    save(folder := open_folder(), 1)
    assert folder.list()[0].path == store.url.replace(f"me:{PASSWORD}@", "") + "/ckpt-1"
    with pytest.raises(CheckpointError, match="Authentication failed") as raised:
        Folder(store.url.replace(PASSWORD, "mistyped"), 3, store.options)
    assert "mistyped" not in str(raised.value)


@pytest.mark.parametrize("store", [SFTP], indirect=True)
def test_a_broken_connection_costs_at_most_one_save(store, open_folder):
    save(folder := open_folder(), 1)
    os.write(store.server.stdin.fileno(), b"hang up\n")
    store.server.stdout.readline()
    with contextlib.suppress(CheckpointError):
        save(folder, 2)
    save(folder, 3)
    assert loaded_step(folder) == 3


def test_no_directory_is_made_on_an_object_store_where_that_would_create_a_bucket(
    monkeypatch, tmp_path
):
    for method in ("mkdir", "makedirs", "rmdir"):
        monkeypatch.delattr(MemoryFileSystem, method)
        monkeypatch.delattr(AbstractFileSystem, method)
    with contextlib.closing(Folder(f"memory://{tmp_path}", 1)) as folder:
        save(folder, 1, 2)
        assert steps(folder) == [2]
