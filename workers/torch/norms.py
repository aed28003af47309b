"""The norm of each of many gradients, with one transfer from their device."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from workers.torch.tensors import by_kind


def squared_norms(gradients: Mapping[str, Tensor]) -> dict[str, float]:
    """Each is by itself, so their sum does not depend on how the parameters are sharded."""
    values = {at: it.coalesce().values() if it.is_sparse else it for at, it in gradients.items()}
    names, norms = [], []
    for group in by_kind(values, values.values()):
        wide = torch.float32 if values[group[0]].itemsize < 4 else None
        found = torch._foreach_norm([values[name] for name in group], 2, dtype=wide)  # noqa: SLF001
        names += group
        norms += torch.stack(found).tolist()
    for at in [at for at, norm in enumerate(norms) if math.isinf(norm)]:
        # The squares of finite numbers may have overflowed.
        wide = torch.promote_types((each := values[names[at]]).dtype, torch.float64)
        norms[at] = float(torch.linalg.vector_norm(each, dtype=wide))
    return {name: norm * norm for name, norm in zip(names, norms, strict=True)}
