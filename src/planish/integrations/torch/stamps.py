"""Quick checks that a few hundred weights have not moved or changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from planish.integrations.torch.samples import Samples

_VERSION = attrgetter("_version")


def addresses_of(tensors: Sequence[Any]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


def layout_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Return a test that its arguments have these types, devices, shapes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Stamp:
    """The addresses, layouts, version counters and sampled contents of some weights."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self.addresses, self._have_same_layouts = addresses_of(weights), layout_check(weights)
        self._has_version = [not x.is_inference() for x in weights]
        self._versions = self._versions_of(weights)
        filled = [x for x in weights if x.numel()]
        devices = {x.device for x in filled}
        self._samples = [Samples([x for x in filled if x.device == each]) for each in devices]

    def start_check(self, weights: Sequence[Any]) -> Callable[[], bool]:
        """Return a function that tells if weights, which are at `addresses`, are unchanged."""
        sampled = [each.start_check() for each in self._samples]

        def finish() -> bool:
            is_alike = self._have_same_layouts(*weights)
            is_alike = is_alike and self._versions_of(weights) == self._versions
            return is_alike and all(is_same() for is_same in sampled)

        return finish

    def _versions_of(self, weights: Sequence[Any]) -> list[int]:
        return [*map(_VERSION, compress(weights, self._has_version))]
