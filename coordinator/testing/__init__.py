"""A cluster in memory and in virtual time, for tests. Only the names in `__all__` are public.

The core, the runtime, the supervisors, the workers and the servers are the real ones. Replaced
are the clock (`timeline`), the sockets (`sockets`) and the processes (`processes`).
"""

from coordinator.extras import require

require("testing", __name__, "greenlet")

from coordinator.testing.cluster import SimulatedCluster  # noqa: E402
from coordinator.testing.points import point  # noqa: E402

__all__ = ["SimulatedCluster", "point"]
