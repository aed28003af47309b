"""The order of a set of strings follows Python's hash seed, and a shard's records may follow that.

An interpreter draws its seed when it starts, and its forks inherit it. So the first process of
every host is started with the same one.
"""

from collections.abc import Mapping

HASH_SEED = "PYTHONHASHSEED"


def with_hash_seed(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for such a process. A seed that the user has chosen is kept."""
    return {**env, HASH_SEED: env.get(HASH_SEED) or "0"}
