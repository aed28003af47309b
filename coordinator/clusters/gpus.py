"""Keeping a host out of a run that is on GPUs, if it would train on its CPU."""

from workers.common.machine import gpus
from workers.wire.protocol.supervisor import Configure
from workers.wire.transport.admission import Join

_ON_CPUS = "To train on CPUs, give `coordinator run` the option --gpus-per-worker 0."


class GpuRule:
    """If it `follows_first_host`, that host decides for a script that has not asked for GPUs."""

    def __init__(self, follows_first_host: bool) -> None:
        self._follows_first_host = follows_first_host
        self._first: dict[None, Join] = {}  # Threads race to fill it, and `setdefault` is atomic.

    def objection(self, join: Join, config: Configure) -> str | None:
        if join.gpus is None or config.gpus_per_worker == 0 or gpus.named(config.env):
            return None
        lack = f"host {join.host} has no GPU"
        lack += f" that works ({join.gpu_problem})" if join.gpu_problem else ""
        if config.gpus_per_worker:
            remedy = "Check its driver and CUDA_VISIBLE_DEVICES, or start it on another machine."
            return None if join.gpus else f"{lack}, and the script asks for GPUs. {remedy}"
        if not self._follows_first_host:
            return None
        if join.gpu_problem:
            return f"{lack}. Mend its driver or its PyTorch. {_ON_CPUS}"
        first = self._first.setdefault(None, join)
        if first.gpus and not join.gpus:
            return f"{lack}, and the run is on GPUs, as {first.host} has some. {_ON_CPUS}"
        if join.gpus and not first.gpus:
            return (
                f"host {join.host} has GPUs, but the run is on CPUs, as {first.host} joined first "
                "and has none. Start `coordinator run` again with --gpus-per-worker 1."
            )
        return None
