"""A run of nodes in a graph that PyTorch traced, as a source of graphs.

Tensors come in and go out with their axes in the order in which memory holds them, so that a
transposed or channels-last one is not copied.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from planish.errors import ModelError
from planish.executable.guards import Guards
from planish.executable.signature import Port, fits
from planish.frontends.torch import saved
from planish.frontends.torch.pairs import Pair
from planish.frontends.torch.reader import from_reals, read_nodes
from planish.frontends.torch.tensors import (
    as_reals,
    declared_shape,
    declared_size,
    dtype_of,
    inverse,
    is_dense,
    memory_order,
)
from planish.ir.dtypes import Array
from planish.ir.graph import Graph
from planish.ops.builder import Builder, Tensor
from planish.ops.core.views import transpose
from planish.ops.inputs import declare_inputs
from planish.system.cache import key_of


class TensorInput:
    def __init__(self, node: Any) -> None:
        self._node, traced = node, node.meta["val"]
        self._dtype, self._rank = traced.dtype, traced.ndim
        self._order = _stored_order(traced)
        self._is_as_stored = self._order == [*range(traced.ndim)]
        sizes = [*declared_shape(traced), 2]
        shape = tuple(sizes[axis] for axis in self._order)
        self.port = Port(node.name, dtype_of(traced.dtype.to_real()).numpy, shape)

    def admits(self, tensor: Any) -> bool:
        is_alike = tensor.dtype == self._dtype and tensor.ndim == self._rank
        return is_alike and fits(self.feed(tensor).shape, self.port)

    def feed(self, tensor: Any) -> Any:
        return tensor if self._is_as_stored else as_reals(tensor).permute(self._order)

    def read(self, fed: Tensor) -> Any:
        if self._is_as_stored:
            return fed
        return from_reals(transpose(fed, inverse(self._order)), self._node)


class IntegerInput:
    """An integer travels as the shape of an empty array, so that it is a size like any other."""

    def __init__(self, node: Any) -> None:
        traced = node.meta["val"]
        size = declared_size(traced)
        self._known = size if isinstance(size, int) else None
        is_signed = self._known is None and not traced.node.expr.is_nonnegative
        shape = (None, None) if is_signed else (size if self._known is None else None, 0)
        self.port = Port(node.name, np.dtype(np.uint8), (*shape, 0))

    def feed(self, number: int) -> Array:
        below_zero = max(-number, 0) if self._known is None else 0
        return np.empty((max(number, 0), below_zero, 0), np.uint8)

    def read(self, fed: Tensor) -> Any:
        return fed.shape[0] - fed.shape[1] if self._known is None else self._known


class ScalarInput:
    def __init__(self, node: Any) -> None:
        is_bool = isinstance(node.meta["val"], bool | torch.SymBool)
        self.port = Port(node.name, np.dtype(bool if is_bool else float), ())

    def feed(self, number: float) -> Array:
        return np.asarray(number, self.port.dtype)

    def read(self, fed: Tensor) -> Any:
        return fed[()]


Input = TensorInput | IntegerInput | ScalarInput


def input_for(node: Any) -> Input:
    traced = node.meta["val"]
    if isinstance(traced, torch.Tensor):
        return TensorInput(node)
    return IntegerInput(node) if type(traced) in (int, torch.SymInt) else ScalarInput(node)


@dataclass(frozen=True)
class RegionSource:
    nodes: Sequence[Any]
    reads: Mapping[Any, Input]
    """The nodes outside the region that it uses."""
    results: Sequence[Any]
    weights: Mapping[str, Array]
    """By name, what is fed once for all calls."""
    overridable: tuple[Port, ...] = ()

    @cached_property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(x.port for x in self.reads.values() if x.port.name not in self.weights)

    @cached_property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(TensorInput(node).port for node in self.results)

    def cache_key(self) -> str | None:
        try:
            calls = [saved.store_call(node) for node in self.nodes]
        except ModelError:
            return None
        traced = [_as_read(node.meta.get("val")) for node in (*self.reads, *self.nodes)]
        ports = self.inputs, self.outputs, [*self.weights], [node.name for node in self.reads]
        return key_of(torch.__version__, *map(repr, (calls, traced, ports)))

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        graph = Builder(example)
        fed = declare_inputs(graph, self.inputs, example)
        fed |= {name: graph.weight(array, name) for name, array in self.weights.items()}
        values = {node: each.read(fed[node.name]) for node, each in self.reads.items()}
        read_nodes(graph, self.nodes, values)
        results = [_as_stored(values[node], node) for node in self.results]
        return graph.finish(results), graph.guards


def _as_read(traced: Any) -> object:
    """Return all that decoders may look at in a traced value."""
    if isinstance(traced, list | tuple):
        return [*map(_as_read, traced)]
    if isinstance(traced, torch.Tensor):
        return traced.dtype, declared_shape(traced), memory_order(traced), is_dense(traced)
    return declared_size(traced) if type(traced) in (int, torch.SymInt) else type(traced)


def _stored_order(traced: Any) -> list[int]:
    """The parts of a complex number are one more axis, the innermost."""
    return memory_order(traced) + [traced.ndim] * traced.is_complex()


def _as_stored(value: Tensor | Pair, node: Any) -> Tensor:
    x = value.along_last_axis() if isinstance(value, Pair) else value
    order = _stored_order(node.meta["val"])
    return x if order == sorted(order) else transpose(x, order)
