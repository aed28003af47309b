"""A cluster in memory and in virtual time, for tests. Only the names in `__all__` are public.

The core, the runtime, the supervisors, the workers and the servers are the real ones. Replaced
are the clock (`timeline`), the sockets (`sockets`) and the processes (`processes`).
"""

from coordinator.testing.cluster import SimulatedCluster
from coordinator.testing.points import point

__all__ = ["SimulatedCluster", "point"]
