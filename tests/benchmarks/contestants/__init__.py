"""Who runs. A contestant's module is imported only in that contestant's own process.

Ours has its default settings. A peer that crashes or hangs gets a second try, and ours does not.
Each peer is used in the quickest way that we know:

Pool: `apply_async`. A shared array is a mapped file, and the server is a `BaseManager`. After an
    error it is terminated and made anew. A killed worker's closure never settles.
loky: `get_reusable_executor`, with arrays as for Pool. After an error or a kill it is made anew.
Dask: `submit(pure=False)` on two single-threaded processes, `scatter(hash=False)`, and an actor.
    After an error the busy worker is killed, since `restart_workers` would wait 4 s.
Ray tasks: a remote function that is declared once, `ray.put` into pages that have been touched, and
    an actor. After an error it uses `ray.cancel`, forced only for a sleeper.
Ray actors: two that are called in turn, with `max_restarts=-1`. After an error they are replaced.
"""

from pkgutil import resolve_name

# For each name: its label, its class, and the distribution that it needs.
_TABLE = {
    "ours": ("Coordinator", "contestants.ours:Ours", None),
    "pool": ("Pool", "contestants.pool:Pool", None),
    "trio": ("Coordinator on trio", "contestants.ours_elsewhere:OnTrio", None),
    "asyncio": ("Coordinator on asyncio", "contestants.ours_elsewhere:OnAsyncio", None),
    "tcp": ("Coordinator over TCP", "contestants.ours_elsewhere:OverTcp", None),
    "loky": ("loky", "contestants.loky_executor:Loky", "loky"),
    "dask": ("Dask", "contestants.dask_client:Dask", "distributed"),
    "ray": ("Ray tasks", "contestants.ray_core:RayTasks", "ray"),
    "actors": ("Ray actors", "contestants.ray_core:RayActors", "ray"),
    "graph": ("Ray's compiled graph", "trials.graph:Graph", "ray"),
    "deep": ("Coordinator with a long queue", "contestants.ours:Deep", None),
    "counts": ("Coordinator at two sizes", "trials.counts:Counts", None),
    "hosted": ("Coordinator with a module", "trials.models:Hosted", "torch"),
    "ddp": ("DDP on gloo", "trials.models:Ddp", "torch"),
    "saves": ("Coordinator's checkpoints", "trials.saves:Ours", "torch"),
    "torch": ("PyTorch's checkpoints", "trials.saves:Theirs", "torch"),
    "steps": ("`c.steps`", "trials.kills:Steps", "torch"),
    "cold": ("`c.steps`, without `preload`", "trials.kills:StepsCold", "torch"),
    "torchft": ("torchft, tuned", "trials.kills:Torchft", "torchft"),
    "torchrun": ("torchrun, saving each step", "trials.kills:Torchrun", "torch"),
    "replicas": ("`c.steps`, replicated", "machines.trial:Ours", "torch"),
    "ddp-hosts": ("DDP on gloo", "machines.trial:Ddp", "torch"),
    "torchft-hosts": ("torchft, tuned", "machines.trial:Torchft", "torchft"),
    "torchrun-hosts": ("torchrun, saving each step", "machines.trial:Torchrun", "torch"),
    "server": ("Coordinator's server", "trials.large_model:Server", "torch"),
    "bare": ("Bare sums and AdamW", "trials.large_model:Bare", "torch"),
    "loop": ("A plain loop", "trials.loops:Plain", "transformers"),
    "hosted-loop": ("`c.steps`", "trials.loops:Ours", "transformers"),
    "ddp-loop": ("DDP under torchrun", "trials.loops:Torchrun", "transformers"),
    "trainer": ("Our Trainer", "trials.fine_tune:Ours", "transformers"),
    "stock": ("The stock Trainer", "trials.fine_tune:Stock", "transformers"),
}
PEERS = ("pool", "loky", "dask", "ray", "actors")
LABELS = {name: entry[0] for name, entry in _TABLE.items()}
NEEDS = {name: entry[2] for name, entry in _TABLE.items() if entry[2]}


def start(name):
    return resolve_name(f"tests.benchmarks.{_TABLE[name][1]}")()
