"""`workers=0`: the same supervisor, worker and servers, as threads of the user's process."""

import socket
import tempfile
import threading
from typing import TYPE_CHECKING

from coordinator.clusters.base import Cluster
from workers.supervisor.loop import Supervisor
from workers.supervisor.threads import Threads
from workers.wire.link import Link

if TYPE_CHECKING:
    from coordinator.runtime.loop import Runtime


class InProcessCluster(Cluster):
    _starts_at_once = True

    def _open(self, workers: int | None) -> None:
        ours, theirs = socket.socketpair()
        self._link = Link(ours)
        supervisor = Supervisor([Link(theirs)], tempfile.mkdtemp(prefix="coordinator-"), Threads)
        self._thread = threading.Thread(
            target=supervisor.serve, name="coordinator-supervisor", daemon=True
        )
        self._thread.start()

    async def _serve(self, runtime: "Runtime") -> None:
        runtime.call(lambda: runtime.peers.add_host([self._link]))

    async def _aclose(self) -> None:
        self._link.close()
        self._thread.join()  # it only has a directory to remove
