"""Who runs. A contestant's module is imported only in that contestant's own process."""

from importlib import import_module

# name: (label, module, class, the distribution that it needs)
_TABLE = {
    "ours": ("Coordinator", "ours", "Ours", None),
    "trio": ("Coordinator on trio", "ours_elsewhere", "OnTrio", None),
    "asyncio": ("Coordinator on asyncio", "ours_elsewhere", "OnAsyncio", None),
    "tcp": ("Coordinator over TCP", "ours_elsewhere", "OverTcp", None),
    "deep": ("Coordinator with a long queue", "ours", "Deep", None),
    "pool": ("Pool", "pool", "Pool", None),
    "loky": ("loky", "loky_executor", "Loky", "loky"),
    "dask": ("Dask", "dask_client", "Dask", "distributed"),
    "ray": ("Ray tasks", "ray_core", "RayTasks", "ray"),
    "actors": ("Ray actors", "ray_core", "RayActors", "ray"),
}
PEERS = ("pool", "loky", "dask", "ray", "actors")
LABELS = {name: entry[0] for name, entry in _TABLE.items()}
NEEDS = {name: entry[3] for name, entry in _TABLE.items() if entry[3]}


def start(name):
    _, module, cls, _ = _TABLE[name]
    return getattr(import_module(f"{__name__}.{module}"), cls)()
