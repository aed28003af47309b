"""Deterministic kernels for the length of a block, so that a retry gives the same bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from workers.common.machine import gpus

_REFUSAL = " does not have a deterministic implementation"  # PyTorch has no class for this error.


class Determinism:
    """It is strict until an operation refuses. Only warning would leave attention varying too."""

    def __init__(self) -> None:
        self._is_relaxed = self._is_strict_now = False
        gpus.allow_determinism()

    @contextmanager
    def enforced(self, may_run_again: bool) -> Iterator[None]:
        self._is_strict_now = False
        if torch.are_deterministic_algorithms_enabled():  # The user's own choice stands.
            yield
            return
        memory: Any = torch.utils.deterministic
        before = memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark
        self._is_strict_now = may_run_again and not self._is_relaxed
        try:
            memory.fill_uninitialized_memory = torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True, warn_only=not self._is_strict_now)
            yield
        finally:
            torch.use_deterministic_algorithms(False)
            memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark = before

    def relax_for(self, error: BaseException) -> str | None:
        """If the error is a refusal that we have caused, return the operation's name."""
        if not (self._is_strict_now and isinstance(error, RuntimeError) and _REFUSAL in str(error)):
            return None
        self._is_relaxed = True
        return str(error).partition(_REFUSAL)[0].splitlines()[-1]
