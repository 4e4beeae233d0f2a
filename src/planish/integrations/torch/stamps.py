"""Checks that a few hundred weights have not moved or changed."""

from __future__ import annotations

from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from planish.integrations.torch.fingerprints import Watch, fingerprint_of

Tensors = tuple[Any, ...]


def addresses_of(tensors: Tensors) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


class Stamp:
    """The addresses, types, shapes and strides of some tensors, and maybe their versions."""

    def __init__(self, tensors: Tensors, watch: Watch) -> None:
        self._has_versions = watch is Watch.version
        self._fingerprint_of = fingerprint_of(dict.fromkeys(range(len(tensors)), watch))
        self._fingerprint = self._fingerprint_of(tensors)
        self._addresses, self._versions = addresses_of(tensors), self._versions_of(tensors)
        self._layouts = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def holds(self, tensors: Tensors) -> bool:
        if self._fingerprint:
            return self._fingerprint_of(tensors) == self._fingerprint
        return (
            addresses_of(tensors) == self._addresses
            and self._layouts.check(*tensors)
            and self._versions_of(tensors) == self._versions
        )

    def _versions_of(self, tensors: Tensors) -> list[int]:
        return [x._version for x in tensors if not x.is_inference()] if self._has_versions else []
