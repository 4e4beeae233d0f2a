"""Quick checks that a few hundred tensors have not moved or changed."""

from __future__ import annotations

from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from planish.integrations.torch.snapshots import snapshot

Tensors = tuple[Any, ...]


def addresses_of(tensors: Tensors) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


class Stamp:
    """The addresses, types, shapes and strides of some tensors, and maybe their versions."""

    def __init__(self, tensors: Tensors, *, versions: bool = False) -> None:
        self._has_versions = versions
        self._addresses, self._versions = addresses_of(tensors), self._versions_of(tensors)
        self._layouts = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._matches = snapshot(tensors, versions=versions)

    def holds(self, tensors: Tensors) -> bool:
        if self._matches(tensors):
            return True
        is_same = (
            addresses_of(tensors) == self._addresses
            and self._layouts.check(*tensors)
            and self._versions_of(tensors) == self._versions
        )
        if is_same:
            self._matches = snapshot(tensors, versions=self._has_versions)
        return bool(is_same)

    def _versions_of(self, tensors: Tensors) -> list[int]:
        return [x._version for x in tensors if not x.is_inference()] if self._has_versions else []
