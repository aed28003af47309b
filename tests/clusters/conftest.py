import ctypes
import os
import shutil
import subprocess
import sys

import pytest

CLONE_NEWNET = 0x40000000


@pytest.fixture
def own_network():
    """Puts this thread, and all that it starts, in a new network that has only loopback."""
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root on Linux, and the packages of .ci/system-packages")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0
