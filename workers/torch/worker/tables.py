"""Sparse embeddings on a worker, which fetch only the rows that a block looks up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn


class LazyTable:
    """For the length of one block, this keeps a layer's rows up to date just before each use.

    Code that reaches the layer's `weight` in any other way gets the whole table.
    """

    def __init__(self, layer: Any, fetch: Callable[[Tensor | None], Tensor]) -> None:
        self._is_whole = False
        self._layer = layer
        self._weight: Tensor = layer.weight
        self._fetch = fetch
        self._fetched = torch.empty(0, dtype=torch.long)
        self._is_in_forward = False

    @contextmanager
    def watching(self) -> Iterator[Self]:
        layer, attributes = self._layer, vars(self._layer)
        plain = dict(attributes["_parameters"])
        with (
            layer.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            layer.register_forward_hook(self._after_forward, always_call=True),
        ):
            try:
                attributes["_parameters"] = _Watched(plain, self._fetch_whole)
                yield self
            finally:
                attributes["_parameters"] = plain

    def _before_forward(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._is_in_forward = True
        if self._is_whole:
            return
        looked_up = args[0] if args else kwargs["input"]
        wanted = (looked_up.values() if looked_up.is_nested else looked_up).unique().long().cpu()
        if len(rows := wanted[~torch.isin(wanted, self._fetched)]):
            device = self._weight.device
            self._weight.data[rows.to(device)] = self._fetch(rows).to(device)
            self._fetched = torch.cat([self._fetched, rows])

    def _after_forward(self, *_: object) -> None:
        self._is_in_forward = False

    def _fetch_whole(self) -> None:
        if not (self._is_whole or self._is_in_forward):
            self._weight.data.copy_(self._fetch(None))
            self._is_whole = True


class _Watched(dict[str, Any]):
    """A module looks its parameters up in a dict, and this one says when that happens."""

    def __init__(self, parameters: dict[str, Any], on_read: Callable[[], object]) -> None:
        super().__init__(parameters)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        self._on_read()
        return super().__getitem__(name)

    def items(self) -> Any:
        self._on_read()
        return super().items()

    def values(self) -> Any:
        self._on_read()
        return super().values()
