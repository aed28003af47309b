"""This library on an event loop and over TCP."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import coordinator
from tests.benchmarks.contestants.base import Contestant
from tests.benchmarks.contestants.ours import Ours
from tests.benchmarks.stage import WORKERS


class OnTrio(Contestant):
    """A whole burst runs on the loop, so the portal is crossed once for each."""

    backend = "trio"

    def __init__(self):
        from anyio.from_thread import start_blocking_portal

        self._stack = ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal(self.backend))
        opening = self._portal.wrap_async_context_manager(coordinator.open_coordinator(WORKERS))
        self.c = self._stack.enter_context(opening)

    def submitter(self, fn):
        return lambda *args: self._portal.call(self.c.schedule, fn, *args)

    def gather(self, handles):
        return self._portal.call(self.c.fetch, handles)

    def burst(self, fn, count, *args):
        async def burst(c):
            return await c.fetch([await c.schedule(fn, n, *args) for n in range(count)])

        return self._portal.call(burst, self.c)

    def close(self):
        self._stack.close()


class OnAsyncio(OnTrio):
    backend = "asyncio"


@contextmanager
def on_loopback(hosts, workers):
    """A listening cluster, and a function that starts its hosts once its coordinator is open."""
    token = secrets.token_hex()
    cluster = coordinator.ListeningCluster("127.0.0.1:0", token=token, tls=False)

    def start():
        command = "-m", "coordinator", "worker", "--tls=off", "--connect", cluster.address
        for _ in range(hosts):
            host = subprocess.Popen(
                [sys.executable, *command, f"--workers={workers}"],
                env=os.environ | {"COORDINATOR_TOKEN": token},
            )
            started.enter_context(host)
            started.callback(host.terminate)

    with ExitStack() as started:
        yield cluster, start


class OverTcp(Ours):
    def __init__(self):
        self._hosts = ExitStack()
        cluster, start_hosts = self._hosts.enter_context(on_loopback(1, WORKERS))
        super().__init__(cluster=cluster)
        start_hosts()

    def close(self):
        super().close()
        self._hosts.close()
