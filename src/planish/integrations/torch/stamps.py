"""Quick tests that a few hundred weights are as they were."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards


def addresses_of(tensors: Sequence[Any]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


def layout_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Return a test that its arguments have these types, devices, shapes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Stamp:
    """What PyTorch knows of changes to weights. It does not see those that go through `.data`."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._addresses, self._have_same_layouts = addresses_of(weights), layout_check(weights)
        self._has_version = [not x.is_inference() for x in weights]
        self._versions = self._versions_of(weights)

    def holds(self, weights: Sequence[Any]) -> bool:
        return self.is_in_place(weights) and self.is_unchanged(weights)

    def is_in_place(self, weights: Sequence[Any]) -> bool:
        return addresses_of(weights) == self._addresses

    def is_unchanged(self, weights: Sequence[Any]) -> bool:
        return self._have_same_layouts(*weights) and self._versions_of(weights) == self._versions

    def _versions_of(self, weights: Sequence[Any]) -> list[int]:
        return [*map(attrgetter("_version"), compress(weights, self._has_version))]
