"""Workloads that start what they need for themselves, and so have no use for a pool of workers."""


class Trial:
    def measure(self, workload, is_quick):
        """The samples that count. The trial does its own warming up."""
        raise NotImplementedError

    def close(self):
        pass
